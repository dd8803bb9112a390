#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "core/deliver/phases.h"
#include "core/host/host.h"
#include "core/record/recorder.h"

namespace watchdog {

// Tells whether this process is making progress in writing a checkpoint. A save is seen as a thread
// inside a library's saving function, or as a file that is being written and is no log. A child
// process's file counts too, because an error in its parent would end the child.
class SaveWatch : public std::enable_shared_from_this<SaveWatch> {
 public:
  SaveWatch(std::shared_ptr<Recorder> recorder, Host& host)
      : recorder_(std::move(recorder)), host_(host) {}

  // Returns what a recent search for checkpoints found, and starts the next on another thread.
  // `withSlowText` also counts text that the main thread writes as slowly as it would a log.
  phases::Saves poll(bool withSlowText = false);
  // Returns whether a checkpoint is being written right now. An older result is not used.
  bool lookNow();
  // Returns what the last search has found, such as "writing /runs/last.pt".
  std::string found() const;

 private:
  struct Change {
    uint64_t value = 0;
    Millis at = 0;
  };
  using Changes = std::map<uint64_t, Change>;

  void startLook();
  void look();
  bool isMainThreadWriting(Millis now);
  std::string growingFile(Millis now, std::string& slowText);

  const std::shared_ptr<Recorder> recorder_;
  Host& host_;
  // Only look() uses these fields, and only one look() runs at a time.
  Changes threads_;
  Changes copies_;
  Changes files_;
  Changes mainWrites_;
  Millis lastSeenAt_ = -kNever;
  Millis lastLookAt_ = -kNever;
  Millis watchingSince_ = 0;

  mutable std::mutex mutex_; // This guards all fields below, and no other lock is taken under it.
  Millis lookingSince_ = kNever;
  Millis answeredAt_ = -kNever;
  uint64_t answers_ = 0;
  std::string found_;
  std::string slowText_;
};

} // namespace watchdog

#pragma once

#include <optional>
#include <span>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <vector>

#include "core/record/lane.h"

namespace watchdog {

// Asks the kernel what a Gloo backend's threads and sockets are doing. It takes none of Gloo's
// locks and keeps nothing of the backend alive, so any thread may use it at any time.
class GlooObserver {
 public:
  explicit GlooObserver(c10d::ProcessGroupGloo& backend);

  // Returns the longest time for which a worker has been waiting for its current message, or
  // nothing if none waits. Only calls that we gave kMovedTimeout count: their worker sleeps with
  // that timeout, so the sleep's deadline, which the kernel shows, tells when the wait began.
  std::optional<Millis> messageAge() const;
  Traffic traffic(const Lane& lane) const;
  // Returns the timeout under which the connections were made, or nothing if none is open.
  std::optional<Millis> connectionTimeout() const;

 private:
  // Mirrors part of Gloo's connection object: the members after the two addresses in Owner.
  struct Connection {
    int32_t peer = 0;
    int32_t state = 0;
    bool isSync = false;
    Millis timeout = 0;
  };
  // Reads this memory as a Gloo connection. Returns nothing unless it is one of this backend's.
  std::optional<Connection> connectionIn(std::span<const uintptr_t> words) const;

  // Each of Gloo's connections holds these two addresses, which tell whose it is.
  struct Owner {
    uintptr_t context = 0;
    uintptr_t device = 0;
  };

  std::vector<std::string> workerFolders_;
  std::vector<Owner> owners_;
};

} // namespace watchdog

#pragma once

#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "base/time.h"

namespace watchdog {

// Holds back the watchdog of one ProcessGroupNCCL, which would kill a rank that is handling our
// error. It is a lease: torch's deadlines return by themselves when it is not renewed.
class TorchWatchdog {
 public:
  explicit TorchWatchdog(const c10d::ProcessGroupNCCL& backend);

  // When torch would give up on a call made now; kNever if it is set not to.
  Millis timeout(const c10d::ProcessGroupNCCL& backend) const;

  void silence(c10d::ProcessGroupNCCL& backend);
  void restore(c10d::ProcessGroupNCCL& backend);
  // For a backend that we are about to abort.
  void silenceForGood(c10d::ProcessGroupNCCL& backend);

  // An NCCL error in any group makes the process's first group kill it some minutes later.
  static void surviveDumpSignal(c10d::ProcessGroupNCCL& backend);

  // Returns the age of torch's oldest call, if it has one. `renew` puts off its deadlines.
  static std::optional<Millis> visitCalls(c10d::ProcessGroupNCCL& backend, bool renew);

 private:
  struct Settings {
    c10d::ErrorHandlingMode handling;
    int dumpTime;
    bool monitors;
  };
  static Settings originalOf(const c10d::ProcessGroupNCCL& backend);

  const Settings original_;
  std::mutex mutex_;
  bool forGood_ = false;
};

} // namespace watchdog

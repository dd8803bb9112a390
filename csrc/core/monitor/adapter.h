#pragma once

#include <functional>
#include <memory>
#include <string>

#include "core/record/recorder.h"

namespace watchdog {

// Says a line of text through the host's log, without blocking.
using Notify = std::function<void(const std::string&)>;

// A source of facts. It turns its calls into lanes and records for as long as the watchdog runs.
// Each method is called with the GIL.
class Adapter {
 public:
  virtual void start(std::shared_ptr<Recorder> recorder, Notify notify) = 0;
  // The action has become "warn": it undoes whatever only serves to raise.
  virtual void stopRaising() = 0;
  virtual void stop() = 0;
  // In a forked child, where the parent's locks may be held for ever.
  virtual void abandon() = 0;

 protected:
  ~Adapter() = default;
};

} // namespace watchdog

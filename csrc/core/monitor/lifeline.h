#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "core/base/descriptor.h"
#include "core/model/job.h"

namespace watchdog {

struct LifelinePage;

// A robust mutex in shared memory, held by the thread that makes it until that destroys it. The
// kernel frees it as soon as the process is killed. Sockets close, and the launcher hears, only
// after all its memory has been given back.
class Lifeline {
 public:
  explicit Lifeline(uint64_t nonce);
  ~Lifeline();
  Lifeline(const Lifeline&) = delete;
  Lifeline& operator=(const Lifeline&) = delete;

  // By which another process opens it; -1 if there is none.
  int descriptor() const {
    return page_ ? file_.get() : -1;
  }

 private:
  Descriptor file_;
  std::shared_ptr<LifelinePage> page_;
};

// Sleeps on the lifeline of another rank of this host, on a thread of its own.
class LifelineWatch {
 public:
  // `onEnded` runs on that thread. It is told of no signal by which launchers end a job.
  LifelineWatch(Identity rank, std::function<void(Death)> onEnded);
  ~LifelineWatch();
  LifelineWatch(const LifelineWatch&) = delete;
  LifelineWatch& operator=(const LifelineWatch&) = delete;

  const Identity watched;

 private:
  std::shared_ptr<LifelinePage> page_;
  std::shared_ptr<std::atomic<bool>> isOver_ = std::make_shared<std::atomic<bool>>(false);
};

} // namespace watchdog

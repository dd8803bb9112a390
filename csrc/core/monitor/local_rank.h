#pragma once

#include "core/deliver/delivery.h"
#include "core/monitor/status_queries.h"
#include "core/sample/machine.h"

namespace watchdog {

// Holds the monitor's state that outlasts any process group. Only the monitor's thread uses it.
struct LocalRank {
  LocalRank(std::shared_ptr<Recorder> ofProcess, Host& itsHost)
      : recorder(std::move(ofProcess)),
        host(itsHost),
        sampler(*recorder),
        delivery(recorder, sampler, host) {}

  // Shows other threads that the monitor is alive. Returns the current time by a clock that stops
  // while the process is suspended.
  Millis showLife() {
    const Millis steady = steadyMillis();
    recorder->monitorSeenAt.store(steady, std::memory_order_relaxed);
    return clock.advance(steady);
  }
  Millis readClock() {
    now = showLife();
    sampler.noteSuspensions(clock);
    return now;
  }

  const std::shared_ptr<Recorder> recorder;
  Host& host;
  AwakeClock clock;
  Millis now = 0;
  Sampler sampler;
  Delivery delivery;
  StatusQueries queries;
  Machine machine;
};

} // namespace watchdog

#pragma once

#include "core/deliver/delivery.h"
#include "core/monitor/status_queries.h"

namespace watchdog {

// What the monitor keeps of this rank from one world to the next. It belongs to the monitor's
// thread.
struct LocalRank {
  LocalRank(std::shared_ptr<Recorder> ofProcess, Host& itsHost)
      : recorder(std::move(ofProcess)),
        host(itsHost),
        sampler(*recorder),
        delivery(recorder, sampler, host) {}

  // Shows the clock and the adapters that the monitor lives. Returns the time.
  Millis showLife() {
    const Millis steady = steadyMillis();
    recorder->monitorSeenAt.store(steady, std::memory_order_relaxed);
    return clock.advance(steady);
  }
  // Moves `now`.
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
};

} // namespace watchdog

#include "core/record/alarm_clock.h"

#include <sys/timerfd.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace watchdog {

AlarmClock::AlarmClock()
    : timer_([] { return timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK); }) {
  if (!timer_) {
    throw std::system_error(errno, std::generic_category(), "timerfd_create");
  }
}

void AlarmClock::set(Millis after) const {
  const itimerspec time{.it_interval = {}, .it_value = {0, after * 1'000'000}};
  timerfd_settime(timer_.get(), 0, &time, nullptr);
}

void AlarmClock::silence() const {
  uint64_t rings = 0;
  [[maybe_unused]] const ssize_t got = read(timer_.get(), &rings, sizeof rings);
}

} // namespace watchdog

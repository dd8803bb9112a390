#include "core/model/timeline.h"

namespace watchdog {

// These are globals, as a child forked while a local static is initialized would hang on its lock.
static const TimedGroup* const kUnknownGroup = new TimedGroup;
static const Stack* const kUnknownPlace = new Stack;

const TimedGroup& Timeline::groupOf(const TimedCall& call) const {
  return call.group < groups.size() ? groups[call.group] : *kUnknownGroup;
}

const Stack& Timeline::stackAt(uint32_t place) const {
  return place < places.size() ? *places[place] : *kUnknownPlace;
}

void Timeline::shift(Micros by) {
  const auto move = [by](auto&... times) {
    ((times = times == kNotYet ? times : std::clamp(times + by, -kNotYet, kNotYet)), ...);
  };
  move(from, until);
  for (TimedCall& call : calls) {
    move(call.issued, call.began, call.ended);
  }
  for (StackSample& sample : samples) {
    move(sample.at);
  }
}

void Timeline::roundToPolls() {
  for (TimedCall& call : calls) {
    if (groupOf(call).isOnGpu) {
      call.began = nearestPoll(call.began);
      call.ended = nearestPoll(call.ended);
    }
  }
}

} // namespace watchdog

#pragma once

#include <array>
#include <functional>

#include "core/diagnose/charges.h"

namespace watchdog {

// A SampledPlace is a stack that some rank was found at, with the time that ranks spent there.
struct SampledPlace {
  Doing doing = Doing::Code;
  const Stack* stack = nullptr;
  // Each rank spent this long here in all. The fields below count only the intervals in which a
  // late rank is compared with its waiter.
  TimeByRank time;
  double ofLate = 0;
  double ofWaiters = 0;
  TimeByRank excess; // Each late rank spent this much longer here than its waiters did.
  std::array<double, 3> excessByState{}; // The index is a RunState.
  // These are the earliest end and the latest start of the intervals in which a late rank was here.
  // If firstEnd <= lastStart, that has happened more than once.
  Micros firstEnd = kNotYet;
  Micros lastStart = -kNotYet;
};
using SampledPlaces = std::vector<const SampledPlace*>;

// Compares where the late ranks were with where their waiters were. Time in calls is left out.
std::vector<SampledPlace> compareSamples(const Timelines& timelines, const Charges& charges);

template <typename Value>
double sumOver(const SampledPlaces& places, const Value& valueOf) {
  double sum = 0;
  for (const SampledPlace* place : places) {
    sum += std::invoke(valueOf, *place);
  }
  return sum;
}

// A place's excess is how much longer late ranks spent there than their waiters. Returns the
// deepest stack that accounts for most of the excess, and the places that lie under that stack.
std::pair<Stack, SampledPlaces> narrowDown(const SampledPlaces& places);

// Groups the places by piece of code. A piece gets its own entry if late ranks spent at least
// `least` microseconds there, and their waiters hardly any. The last entry holds all other places.
std::vector<SampledPlaces> splitByCode(SampledPlaces places, double least);

} // namespace watchdog

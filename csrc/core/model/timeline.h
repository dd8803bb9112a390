#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/base/time.h"
#include "core/model/call.h"
#include "core/model/shared.h"

// All times in this file are by the coordinator's steady clock, so that ranks can be compared.
namespace watchdog {

// This stands for the time of something that has yet to happen.
constexpr Micros kNotYet = int64_t{1} << 55U;

// All ranks query their GPUs when the coordinator's clock is a multiple of this. See PollClock.
constexpr Micros kPollGap = kPollEvery * kMicrosPerMilli;

inline Micros nearestPoll(Micros time) {
  return time == kNotYet ? time : (time + (kPollGap / 2)) / kPollGap * kPollGap;
}

inline bool isMoment(Micros time) {
  return -kNotYet <= time && time <= kNotYet;
}

struct TimedGroup {
  uint64_t id = 0;
  std::string label;
  bool isOnGpu = false;
};

struct TimedCall {
  uint32_t group = 0; // This is an index into the timeline's groups, and `place` into its places.
  uint32_t place = 0;
  uint32_t thread = 0;
  uint64_t slot = 0;
  uint64_t seq = 0;
  int64_t tag = 0;
  Signature signature;
  uint64_t phase = 0; // See Record::phase.
  Micros issued = 0;
  Micros began = 0; // A thread began to wait for the call, or the GPU reached it.
  Micros ended = 0;

  bool isValid() const {
    return isMoment(issued) && isMoment(began) && isMoment(ended);
  }
};

// Doing says what kind of work a thread was doing when its stack was sampled.
enum class Doing : uint8_t { Code, Loader, Garbage, Compiler, Call, Gpu, Last = Gpu };

// RunState is the kernel's view of a thread. A runnable one may be waiting for a CPU.
enum class RunState : uint8_t { Runnable, OnLock, Asleep, Last = Asleep };

struct StackSample {
  Micros at = 0;
  uint32_t place = 0;
  Doing doing = Doing::Code;
  RunState state = RunState::Runnable;

  bool isValid() const {
    return isMoment(at);
  }
};

// A Timeline holds one rank's calls in a span of time, and perhaps samples of its stack.
struct Timeline {
  uint64_t request = 0;
  Micros from = 0;
  Micros until = 0;
  uint32_t thread = 0; // This thread trains. The samples and the CPU times are its own.
  std::vector<TimedGroup> groups;
  std::vector<TimedCall> calls; // These are in the order in which they were issued.
  std::vector<SharedList<Frame>> places;
  std::vector<StackSample> samples;
  std::vector<uint32_t> workerPlaces; // These index `places`, for the stacks of DataLoader workers.
  Micros ran = 0;
  Micros starved = 0; // The thread has waited this long for a CPU.
  uint32_t cpus = 0;

  const TimedGroup& groupOf(const TimedCall& call) const;
  const Stack& stackAt(uint32_t place) const;
  // Returns when the other ranks could first count on this rank's part in the call.
  Micros arrivalAt(const TimedCall& call) const {
    return groupOf(call).isOnGpu ? call.began : call.issued;
  }
  void shift(Micros by);
  // Rounds GPU calls' times to a multiple of kPollGap, so that what ranks saw in the same query of
  // their GPUs has the same time.
  void roundToPolls();
  bool isValid() const {
    return isMoment(from) && isMoment(until) && isMoment(ran) && isMoment(starved);
  }
};

using Timelines = std::map<Rank, Timeline>;

// A TimedStep is a call on a report's time axis, where 0 is the moment at which it was read.
struct TimedStep {
  std::string op;
  std::string call;
  std::string group;
  uint64_t seq = 0;
  std::string site;
  Micros issued = 0;
  Micros arrived = 0;
  Micros ended = 0;
  Rank waitedFor = kNoRank; // This rank arrived last, at `waitedUntil`.
  Micros waitedFrom = kNotYet;
  Micros waitedUntil = kNotYet;
  WATCHDOG_FIELDS(
      op, call, group, seq, site, issued, arrived, ended, waitedFor, waitedFrom, waitedUntil)
};

// Returns how many calls each rank may send, so that the coordinator reads a bounded number in all.
inline uint32_t mostTimedCallsOf(Rank ranks) {
  return std::clamp(65'536 / std::max(ranks, 1), 1, 4096);
}

// A report shows this many of a rank's last calls on its time axis.
constexpr uint32_t kTimedCallsInReport = 24;

} // namespace watchdog

#pragma once

#include <string>
#include <vector>

#include "core/model/variables.h"

namespace watchdog {

// From the optimizer step `step` on, each step took `stride` batches.
struct Pace {
  uint64_t step = 0;
  uint64_t batches = 0; // The rank had fetched this many batches by `step`.
  uint64_t stride = 0;
  WATCHDOG_FIELDS(step, batches, stride)
};

struct Progress {
  uint64_t steps = 0;
  uint64_t backwardPasses = 0;
  uint64_t batches = 0;
  std::vector<Pace> paces; // These are the latest changes in batches per step, oldest first.

  bool isLevelWith(const Progress& other) const {
    return steps == other.steps && backwardPasses == other.backwardPasses &&
           batches == other.batches;
  }
  WATCHDOG_FIELDS(steps, backwardPasses, batches, paces)
};

// Fate says what became of an exception. The fates that most often explain a hang come first.
enum class Fate : uint8_t {
  Handling, // A thread is in its `except`, `finally` or `__exit__`.
  KilledThread,
  InFuture,
  OutOfMemory, // An OutOfMemoryError was constructed, and we cannot see who handled it.
  Caught,
  Last = Caught,
};

struct SeenException {
  Fate fate = Fate::Caught;
  std::string type;
  std::string text;
  std::string thread; // The name is empty for the main thread, or if it is unknown.
  Stack stack; // The stack leads from the `raise` to the handler.
  // This type was raised this often at this line. The other fields describe the last time.
  uint64_t count = 1;
  uint64_t callsBefore = 0;
  uint64_t callsSince = 0;
  uint64_t batch = 0;
  WATCHDOG_FIELDS(fate, type, text, thread, count, stack, callsBefore, callsSince, batch)
};

struct Subject {
  SubjectId id = 0;
  std::string name;
  WATCHDOG_FIELDS(id, name)
};

// Names the parameters that a DDP all_reduce of `count` elements is for. A count of 0 fits any.
struct GradientBucket {
  int64_t count = 0;
  std::string name;
  WATCHDOG_FIELDS(count, name)
};

struct SignalHandler {
  std::string signal;
  std::string file;
  std::string function;
  WATCHDOG_FIELDS(signal, file, function)
};

// RankContext holds facts about a rank that only enrich a report. The diagnosis must not use it.
struct RankContext {
  Progress progress;
  std::vector<SeenException> exceptions; // The latest comes first.
  std::vector<Subject> subjects;
  std::vector<GradientBucket> buckets;
  std::string withoutGradient; // This names some parameters that got no gradient.
  std::vector<SignalHandler> handlers;
  std::vector<FrameState> frames; // A rank that has left gives its frames at the time of leaving.
  std::vector<ModuleState> modules;
  std::vector<std::string> heldLocks; // The process has locked these files.
  std::string awaitedLock;

  std::string subjectName(SubjectId id) const {
    const Subject* found = findFirst(subjects, [&](const Subject& each) { return each.id == id; });
    return found != nullptr ? found->name : "";
  }
  WATCHDOG_FIELDS(
      progress,
      exceptions,
      subjects,
      buckets,
      withoutGradient,
      handlers,
      frames,
      modules,
      heldLocks,
      awaitedLock)
};

} // namespace watchdog

// Picks the exceptions that may lie behind a hang. Healthy ranks catch many.
#include <algorithm>
#include <map>
#include <set>

#include "core/wording/clues.h"
#include "core/wording/phrases.h"

namespace watchdog {
namespace {

bool isRecent(const SeenException& seen) {
  constexpr uint64_t kMostCallsSince = 16;
  return seen.callsSince <= kMostCallsSince;
}

// An exception that the other rank has had as often, at the same line, cannot set the two apart.
bool hasTheSame(const Snapshot& other, const SeenException& seen) {
  return std::ranges::any_of(other.rankContext->exceptions, [&](const SeenException& each) {
    return each.fate == seen.fate && each.count >= seen.count && each.type == seen.type &&
           !each.stack.empty() && !seen.stack.empty() && isSamePlace(each.stack[0], seen.stack[0]);
  });
}

// A handler can skip collectives if it is the user's, or is in a function that makes some.
bool isCaughtAroundCalls(const Snapshot& own, const SeenException& seen) {
  if (seen.stack.empty()) {
    return false;
  }
  const Frame& handler = seen.stack.back();
  const auto isIt = [&](const Frame& each) {
    return each.function == handler.function && each.file == handler.file;
  };
  return handler.user || std::ranges::any_of(own.sites, [&](const Site& site) {
           return std::ranges::any_of(site.stack, isIt);
         });
}

// Returns the thread that made the rank's call, or the main thread if the rank is in no call.
const ThreadState* threadOf(const Snapshot& own, const Involved& side) {
  return side.call != nullptr ? own.thread(side.call->thread) : own.mainThread();
}

std::string describe(const SeenException& seen) {
  return cat(seen.type, withPrefix(": ", printable(seen.text, 160)), atPlaces(seen.stack));
}

// Returns a clue, if one is warranted, on an exception that killed a thread or lies in a Future
// which nobody has read. `isShared` means that the other rank has had the same exception.
std::optional<Clue> ifLost(
    const Snapshot& own, const Involved& side, bool isShared, const SeenException& seen) {
  const ThreadState* thread = threadOf(own, side);
  const bool isElsewhere = side.call == nullptr && own.life == Life::Running;
  const bool mayAwaitIt = isElsewhere && thread != nullptr && thread->activity == Activity::OnLock;
  if (side.role == Role::Waiter || (isShared && !isElsewhere) || !(mayAwaitIt || isRecent(seen))) {
    return std::nullopt;
  }
  return Clue{
      "exception",
      cat("Rank ", side.rank,
          seen.fate == Fate::InFuture ? " has a Future that nobody has read, with "
                                      : cat("'s thread \"", seen.thread, "\" died of "),
          describe(seen), '.'),
      mayAwaitIt && isRecent(seen)
          ? "Fix that exception, and hand such errors to the thread that waits for the result."
          : ""};
}

// Returns a clue on an exception whose `except`, `finally` or `__exit__` the rank is running now.
std::optional<Clue> ifHandled(
    const Snapshot& own, const Involved& side, const SeenException& seen) {
  const ThreadState* thread = threadOf(own, side);
  if (thread == nullptr || seen.thread != (thread->main ? "" : thread->name)) {
    return std::nullopt;
  }
  const bool calls = side.call != nullptr;
  return Clue{
      "exception",
      cat("Rank ", side.rank, " got here while handling ", describe(seen),
          seen.thread.empty() ? "" : cat(" on thread \"", seen.thread, '"'), '.'),
      calls ? "Fix that exception. A collective in `finally`, `except` or `__exit__` runs on the "
              "failing rank alone: make it only when all went well."
            : ""};
}

// Returns a clue on an exception that the rank caught earlier, if that may have skipped a call.
std::optional<Clue> ifCaught(
    const Snapshot& own, const Involved& side, bool haveParted, const SeenException& seen) {
  const bool isOutOfMemory = seen.fate == Fate::OutOfMemory;
  if (!(isRecent(seen) || (haveParted && seen.callsBefore > 0)) ||
      !(isOutOfMemory || isCaughtAroundCalls(own, seen))) {
    return std::nullopt;
  }
  return Clue{
      "exception",
      cat("Rank ", side.rank, " caught ", describe(seen),
          seen.count > 1 ? cat(", ", seen.count, " times") : "",
          seen.batch > 0 ? cat(seen.count > 1 ? ", last" : ",", " in batch ", seen.batch) : "",
          ", and went on."),
      isOutOfMemory && side.role != Role::Missing
          ? "A rank that skips work after an exception skips its collectives too: let it fail, or "
            "all_reduce a flag so that all ranks skip together."
          : ""};
}

std::optional<Clue> judge(
    const Job& job, const Involved& side, Rank other, bool haveParted, const SeenException& seen) {
  const Snapshot& own = job[side.rank].snapshot;
  const bool isShared = hasTheSame(job[other].snapshot, seen);
  if (seen.fate == Fate::KilledThread || seen.fate == Fate::InFuture) {
    return ifLost(own, side, isShared, seen);
  }
  if (other == kNoRank || isShared) {
    return std::nullopt;
  }
  return seen.fate == Fate::Handling ? ifHandled(own, side, seen)
                                     : ifCaught(own, side, haveParted, seen);
}

} // namespace

void addExceptionClues(const Sides& sides, bool haveParted, Clues& clues) {
  constexpr size_t kMostShown = 2;
  std::multimap<Fate, std::pair<std::string_view, Clue>> byFate;
  const auto search = [&](const Involved& side, Rank other) {
    for (const SeenException& seen : sides.contextOf(side).exceptions) {
      if (const auto clue = judge(sides.job, side, other, haveParted, seen)) {
        byFate.insert({seen.fate, {seen.type, *clue}});
      }
    }
  };
  search(sides.odd, sides.usual.rank);
  // The other side is searched too, as a mismatch's suspects may be right and a deadlock has none.
  if (sides.finding.cause == Cause::Mismatch || sides.finding.cause == Cause::Deadlock) {
    search(sides.usual, sides.odd.rank);
  }
  // One exception can be seen as it is made, caught and handled, so each type is shown once.
  std::set<std::string_view> types;
  for (const auto& [fate, found] : byFate) {
    if (types.size() < kMostShown && types.insert(found.first).second) {
      clues.push_back(found.second);
    }
  }
}

} // namespace watchdog

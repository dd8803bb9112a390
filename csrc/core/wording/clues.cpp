#include "core/wording/clues.h"

#include <algorithm>
#include <set>

#include "core/diagnose/follow_up.h"
#include "core/wording/inner_waits.h"
#include "core/wording/phrases.h"
#include "core/wording/rank_summaries.h"
#include "core/wording/stack_fork.h"

namespace watchdog {
namespace {

void addGroupLists(const Job& job, const Finding& finding, Clues& clues) {
  constexpr size_t kMostLists = 4;
  std::vector<std::string> parts;
  for (const auto& [members, callers, stack] : findConflictingLists(job, finding)) {
    if (parts.size() < kMostLists) {
      parts.push_back(cat(callers.describe(), " listed ", members.describe(), atPlaces(*stack)));
    }
  }
  if (!parts.empty()) {
    clues.push_back(
        {"group_lists", cat("In what torch counts as one new_group call, ", join(parts, "; "), '.'),
         kSameGroupCallsRemedy});
  }
}

void addDroppedHandle(const Job& job, const Involved& stuck, Clues& clues) {
  if (const TransferSequence* dropped = droppedOtherEnd(job, stuck)) {
    const Rank peer = stuck.call->signature.peer;
    clues.push_back(
        {"dropped_handle",
         cat("Rank ", peer, " never waited for its i", opName(dropped->last.signature.op),
             atPlaces(job[peer].snapshot.site(dropped->droppedSite)),
             ", and Gloo gives a transfer up when its handle is freed."),
         "Keep the handle of every isend and irecv, and call wait() on it."});
  }
}

Clue fileLockClue(const Job& job, Rank waiter, const std::string& path) {
  const std::string& ownHost = job[waiter].identity.host;
  Rank holder = kNoRank;
  for (Rank rank = 0; rank < job.size(); ++rank) {
    // The same path on another host may be another file, so a holder on the waiter's host wins.
    if (job[rank].isActive() &&
        std::ranges::count(job[rank].snapshot.rankContext->heldLocks, path) > 0 &&
        (holder == kNoRank || job[rank].identity.host == ownHost)) {
      holder = rank;
    }
  }
  const std::string waits = cat("Rank ", waiter, " waits for the lock on ", path, ", which ");
  if (holder == kNoRank) {
    return {"file_lock", waits + "no rank is seen to hold."};
  }
  if (holder == waiter) {
    return {"file_lock", waits + "it holds itself."};
  }
  const std::string& host = job[holder].identity.host;
  return {
      "file_lock", cat(waits, "rank ", holder, " holds", host == ownHost ? "" : " on " + host, '.'),
      std::ranges::all_of(job[holder].snapshot.waits, &Wait::isOwnAffair)
          ? ""
          : "Release the lock before any collective: the ranks that wait for it can never get to "
            "that "
            "call."};
}

// Torch's FileBaton is a file that exists while an extension builds, so no holder can be named.
Clue batonClue(const Finding& finding, Rank waiter, const std::string& path) {
  return {
      "file_lock",
      cat("Rank ", waiter, " waits for the file ", path,
          " to go. A build makes it, and leaves it behind if it is killed."),
      finding.variant == Variant::Standstill ? "If no build is running, delete that file." : ""};
}

void addVainPolls(const Job& job, const Finding& finding, Clues& clues) {
  std::vector<Rank> ranks = finding.suspects;
  std::erase_if(ranks, [&](Rank rank) {
    return job[rank].snapshot.standstill.motion != Motion::PollsInVain;
  });
  if (!ranks.empty()) {
    clues.push_back(
        {"polled_handle",
         cat("On ", RankSet(ranks).describe(),
             ", is_completed() is called again and again for an isend or irecv. On Gloo it stays "
             "False until wait() has returned."),
         "Call wait() on the handle, on another thread if this one must go on."});
  }
}

void addAwaitedLock(const Job& job, const Finding& finding, Clues& clues) {
  for (const Rank rank : finding.suspects) {
    const RankContext& context = *job[rank].snapshot.rankContext;
    if (!context.awaitedLock.empty()) {
      const ThreadState* main = job[rank].snapshot.mainThread();
      const bool isBaton = main != nullptr && std::ranges::any_of(main->stack, [](auto& each) {
                             return each.file.ends_with("/file_baton.py");
                           });
      clues.push_back(
          isBaton ? batonClue(finding, rank, context.awaitedLock)
                  : fileLockClue(job, rank, context.awaitedLock));
      return;
    }
  }
}

// Returns how many batches the rank had fetched by that optimizer step, if it still remembers.
std::optional<uint64_t> batchesAt(const Progress& progress, uint64_t step) {
  const auto pace = std::find_if(progress.paces.rbegin(), progress.paces.rend(), [&](auto& each) {
    return each.step <= step;
  });
  return pace != progress.paces.rend()
             ? std::optional(pace->batches + ((step - pace->step) * pace->stride))
             : std::nullopt;
}

// Finds the optimizer step since which the two ranks have fetched unequal numbers of batches.
std::optional<Clue> findBatchGap(const Sides& sides) {
  const Progress& own = sides.contextOf(sides.odd).progress;
  const Progress& other = sides.contextOf(sides.usual).progress;
  if (own.batches == 0 || other.batches == 0) {
    return std::nullopt; // In a pipeline, only some stages load batches.
  }
  // The counts can begin to differ only at a step where one rank changes its batches per step.
  const uint64_t last = std::min(own.steps, other.steps);
  std::set<uint64_t> steps{last};
  for (const Progress* progress : {&own, &other}) {
    for (const Pace& pace : progress->paces) {
      steps.insert(std::min(pace.step, last));
    }
  }
  std::optional<Clue> gap;
  for (const uint64_t step : steps) {
    const auto batches = batchesAt(own, step);
    const auto otherBatches = batchesAt(other, step);
    if (!batches || !otherBatches || batches == otherBatches) {
      gap.reset();
    } else if (!gap) {
      gap = Clue{
          "batch_gap", cat("Since step ", step, " the ranks are on different batches: rank ",
                           sides.odd.rank, " took it at batch ", *batches, ", and rank ",
                           sides.usual.rank, " at batch ", *otherBatches, '.')};
    }
  }
  return gap;
}

// Returns "step 4, batch 5, backward pass 4", without the counts that are 0 on both ranks.
std::string countsOf(const Progress& own, const Progress& other) {
  std::vector<std::string> parts;
  for (const auto& [name, count] :
       {std::pair{"step ", &Progress::steps}, std::pair{"batch ", &Progress::batches},
        std::pair{"backward pass ", &Progress::backwardPasses}}) {
    if (own.*count > 0 || other.*count > 0) {
      parts.push_back(cat(name, own.*count));
    }
  }
  return join(parts, ", ");
}

void addCounts(const Sides& sides, Clues& clues) {
  const Progress& own = sides.contextOf(sides.odd).progress;
  const Progress& other = sides.contextOf(sides.usual).progress;
  if (countsOf(own, other).empty()) {
    return;
  }
  const auto levelWith = [&](const Progress& progress) {
    std::vector<Rank> ranks;
    for (const Involved& each : sides.finding.involved) {
      if (sides.contextOf(each).progress.isLevelWith(progress)) {
        ranks.push_back(each.rank);
      }
    }
    return withVerb(RankSet(ranks), " is at ", " are at ");
  };
  // A rank that has died, or has no watchdog, has sent no step counts to compare.
  const auto isKnown = [&](const Involved& side) {
    return !sides.job[side.rank].snapshot.sites.empty();
  };
  const Progress& first = isKnown(sides.odd) ? own : other;
  const bool differ = isKnown(sides.odd) && isKnown(sides.usual) && !own.isLevelWith(other);
  clues.push_back(
      {"progress", cat("Counted since enable(): ", levelWith(first), countsOf(first, other),
                       differ ? cat("; ", levelWith(other), countsOf(other, own)) : "", '.')});
}

void addTransfers(const Job& job, const Involved& stuck, Clues& clues) {
  constexpr size_t kMostShown = 4;
  if (stuck.call == nullptr || !isTransfer(stuck.call->signature.op) || job.offlineEvidence) {
    return;
  }
  for (const Rank rank : {stuck.rank, stuck.call->signature.peer}) {
    std::vector<std::string> parts;
    for (const Step& step : transfersOf(job[rank].snapshot, stuck.lane, kMostShown)) {
      parts.push_back(cat(step.call, " #", step.seq, withPrefix(" at ", step.site)));
    }
    if (parts.size() > (rank == stuck.rank ? 1 : 0)) {
      clues.push_back(
          {"transfers", cat("Rank ", rank, "'s last transfers: ", join(parts, "; "), '.')});
    }
  }
}

// Torch pairs new_group calls by counting them. If the other rank's call of the same number came by
// another path, this also gives the line at which the paths part.
std::string describeFormed(const Snapshot& own, const FormedGroup& group, const Snapshot& other) {
  const Stack& stack = own.site(group.site);
  const FormedGroup* twin =
      findFirst(other.formed, [&](const FormedGroup& each) { return each.name == group.name; });
  const StackFork fork(stack, other.site(twin != nullptr ? twin->site : 0));
  const Frame* caller = fork.hasTwoLines ? fork.lastInCommon(0) : nullptr;
  const bool isFurtherOut = caller != nullptr && placeOf(*caller) != placeOf(stack);
  return cat(
      group.members.describe(), withPrefix(" at ", placeOf(stack)),
      isFurtherOut ? cat(" (from ", placeOf(*caller), withPrefix(": ", caller->text), ')') : "");
}

void addEarlierGroups(const Sides& sides, Clues& clues) {
  constexpr size_t kMostShown = 4;
  if (sides.finding.cause == Cause::Stalled ||
      !(sides.odd.waitsIn(WaitKind::NewGroup) || sides.usual.waitsIn(WaitKind::NewGroup))) {
    return;
  }
  const auto [low, high] = std::minmax(sides.odd.rank, sides.usual.rank);
  for (const auto& [rank, other] : {std::pair(low, high), std::pair(high, low)}) {
    const Snapshot& own = sides.job[rank].snapshot;
    std::vector<std::string> parts;
    for (size_t at = own.formed.size() - std::min(own.formed.size(), kMostShown);
         at < own.formed.size(); ++at) {
      parts.push_back(describeFormed(own, own.formed[at], sides.job[other].snapshot));
    }
    if (!parts.empty()) {
      clues.push_back(
          {"earlier_groups",
           cat("Rank ", rank, "'s last finished new_group calls: ", join(parts, "; "), '.')});
    }
  }
}

} // namespace

Sides::Sides(const Job& diagnosed, const Finding& found)
    : job(diagnosed), finding(found), odd(found.stuck) {
  const Rank suspect = RankSet(finding.suspects).lowest();
  const auto isOdd = [&](const Involved& each) {
    return suspect != kNoRank ? each.rank == suspect : finding.differsFromStuckCall(each);
  };
  if (finding.cycle.size() > 1) {
    odd = finding.cycle[1];
    usual = finding.cycle[0];
  } else if (const Involved* other = findFirst(finding.involved, isOdd)) {
    odd = *other;
    usual = odd.rank != finding.stuck.rank ? finding.stuck : Involved{};
  }
}

Clues findClues(const Sides& sides) {
  constexpr size_t kMostClues = 6;
  const Finding& finding = sides.finding;
  Clues clues;
  // A crash or a death explains the hang, whatever else the rank had done.
  if (finding.cause == Cause::Crashed || finding.cause == Cause::Lost) {
    return clues;
  }
  addGroupLists(sides.job, finding, clues);
  addDroppedHandle(sides.job, finding.stuck, clues);
  addAwaitedLock(sides.job, finding, clues);
  addVainPolls(sides.job, finding, clues);
  const std::optional<Clue> gap = findBatchGap(sides);
  // A stalled rank is always a little behind in its steps, so that says nothing in a stall.
  const bool areOutOfStep =
      finding.cause != Cause::Stalled &&
      !sides.contextOf(sides.odd).progress.isLevelWith(sides.contextOf(sides.usual).progress);
  addExceptionClues(sides, areOutOfStep || gap || !finding.divergences.empty(), clues);
  addCallClues(sides, clues);
  if (gap) {
    clues.push_back(*gap);
  }
  if (const std::string ends = loaderEnds(sides.job, finding, sides.odd.rank, sides.usual.rank);
      !ends.empty()) {
    clues.push_back({"loader_end", ends});
  }
  std::ranges::stable_sort(clues, {}, [](const Clue& each) { return each.remedy.empty(); });
  clues.resize(std::min(clues.size(), kMostClues));
  return clues;
}

void addProgressClues(const Sides& sides, Clues& clues) {
  addCounts(sides, clues);
  addEarlierGroups(sides, clues);
  addTransfers(sides.job, sides.finding.stuck, clues);
}

} // namespace watchdog

#include "core/wording/inner_waits.h"

#include <algorithm>
#include <map>

namespace watchdog {
namespace {

std::string batchCount(uint64_t count) {
  return cat(count, count == 1 ? " batch" : " batches");
}

// Calls show(item, others) once for each distinct stack, at most `most` times. `others` is a text
// such as " and 2 more", which counts the other items with that stack.
template <typename Item, typename Show>
void foldAlike(const std::vector<Item>& items, size_t most, const Show& show) {
  const auto keyOf = [](const Item& each) {
    return each.stack.empty() ? static_cast<uint64_t>(each.pid) : stackKey(each.stack);
  };
  std::map<uint64_t, size_t> alike;
  for (const Item& item : items) {
    ++alike[keyOf(item)];
  }
  for (auto item = items.begin(); item != items.end() && most > 0; ++item) {
    if (const size_t count = std::exchange(alike[keyOf(*item)], 0); count > 0) {
      show(*item, count > 1 ? cat(" and ", count - 1, " more") : "");
      --most;
    }
  }
}

void addEntry(
    const std::string& text, const Stack& stack, size_t indent, size_t mostFrames, Lines& lines) {
  lines.push_back(std::string(indent, ' ') + text);
  addFrames(framesToShow(stack, stack, std::min<size_t>(mostFrames, 3)), indent + 2, lines);
}

void addLoaderWorkers(
    const std::vector<WorkerState>& workers, size_t indent, size_t mostFrames, Lines& lines) {
  constexpr size_t kMostCounts = 16;
  std::vector<WorkerState> busy;
  std::vector<std::string> counts;
  for (const WorkerState& worker : workers) {
    if (!worker.stack.empty()) {
      busy.push_back(worker);
    }
    if (worker.batches >= 0 && counts.size() < kMostCounts) {
      counts.push_back(cat(worker.batches, " by worker ", worker.number));
    }
  }
  foldAlike(busy, 2, [&](const WorkerState& worker, const std::string& others) {
    const std::string name = worker.number >= 0 ? cat(worker.number, " (pid ", worker.pid, ')')
                                                : cat("pid ", worker.pid);
    addEntry(
        cat("worker ", name, others,
            worker.sample >= 0 ? cat(", loading sample ", worker.sample) : "",
            withPrefix(", ", activityName(worker.activity))),
        worker.stack, indent, mostFrames, lines);
  });
  if (!counts.empty()) {
    lines.push_back(cat(std::string(indent, ' '), "batches in this pass: ", join(counts, ", ")));
  }
}

std::string withArticle(const std::string& noun) {
  return cat(noun.starts_with('e') ? "an " : "a ", noun);
}

std::string passesPhrase(Rank rank, const LoaderPasses& passes) {
  std::vector<std::string> parts;
  if (passes.ended > 0) {
    parts.push_back(
        cat("ended after ", batchCount(passes.length),
            passes.ended > 1 ? cat(" in pass ", passes.ended) : ""));
  }
  if (passes.batches > 0) {
    parts.push_back(
        cat("has given ", batchCount(passes.batches),
            passes.ended > 0 ? " in the next pass" : " without ending"));
  }
  return cat("on rank ", rank, " it ", join(parts, " and "));
}

// Says whether a DataLoader has ended at different points on two ranks. A stalled rank is always a
// little behind, so in a stall its loader must have given more batches than the one that ended.
bool haveEndedApart(const LoaderPasses& ahead, const LoaderPasses* other, bool isStall) {
  if (ahead.ended == 0 || other == nullptr) {
    return ahead.ended > 0 && ahead.length == 0;
  }
  return isStall
             ? ahead.ended > other->ended && other->batches > ahead.length
             : ahead.ended > other->ended || (other->ended > 0 && other->length != ahead.length);
}

std::string loaderEndOn(const Job& job, Rank rank, Rank otherRank, bool isStall) {
  const Snapshot& own = job[rank].snapshot;
  const Snapshot& theirs = job[otherRank].snapshot;
  for (const LoaderPasses& passes : own.loaders) {
    const Stack& stack = own.site(passes.site);
    const LoaderPasses* other = findFirst(theirs.loaders, [&](const LoaderPasses& each) {
      return stackKey(programFrames(theirs.site(each.site))) == stackKey(programFrames(stack));
    });
    if (haveEndedApart(passes, other, isStall)) {
      return cat(
          "The DataLoader", atPlaces(stack), ": ", passesPhrase(rank, passes),
          other != nullptr ? cat("; ", passesPhrase(otherRank, *other)) : "", '.');
    }
  }
  return "";
}

} // namespace

std::string innerWaitPhrase(const Snapshot& own) {
  if (own.awaited.empty() || busyThread(own) != own.mainThread()) {
    return "";
  }
  // We follow the chain of threads and processes that wait for each other, and stop before one that
  // only shares a lock or queue with its waiter.
  auto end = own.awaited.begin();
  if (!end->shares.empty()) {
    return cat("waiting on ", withArticle(end->shares));
  }
  while (end + 1 != own.awaited.end() && (end + 1)->depth > end->depth &&
         (end + 1)->shares.empty()) {
    ++end;
  }
  const bool isInProgram = std::ranges::any_of(end->stack, isProgram);
  return cat(
      "waiting for ", end->pid != 0 ? "a child process" : "a thread",
      isInProgram ? cat(" at ", placeOf(end->stack)) : "");
}

void addInnerWaits(const RankSummary& summary, size_t indent, size_t mostFrames, Lines& lines) {
  // The summary of a rank that has ended shows its exception or its last call, and not its exit.
  const ThreadState* main = findFirst(summary.threads, &ThreadState::main);
  if (main != nullptr && main->activity != Activity::Unknown &&
      (summary.state == RankState::Crashed || summary.state == RankState::Finished) &&
      stackKey(main->stack) != stackKey(summary.stack)) {
    addEntry(
        cat("its main thread is ", activityName(main->activity)), main->stack, indent, mostFrames,
        lines);
  }
  foldAlike(summary.awaited, 4, [&](const Awaited& awaited, const std::string& others) {
    const std::string wait =
        awaited.shares.empty() ? "waits for " : cat("shares that ", awaited.shares, " with ");
    addEntry(
        cat(wait, awaited.name, others, withPrefix(", ", activityName(awaited.activity))),
        awaited.stack, indent + (2 * size_t{std::min(awaited.depth, 4U)}), mostFrames, lines);
  });
  addLoaderWorkers(summary.workers, indent, mostFrames, lines);
}

std::string loaderEnds(const Job& job, const Finding& finding, Rank one, Rank other) {
  const bool isStall = finding.cause == Cause::Stalled;
  const std::string text = loaderEndOn(job, one, other, isStall);
  return text.empty() ? loaderEndOn(job, other, one, isStall) : text;
}

std::string wordStandstill(const Job& job, const Finding& finding, const std::string& who) {
  Millis lasted = kNever;
  bool allExit = true;
  for (const Rank rank : finding.suspects) {
    const Standstill& standstill = job[rank].snapshot.standstill;
    lasted = std::min(lasted, standstill.lasted);
    allExit = allExit && standstill.motion == Motion::CannotExit;
  }
  if (allExit) {
    return cat(
        "the script has ended, but ", withVerb(RankSet(finding.suspects), " has", " have"),
        " been unable to exit for ", duration(lasted));
  }
  return cat(
      "the job has made no step or collective for ", duration(lasted),
      ", and no rank waits in one: ", who);
}

} // namespace watchdog

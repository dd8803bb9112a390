#include "core/wording/rank_summaries.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "core/base/hash.h"
#include "core/wording/phrases.h"
#include "core/wording/timed_steps.h"

namespace watchdog {
namespace {

// Every rank gets the report, so past this many summaries, ranks are joined by state alone.
constexpr size_t kMostSummaries = 64;
constexpr size_t kMostSteps = 16;

const Call* lastCall(const Snapshot& own, LaneId lane) {
  const LaneState* state = own.lane(lane);
  if (state != nullptr && state->has(Trait::MatchesByName) && !state->sequences.empty()) {
    return &std::ranges::max_element(state->sequences, {}, &TransferSequence::order)->last;
  }
  return state != nullptr && !state->calls.empty() ? &state->calls->back() : nullptr;
}

const Stack& stackToShow(const Member& member, const Involved& involved, LaneId stuckLane) {
  const Snapshot& own = member.snapshot;
  if (involved.call != nullptr) {
    return own.site(involved.call->site);
  }
  if (!own.crash.stack.empty()) {
    return own.crash.stack;
  }
  const bool hasLeft =
      !member.isActive() || member.hasClosed(involved.lane != 0 ? involved.lane : stuckLane);
  const ThreadState* thread = hasLeft ? nullptr : busyThread(own);
  // In a large job, a waiting thread sends no stack but that of its call.
  for (const Wait& wait : own.waits) {
    if (thread != nullptr && thread->stack.empty() && wait.call.thread == thread->id) {
      return own.site(wait.call.site);
    }
  }
  const Call* last = lastCall(own, stuckLane);
  return thread != nullptr ? thread->stack : own.site(last != nullptr ? last->site : 0);
}

Step stepOf(const Snapshot& own, const Call& call) {
  return {
      call.seq, std::string(opName(call.signature.op)), call.signature.describe(),
      placeOf(own.site(call.site))};
}

// Returns a few of the rank's exceptions, without those that a library caught for itself.
std::vector<SeenException> exceptionsOf(const Snapshot& own) {
  constexpr size_t kMostExceptions = 4;
  std::vector<SeenException> exceptions = own.rankContext->exceptions;
  std::erase_if(exceptions, [](const SeenException& each) {
    return each.fate == Fate::Caught && (each.stack.empty() || !each.stack.back().user);
  });
  std::ranges::stable_sort(exceptions, {}, &SeenException::fate);
  exceptions.resize(std::min(exceptions.size(), kMostExceptions));
  return exceptions;
}

std::vector<Step> historyOf(const Snapshot& own, const Involved& stuck) {
  std::vector<Step> steps;
  const LaneState* lane = own.lane(stuck.lane);
  for (const Call& call : lane != nullptr ? lane->calls : SharedList<Call>()) {
    if (stuck.call == nullptr || isTransfer(stuck.call->signature.op) ||
        call.slot <= stuck.call->slot) {
      steps.push_back(stepOf(own, call));
    }
  }
  steps.erase(
      steps.begin(), steps.end() - static_cast<ptrdiff_t>(std::min(steps.size(), kMostSteps)));
  return steps;
}

// Hashes a stack, to group the ranks that are at one place. Only the program's innermost frames
// count, as most ranks of a large job send no others.
uint64_t placeKey(const Stack& stack) {
  constexpr size_t kMostFrames = 8;
  uint64_t key = 0;
  size_t users = 0;
  size_t installed = 0;
  for (const Frame& frame : stack) {
    if (isProgram(frame) && ++(frame.user ? users : installed) <= kMostFrames) {
      key = mixPlace(key, frame);
    }
  }
  const Frame* fallback = users + installed == 0 ? userFrame(stack) : nullptr;
  return fallback != nullptr ? mixPlace(0, *fallback) : key;
}

class Summarizer {
 public:
  Summarizer(const Job& job, const Involved& stuck, bool numbersAll)
      : job_(job), stuck_(stuck), numbersAll_(numbersAll) {}

  // Adds the rank to the summary for its state and place, unless it has been added before.
  void add(const Involved& involved) {
    if (!listed_.insert(involved.rank).second) {
      return;
    }
    const Member& member = job_[involved.rank];
    const LaneId lane = involved.lane != 0 ? involved.lane : stuck_.lane;
    RankSummary summary =
        involved.call != nullptr
            ? describeCall(job_, involved, numbersAll_ ? Involved{} : stuck_, names_)
            : describeRank(job_, involved.rank, lane);
    const Stack& stack = stackToShow(member, involved, stuck_.lane);
    const auto [place, isNewPlace] = places_.try_emplace(&stack);
    if (isNewPlace) {
      place->second = placeKey(stack);
    }
    const uint64_t text = std::hash<std::string>()(summary.detail);
    uint64_t key = mix(mix(static_cast<uint64_t>(involved.role), text), place->second);
    // Ranks that others wait for are added first, and get only half the room so their waiters fit.
    const size_t room = involved.role == Role::Missing ? kMostSummaries / 2 : kMostSummaries;
    const bool crowded = !byKey_.contains(key) && summaries_.size() >= room;
    if (crowded) {
      key = mixText(0, stateName(summary.state));
      summary = {
          .state = summary.state, .detail = cat(stateName(summary.state), " in other places")};
    }
    const auto [found, isNew] = byKey_.try_emplace(key, summaries_.size());
    if (isNew && !crowded) {
      summary.stack = stack;
      summary.history = historyOf(member.snapshot, stuck_);
      summary.transfers = transfersOf(member.snapshot, lane, kMostSteps);
      summary.progress = member.snapshot.rankContext->progress;
      summary.progress.paces.clear();
      summary.exceptions = exceptionsOf(member.snapshot);
      summary.threads = *member.snapshot.threads;
      summary.workers = involved.call == nullptr ? member.snapshot.workers : summary.workers;
      if (involved.call == nullptr && summary.thread.empty()) {
        summary.awaited = member.snapshot.awaited;
      }
    }
    if (isNew) {
      summaries_.push_back(std::move(summary));
      ranks_.emplace_back();
    }
    ranks_[found->second].push_back(involved.rank);
  }

  void addTheRest() {
    const Rank worldSize = job_.worldSize();
    for (Rank rank = 0; rank < worldSize; ++rank) {
      if (listed_.contains(rank)) {
        continue;
      }
      Involved involved{.rank = rank, .role = Role::Bystander};
      for (const Wait& wait : job_[rank].snapshot.waits) {
        if (!wait.isOwnAffair() && job_[rank].isActive() &&
            (involved.wait == nullptr || wait.age > involved.wait->age)) {
          involved = {rank, Role::Bystander, &wait, &wait.call, wait.lane, nullptr};
        }
      }
      add(involved);
    }
  }

  size_t size() const {
    return summaries_.size();
  }

  std::vector<RankSummary> finish() {
    for (size_t at = 0; at < summaries_.size(); ++at) {
      summaries_[at].ranks = RankSet(ranks_[at]);
      if (summaries_[at].ranks.size() == 1) {
        summaries_[at].host = job_[ranks_[at][0]].identity.host;
        summaries_[at].pid = job_[ranks_[at][0]].identity.pid;
      }
    }
    return std::move(summaries_);
  }

 private:
  const Job& job_;
  const Involved& stuck_;
  bool numbersAll_;
  std::vector<RankSummary> summaries_;
  std::vector<std::vector<Rank>> ranks_;
  std::map<uint64_t, size_t> byKey_;
  std::unordered_set<Rank> listed_;
  CallNames names_;
  std::unordered_map<const Stack*, uint64_t> places_; // This has the placeKey() of each stack.
};

} // namespace

std::vector<Step> transfersOf(const Snapshot& own, LaneId lane, size_t most) {
  std::map<uint64_t, const Call*> inOrder;
  if (const LaneState* state = own.lane(lane)) {
    for (const TransferSequence& sequence : state->sequences) {
      inOrder[sequence.order] = &sequence.last;
    }
  }
  // Among older transfers, only the last for each peer and tag is on record. The list therefore
  // stops at the first gap in their order.
  std::vector<Step> steps;
  for (auto each = inOrder.rbegin(); each != inOrder.rend() && steps.size() < most &&
                                     each->first + steps.size() == inOrder.rbegin()->first;
       ++each) {
    steps.insert(steps.begin(), stepOf(own, *each->second));
  }
  return steps;
}

RankSummaries summarizeRanks(const Job& job, const Finding& finding) {
  const RankSet suspects(finding.suspects);
  std::vector<Involved> ordered = finding.involved;
  const auto order = [&](const Involved& each) {
    const bool sameCall = each.lane == finding.stuck.lane && each.call != nullptr &&
                          finding.stuck.call != nullptr &&
                          each.call->signature.op == finding.stuck.call->signature.op;
    return std::tuple(
        !suspects.contains(each.rank), each.role, !sameCall && each.role == Role::Waiter,
        each.rank);
  };
  std::ranges::stable_sort(ordered, {}, order);
  ordered.insert(ordered.begin(), finding.cycle.begin(), finding.cycle.end());

  Summarizer summarizer(job, finding.stuck, !finding.cycle.empty());
  for (const Involved& each : ordered) {
    summarizer.add(each);
  }
  const size_t shown = summarizer.size();
  summarizer.addTheRest();
  RankSummaries summaries{summarizer.finish(), shown};
  addTimelines(job, summaries.all);
  return summaries;
}

std::vector<RankSummary> summarizeJob(const Job& job) {
  const Involved nothing;
  Summarizer summarizer(job, nothing, true);
  summarizer.addTheRest();
  return summarizer.finish();
}

} // namespace watchdog

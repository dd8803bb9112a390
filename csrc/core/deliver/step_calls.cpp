#include "core/deliver/step_calls.h"

#include <algorithm>

#include "core/base/hash.h"

namespace watchdog {

StepCalls::StepCalls(Recorder& recorder, const StepCalls* earlier)
    : recorder_(recorder), thread_(recorder.thread().id), earlierVerdicts_(verdicts()) {
  for (const auto& lane : openLanes()) {
    starts_[lane->info.id] = {
        lane->ring.newest(), lane->transfers.begun(),
        earlier != nullptr ? earlier->startOf(*lane).collectives : 0};
  }
}

bool StepCalls::canRepair(const Lane& lane) {
  return lane.info.world == kDefaultWorld && lane.canFail() && lane.canBeFenced() &&
         !lane.has(Trait::Declared) && !lane.closed && !lane.isGone() &&
         lane.info.group != kVoteGroup;
}

Lanes StepCalls::openLanes() const {
  Lanes lanes = recorder_.lanes();
  std::erase_if(lanes, [](const auto& lane) {
    return lane->closed || lane->isGone() || lane->info.group == kVoteGroup;
  });
  return lanes;
}

StepCalls::Start StepCalls::startOf(const Lane& lane) const {
  const auto found = starts_.find(lane.info.id);
  return found != starts_.end() ? found->second : Start{};
}

std::vector<Record> StepCalls::collectivesOn(const Lane& lane) const {
  std::vector<Record> records;
  for (uint64_t index = std::max(startOf(lane).collectives + 1, lane.ring.oldest());
       index <= lane.ring.newest(); ++index) {
    if (const auto record = lane.ring.read(index);
        record && record->thread == thread_ && !record->has(kVoid)) {
      records.push_back(*record);
    }
  }
  return records;
}

bool StepCalls::hasMadeTransfers(const Lane& lane) const {
  const auto isOpen = [&](const Transfers::Open& each) { return each.record.thread == thread_; };
  const auto wasLast = [&](const TransferSequence& each) { return each.last.thread == thread_; };
  return lane.transfers.begun() != startOf(lane).transfers &&
         (std::ranges::any_of(lane.transfers.open(SIZE_MAX), isOpen) ||
          std::ranges::any_of(lane.transfers.sequences(SIZE_MAX), wasLast));
}

// Returns an unfinished call of the step's thread. A send or a receive counts only if a CUDA stream
// waits for it, since any other may be meant for a later step.
Ticket StepCalls::pendingOn(const Lane& lane) const {
  for (uint64_t index = lane.ring.nextPending(startOf(lane).settled + 1); index != 0;
       index = lane.ring.nextPending(index + 1)) {
    if (lane.ring.read(index).value_or(Record{}).thread == thread_) {
      return Ticket::of(lane.info.number, false, index);
    }
  }
  if (lane.has(Trait::OrderedByStream) && lane.transfers.isUsed()) {
    for (const Transfers::Open& each : lane.transfers.open(SIZE_MAX)) {
      if (each.record.thread == thread_ && each.record.has(kAwaited)) {
        return Ticket::of(lane.info.number, true, each.index);
      }
    }
  }
  return {};
}

std::optional<StepCalls::Pending> StepCalls::pending() const {
  for (const auto& lane : openLanes()) {
    if (const Ticket ticket =
            canRepair(*lane) && !lane->hasFailed() ? pendingOn(*lane) : Ticket{}) {
      return Pending{lane, ticket};
    }
  }
  return std::nullopt;
}

// Returns this rank's verdicts that break something. A skipped step also fails its groups with an
// Incident, but that one ends no job and is left out.
std::vector<std::shared_ptr<Incident>> StepCalls::verdicts() const {
  std::vector<std::shared_ptr<Incident>> found{recorder_.incidentInScope()};
  for (const auto& lane : recorder_.lanes()) {
    if (!lane->closed && lane->hasFailed()) {
      found.push_back(lane->collectiveFailure());
    }
  }
  std::erase_if(found, [](const auto& each) {
    return !each || !each->verdict.report.endsJob || each->verdict.breaksNothing();
  });
  return found;
}

std::vector<std::shared_ptr<Incident>> StepCalls::newVerdicts() const {
  auto found = verdicts();
  std::erase_if(
      found, [&](const auto& it) { return std::ranges::count(earlierVerdicts_, it) > 0; });
  return found;
}

std::vector<LaneId> StepCalls::inFlight() const {
  std::vector<LaneId> ids;
  for (const auto& lane : openLanes()) {
    if (canRepair(*lane) &&
        (hasMadeTransfers(*lane) || (!collectivesOn(*lane).empty() && lane->hasPendingCalls()))) {
      ids.push_back(lane->info.id);
    }
  }
  return ids;
}

std::vector<Fingerprint> StepCalls::fingerprints(bool marksFailed) const {
  std::vector<Fingerprint> found;
  for (const auto& lane : openLanes()) {
    const std::vector<Record> records = collectivesOn(*lane);
    const bool isMarked = marksFailed && lane->hasFailed();
    if (!canRepair(*lane) || (records.empty() && !isMarked)) {
      continue;
    }
    const bool lacksRecords = lane->ring.oldest() > startOf(*lane).collectives + 1;
    Fingerprint& own = found.emplace_back(Fingerprint{.id = lane->info.id});
    own.members = isMarked || lacksRecords ? 0 : static_cast<Rank>(lane->members.size());
    for (const Record& record : records) {
      own.hash += mix(record.slot, record.signature.matchKey());
      own.balance += record.balance;
    }
  }
  return found;
}

std::string StepCalls::beyondRepair() const {
  const auto isReplayed = [](const Record& each) { return each.has(kReplayed); };
  for (const auto& lane : openLanes()) {
    const std::vector<Record> records = collectivesOn(*lane);
    const bool isForeign = !canRepair(*lane) && (!records.empty() || hasMadeTransfers(*lane));
    if (isForeign || std::ranges::any_of(records, isReplayed)) {
      return lane->info.label;
    }
  }
  return "";
}

} // namespace watchdog

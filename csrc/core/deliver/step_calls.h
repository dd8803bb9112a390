#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "core/model/vote.h"
#include "core/record/recorder.h"

namespace watchdog {

// The waits for a step's votes are recorded as barriers on a lane of this name.
constexpr std::string_view kVoteGroup = "watchdog.step";

// Tells what has happened since a step began. The step's calls are those of the thread that made
// this object, so a group that only a background thread uses is left alone. Any thread may ask.
class StepCalls {
 public:
  // `earlier` is the previous step, or null. That step has waited for all calls older than itself,
  // so the search for unfinished calls begins at its start.
  StepCalls(Recorder& recorder, const StepCalls* earlier);

  struct Pending {
    std::shared_ptr<Lane> lane;
    Ticket ticket;
  };
  // Returns an unfinished call of the step's thread, which may be older than the step.
  std::optional<Pending> pending() const;
  std::vector<std::shared_ptr<Incident>> newVerdicts() const;
  // Returns the groups in which the step may be waiting, or may have left a message behind.
  std::vector<LaneId> inFlight() const;
  // Returns a hash of the step's collectives on each group, for comparing with the other ranks'.
  // With `marksFailed`, a group that has failed on this rank always compares as unequal.
  std::vector<Fingerprint> fingerprints(bool marksFailed) const;
  // Returns the label of a group that the step has used and that cannot be replaced, or "".
  std::string beyondRepair() const;

  // Returns whether a new backend can take this one's place.
  static bool canRepair(const Lane& lane);

 private:
  struct Start {
    uint64_t collectives = 0;
    uint64_t transfers = 0;
    uint64_t settled = 0; // The thread's collectives up to this index have all ended.
  };

  Lanes openLanes() const;
  Start startOf(const Lane& lane) const;
  std::vector<Record> collectivesOn(const Lane& lane) const;
  bool hasMadeTransfers(const Lane& lane) const;
  Ticket pendingOn(const Lane& lane) const;
  std::vector<std::shared_ptr<Incident>> verdicts() const;

  const Recorder& recorder_;
  const uint16_t thread_;
  std::map<LaneId, Start> starts_;
  std::vector<std::shared_ptr<Incident>> earlierVerdicts_;
};

} // namespace watchdog

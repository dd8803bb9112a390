#pragma once

#include "core/coordinator/job_log.h"

namespace watchdog {

// Two ranks made these compatible calls from different lines, or for different modules.
struct OrderLead {
  Focus focus;
  Rank rank = kNoRank;
  Rank otherRank = kNoRank;
};

// Finds mismatches that the backend completed, by comparing hashes of runs of calls that ranks
// send. A difference is only a hint, so the ranks must then be asked for the calls behind it.
class DigestBoard {
 public:
  DigestBoard(const Roster& roster, JobLog& log) : roster_(roster), log_(log) {}

  // Compares a rank's hash with its peers'. Returns a hint if only the calls' source lines differ.
  std::optional<OrderLead> add(Rank rank, const Digest& digest, size_t members);
  void addTo(Inquiry& inquiry);
  // Forgets the hash differences that the last inquiry asked about, except in the group of
  // `pending`, a mismatch that has yet to be confirmed.
  void settleLeads(const Finding* pending);
  bool hasLeads() const {
    return !leads_.empty();
  }
  bool hasLead(LaneId lane) const {
    return leads_.contains(lane);
  }
  // Stops comparing a group whose mismatch has been reported.
  void ignore(LaneId lane);

  // Holds back further mismatch warnings for this group, for longer each time. After a mismatch
  // that did not raise, all later calls of the group may differ too.
  void mute(const Focus& mismatch, Millis now);
  void unmute(Millis now);
  // Returns, for each group, the last collective at which a mismatch needs no further warning.
  std::map<LaneId, uint64_t> warnedUpTo(Millis now) const;

 private:
  struct Tally {
    Rank firstRank = kNoRank;
    Digest first;
    uint64_t balance = 0; // The splits of all_to_all calls that match add up to 0.
    size_t reports = 0;
  };
  struct WarnedLane {
    uint64_t slot = 0;
    bool isMuted = false;
    Backoff muting;
  };

  const Roster& roster_;
  JobLog& log_;
  std::unordered_map<LaneId, std::map<std::pair<uint64_t, uint64_t>, Tally>> tallies_;
  std::map<LaneId, Focus> leads_; // Each group's earliest calls with unequal hashes are kept.
  std::map<LaneId, Focus> asked_;
  std::set<LaneId> ignored_;
  std::map<LaneId, WarnedLane> warned_;
};

} // namespace watchdog

#pragma once

#include "core/diagnose/wait_graph.h"

namespace watchdog {

struct Alarm {
  Urgency urgency = Urgency::Warning;
  Rank rank = kNoRank;
  const Wait* wait = nullptr;
  std::optional<size_t> meeting; // This indexes WaitGraph::meetings, if the wait is in a call.
};

struct Alarms {
  std::vector<Alarm> raised;
  std::vector<ExtendedWait> extended;
};

Alarms findAlarms(const WaitGraph& graph);
// Returns the waits whose timeout restarts, as a rank that they need is in a section or debugger.
std::vector<ExtendedWait> findExtendedWaits(const WaitGraph& graph);

} // namespace watchdog

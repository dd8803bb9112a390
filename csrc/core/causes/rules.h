#pragma once

#include "core/diagnose/wait_graph.h"

namespace watchdog {

// This declares the rule of each row of core/model/causes.h.
//
// A rule is a pure function of observed facts. It returns nothing, or a Finding with these fields:
//   cause      The rule's row.
//   urgency    Urgency::Proof raises at once, so no healthy job may ever satisfy such a rule.
//   key        A mix() of what stays the same while the hang lasts. Ranks raise only once two
//              diagnoses in a row give the same key.
//   involved   The ranks that raise: those that wait, from WaitGraph::involve, and each suspect as
//              Role::Missing. This is never empty.
//   suspects   The ranks at fault, if some can be singled out.
//   stuck      The call that the report names. chooseStuckCall picks one from `involved`.
// Heartbeats leave out a wait that is younger than kYoungestReported, so a rule may not see it.
#define WATCHDOG_ROW(enumerator, name, errorClass, rule, headline) \
  std::optional<Finding> rule(const WaitGraph& graph);
WATCHDOG_CAUSES(WATCHDOG_ROW)
#undef WATCHDOG_ROW

std::optional<Finding> findUnprovenCycle(const WaitGraph& graph);
std::optional<Finding> findUncheckedCall(const WaitGraph& graph);
// Finds the ranks that this wait finally depends on. Returns nothing if it may only be slow.
std::optional<Finding> followWait(const WaitGraph& graph, const Waiter& waiter);

// Adds to a finding which ranks raise, which groups fail, and where the ranks' code paths parted.
void followUp(const WaitGraph& graph, Finding& finding);

Cause causeOfLeaving(const Member& member, LaneId lane);

} // namespace watchdog

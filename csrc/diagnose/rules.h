#pragma once

#include "diagnose/wait_graph.h"

namespace watchdog {

// Each rule looks for one kind of trouble, and fills in who is involved.
std::optional<Finding> findMismatch(const WaitGraph& graph);
std::optional<Finding> findShortBuffer(const WaitGraph& graph);
std::optional<Finding> findContradiction(const WaitGraph& graph);
std::optional<Finding> findDeparture(const WaitGraph& graph);
std::optional<Finding> findDeadlock(const WaitGraph& graph);
std::optional<Finding> findUnprovenCycle(const WaitGraph& graph);
std::optional<Finding> findUncheckedCall(const WaitGraph& graph);
std::optional<Finding> findOverdue(const WaitGraph& graph, Diagnosis& diagnosis);

// Shared by the rules.

// Names the departure of a member: finished, crashed or lost.
Cause causeOfLeaving(const Member& member, LaneId lane);

// Names the call of the lowest waiter among those that wait for a suspect, or else among all.
void chooseStuckCall(Finding& finding);

void findDivergences(const Job& job, Finding& finding);

// Decides who raises and which lanes fail.
void setScope(const WaitGraph& graph, Finding& finding);

} // namespace watchdog

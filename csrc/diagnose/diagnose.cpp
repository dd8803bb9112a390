#include <algorithm>

#include "diagnose/rules.h"

namespace watchdog {

std::optional<Focus> Finding::focus() const {
  constexpr uint64_t kHistory = 16;
  if (stuck.call == nullptr || stuck.lane == 0 || isTransfer(stuck.call->signature.op)) {
    return std::nullopt;
  }
  const uint64_t slot = stuck.call->slot;
  return Focus{stuck.lane, slot - std::min(slot, kHistory), slot};
}

void chooseStuckCall(Finding& finding) {
  const RankSet suspects(finding.suspects);
  const auto preference = [&](const Involved& each) {
    const bool direct = each.waitsFor && suspects.contains(each.waitsFor->lowest());
    // On NCCL a send only looks stuck when the receive in its batch is.
    const bool sends = each.wait->kind == WaitKind::Transfer && each.call->signature.op == Op::Send;
    const bool destroys = each.wait->kind == WaitKind::Destroy; // it only waits for the calls
    return std::tuple(!direct, destroys, sends, each.rank, each.call->slot);
  };
  for (const Involved& each : finding.involved) {
    if (each.role == Role::Waiter &&
        (finding.stuck.wait == nullptr || preference(each) < preference(finding.stuck))) {
      finding.stuck = each;
    }
  }
}

Diagnosis diagnose(const Job& job) {
  const WaitGraph graph(job);
  Diagnosis diagnosis;
  std::optional<Finding>& finding = diagnosis.finding;
  for (const auto rule :
       {findMismatch, findShortBuffer, findContradiction, findDeparture, findDeadlock}) {
    finding = rule(graph);
    if (finding) {
      break;
    }
  }
  // Always run: it also finds the waits that are excused.
  std::optional<Finding> overdue = findOverdue(graph, diagnosis);
  if (!finding && (!overdue || overdue->urgency < Urgency::Due)) {
    finding = findUncheckedCall(graph);
  }
  if (!finding) {
    finding = overdue ? std::move(overdue) : findUnprovenCycle(graph);
  }
  if (finding) {
    std::sort(finding->suspects.begin(), finding->suspects.end());
    findDivergences(job, *finding);
    setScope(graph, *finding);
  }
  return diagnosis;
}

} // namespace watchdog

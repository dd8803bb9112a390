#include <algorithm>

#include "core/wording/headlines.h"
#include "core/wording/inner_waits.h"

namespace watchdog {
namespace {

std::string whereItIs(const HeadlineParts& parts, const Snapshot& own) {
  if (own.inDebugger) {
    return "stopped in a debugger";
  }
  const ThreadState* thread = busyThread(own);
  if (thread != nullptr && thread->activity == Activity::AwaitingTask) {
    return "an idle actor";
  }
  const Wait* section = regionOf(own, WaitKind::Section);
  const Involved& stuck = parts.finding.stuck;
  const bool isInPackage = thread != nullptr && stuck.call != nullptr &&
                           partInPackage(thread->stack, stackOf(parts.job, stuck));
  const std::string place = thread != nullptr ? placeOf(thread->stack, isInPackage) : "";
  std::string text = regionOf(own, WaitKind::Loader) != nullptr ? " in a DataLoader" : "";
  text += regionOf(own, WaitKind::Store) != nullptr ? " in a wait on the store" : "";
  const Wait* outside = outsideWaitOf(own);
  text += outside != nullptr ? cat(" in ", outsideWaitName(*outside)) : "";
  text += section != nullptr ? cat(" in section \"", section->name, '"') : "";
  text += withPrefix(" at ", place) + withPrefix(", ", innerWaitPhrase(own));
  return cat(
      parts.finding.urgency == Urgency::Due ? "stuck" : "still",
      text.empty() ? " elsewhere" : text);
}

} // namespace

std::string wordStall(const HeadlineParts& parts) {
  const Finding& finding = parts.finding;
  const RankSet& suspects = parts.suspects;
  if (finding.variant == Variant::NothingWrong) {
    return "nothing is wrong as far as this shows: no rank waits for another, and none has failed";
  }
  if (finding.variant == Variant::DeviceStopped) {
    return cat(
        suspects.size() == 1 ? "the GPU of " : "the GPUs of ", withVerb(suspects, " has", " have"),
        " stopped, and ", parts.waited());
  }
  if (finding.variant == Variant::DeviceBusy && finding.stuck.wait->replayed &&
      finding.stuck.wait->started && suspects.contains(finding.stuck.rank)) {
    return cat(
        "the GPU of ", suspects.describe(), " is stuck in a CUDA graph, in or after ",
        nameOf(parts.job, finding.stuck), parts.number(), ", which other ranks have finished");
  }
  if (finding.variant == Variant::DeviceBusy) {
    return cat(
        "the GPU of ", suspects.describe(), " is stuck in earlier work and never started ",
        nameOf(parts.job, finding.stuck), parts.number());
  }
  if (finding.variant == Variant::DroppedHandle) {
    return cat(
        suspects.describe(), " dropped the handle of its ",
        finding.stuck.call->signature.op == Op::Recv ? "isend" : "irecv", ", and ", parts.waited());
  }
  if (suspects.empty()) {
    return cat(parts.waited(), ", and nothing is known of ", parts.awaited().describe());
  }
  if (parts.firstSuspect().presence == Presence::Unknown && parts.job.offlineEvidence) {
    return cat(suspects.describe(), " left no record, and ", parts.waited());
  }
  const std::string where = whereItIs(parts, parts.firstSuspect().snapshot);
  const bool together = std::ranges::all_of(finding.suspects, [&](Rank rank) {
    return whereItIs(parts, parts.job[rank].snapshot) == where;
  });
  const std::string who = together ? cat(withVerb(suspects, " is ", " are "), where)
                                   : cat(suspects.describe(), " are elsewhere (rank ",
                                         suspects.lowest(), " is ", where, ')');
  if (finding.variant == Variant::Standstill) {
    return wordStandstill(parts.job, finding, who);
  }
  return finding.stuck.wait != nullptr ? cat(who, ", and ", parts.waited())
                                       : cat(who, " after ", duration(finding.trigger.wait->age));
}

std::string wordTransport(const HeadlineParts& parts) {
  const LaneState* lane = laneOf(parts.job, parts.finding.stuck);
  if (lane != nullptr && lane->members.empty()) {
    return parts.waited();
  }
  for (const Involved& each : parts.finding.involved) {
    if (each.wait != nullptr && !each.wait->error.empty() && parts.finding.tainted) {
      return cat(
          "NCCL failed on rank ", each.rank, " in ", nameOf(parts.job, each), parts.number(), ": ",
          printable(each.wait->error, 160));
    }
  }
  const Involved& stuck = parts.finding.stuck;
  if (parts.job.offlineEvidence && stuck.call->seq == 0 && stuck.wait->kind != WaitKind::Transfer) {
    return cat("no rank is seen to be missing, yet ", parts.waited());
  }
  if (stuck.wait->kind == WaitKind::Transfer && stuck.call->signature.peer != kNoRank) {
    const Rank peer = stuck.call->signature.peer;
    const bool sends = stuck.call->signature.op == Op::Send;
    return cat(
        "the message from rank ", sends ? stuck.rank : peer, " to rank ", sends ? peer : stuck.rank,
        " has not arrived", parts.job.offlineEvidence ? "" : cat(" in ", duration(stuck.wait->age)),
        ", though both made their calls", parts.number());
  }
  return cat(
      "every member made the same call and it",
      stuck.wait->replayed ? ", or the work after it in its CUDA graph," : "",
      " does not complete: ", parts.waited());
}

} // namespace watchdog

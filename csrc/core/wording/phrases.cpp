#include "core/wording/phrases.h"

#include <array>

namespace watchdog {

std::string placeOf(const Frame& frame) {
  return cat(baseName(frame.file), ':', frame.line);
}

std::string placeOf(const Stack& stack, bool inPackage) {
  const Frame* frame = inPackage ? findFirst(stack, isProgram) : nullptr;
  frame = frame != nullptr ? frame : userFrame(stack);
  return frame != nullptr ? placeOf(*frame) : "";
}

std::string atPlaces(const Stack& stack) {
  const std::string place = placeOf(stack);
  const std::string inner = placeOf(stack, true);
  return place.empty() ? "" : cat(" at ", inner, inner == place ? "" : cat(" (from ", place, ')'));
}

std::string groupName(const LaneState& lane) {
  return lane.label == "default" ? "default group" : cat("group ", lane.label);
}

std::string groupPhrase(const LaneState& lane) {
  if (lane.members.empty()) {
    return "a group made outside torch.distributed";
  }
  return cat(groupName(lane), lane.label == "default" ? "" : " of " + lane.members.describe());
}

std::string opOf(const Involved& involved) {
  switch (involved.wait != nullptr ? involved.wait->kind : WaitKind::Collective) {
    case WaitKind::Init:
      return "init_process_group";
    case WaitKind::NewGroup:
      return "new_group";
    case WaitKind::Destroy:
      return "destroy_process_group";
    case WaitKind::Fence:
      return "fence";
    default:
      return involved.call != nullptr ? std::string(opName(involved.call->signature.op)) : "";
  }
}

std::string knownOpOf(const Involved& involved) {
  const std::string op = opOf(involved);
  return op == opName(Op::Unknown) ? "" : op;
}

std::string nameOf(const Job& job, const Involved& involved) {
  if (involved.call == nullptr || (involved.wait != nullptr && !involved.wait->isCall())) {
    return opOf(involved);
  }
  return libraryCallOf(involved.call->signature.op, stackOf(job, involved));
}

std::string numberOf(const Job& job, const Involved& involved) {
  const LaneState* lane = laneOf(job, involved);
  if (lane == nullptr || lane->label.empty() || involved.call == nullptr) {
    return "";
  }
  if (involved.call->seq == 0) {
    return groupPhrase(*lane);
  }
  const Op op = involved.call->signature.op;
  if (lane->has(Trait::MatchesByName) && !isTransfer(op)) {
    const std::string name =
        job[involved.rank].snapshot.rankContext->subjectName(involved.call->subject);
    return cat(
        name.empty() ? "" : cat('"', name, "\" #", involved.call->seq, ", "), groupPhrase(*lane));
  }
  const bool tagged = involved.wait != nullptr && involved.wait->tag > 0;
  return cat(
      isTransfer(op) ? opName(op) : "collective", " #", involved.call->seq,
      tagged ? cat(" with tag ", involved.wait->tag) : "", ", ", groupPhrase(*lane));
}

std::string outsideWaitName(const Wait& wait) {
  const Wait there{.kind = wait.outsideKind, .call = wait.call};
  return wait.name.empty()
             ? "the set-up of another group"
             : cat(opOf({.wait = &there, .call = &there.call}),
                   wait.name == "default" ? " on its default group" : " on group " + wait.name);
}

std::string_view stateName(RankState state) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"unknown", "called", "waiting", "running", "debugger", "finished", "crashed", "lost"});
  return kNames.at(static_cast<size_t>(state));
}

std::string_view activityName(Activity activity) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"", "spinning or computing", "asleep", "waiting on a lock", "in disk I/O", "reading stdin",
       "waiting on a socket or pipe", "waiting for a child process",
       "keeping the GIL in native code", "idle, waiting for its next task"});
  return kNames.at(static_cast<size_t>(activity));
}

} // namespace watchdog

#include "core/wording/stack_fork.h"

#include <algorithm>

namespace watchdog {
namespace {

bool isSameFunction(const Frame* one, const Frame* other) {
  return one->function == other->function && baseName(one->file) == baseName(other->file);
}

std::vector<const Frame*> outermostFirst(const Stack& stack) {
  std::vector<const Frame*> frames;
  for (auto frame = stack.rbegin(); frame != stack.rend(); ++frame) {
    if (isUsersOrLibrarys(*frame)) {
      frames.push_back(&*frame);
    }
  }
  return frames;
}

// If no rank waits in a call, two of those that have stalled are compared with each other.
std::array<Rank, 2> ranksToCompare(const Sides& sides) {
  const std::vector<Rank> suspects = RankSet(sides.finding.suspects).list();
  if (sides.usual.rank == kNoRank && sides.finding.cause == Cause::Stalled && suspects.size() > 1) {
    return {suspects[0], suspects[1]};
  }
  return {std::min(sides.odd.rank, sides.usual.rank), std::max(sides.odd.rank, sides.usual.rank)};
}

// Comparing two ranks' stacks tells nothing about a fault of a host, a GPU or the network.
bool canBeCompared(const Sides& sides) {
  const Cause cause = sides.finding.cause;
  const Variant variant = sides.finding.variant;
  return sides.odd.rank != sides.usual.rank && cause != Cause::Lost && cause != Cause::Transport &&
         variant != Variant::DeviceBusy && variant != Variant::DeviceStopped &&
         variant != Variant::SharedDevice && variant != Variant::OtherDevice;
}

Stack stackToCompare(const Sides& sides, Rank rank) {
  const Involved& side = rank == sides.odd.rank ? sides.odd : sides.usual;
  const Member& member = sides.job[rank];
  if (!canBeCompared(sides)) {
    return {};
  }
  if (side.call != nullptr) {
    return stackOf(sides.job, side);
  }
  if (!member.snapshot.crash.stack.empty()) {
    return member.snapshot.crash.stack;
  }
  if (const ThreadState* thread = busyThread(member.snapshot)) {
    return thread->stack;
  }
  Stack last;
  for (const FrameState& frame : member.snapshot.rankContext->frames) {
    last.push_back(frame.place);
  }
  return last;
}

const Stack& stackOfCall(const Snapshot& own, LaneId lane, uint64_t seq) {
  const LaneState* state = own.lane(lane);
  const auto isIt = [&](const Call& call) { return call.seq == seq; };
  const Call* call = state != nullptr ? findFirst(state->calls, isIt) : nullptr;
  return own.site(call != nullptr ? call->site : 0);
}

} // namespace

StackFork::StackFork(const Stack& one, const Stack& other)
    : frames{outermostFirst(one), outermostFirst(other)} {
  auto& [own, theirs] = frames;
  // The ranks may have different launchers, so we skip to the outermost function that both are in.
  const auto start = std::ranges::find_first_of(own, theirs, isSameFunction);
  if (start == own.end()) {
    return;
  }
  const auto isStart = [&](const Frame* each) { return isSameFunction(each, *start); };
  theirs.erase(theirs.begin(), std::ranges::find_if(theirs, isStart));
  own.erase(own.begin(), start);
  while (!hasTwoLines && inCommon < std::min(own.size(), theirs.size()) &&
         isSameFunction(own[inCommon], theirs[inCommon])) {
    hasTwoLines = own[inCommon]->line != theirs[inCommon]->line;
    ++inCommon;
  }
}

Comparison::Comparison(const Sides& compared)
    : sides(compared),
      ranks(ranksToCompare(sides)),
      stacks{stackToCompare(sides, ranks[0]), stackToCompare(sides, ranks[1])},
      fork(stacks[0], stacks[1]) {}

const FrameState& Comparison::stateOf(Rank rank, const Frame& frame) const {
  const FrameState* found = &unread_;
  for (const FrameState& each : sides.job[rank].snapshot.rankContext->frames) {
    if (!isSameFunction(&each.place, &frame)) {
      continue;
    }
    if (each.place.line == frame.line) {
      return each;
    }
    // A call on a GPU does not block, so its function may have moved on to another line.
    found = std::ranges::count(each.source, frame.line, &SourceLine::number) > 0 ? &each : found;
  }
  return *found;
}

void addFramesToHistories(const Sides& sides, std::vector<RankSummary>& summaries) {
  const LaneId lane = sides.finding.stuck.lane;
  for (RankSummary& summary : summaries) {
    const Rank other = summary.ranks.contains(sides.usual.rank) ? sides.odd.rank : sides.usual.rank;
    for (Step& step : summary.history) {
      const Stack& stack = stackOfCall(sides.job[summary.ranks.lowest()].snapshot, lane, step.seq);
      const StackFork fork(stack, stackOfCall(sides.job[other].snapshot, lane, step.seq));
      const Frame* frame = fork.hasTwoLines ? fork.lastInCommon(0) : findFirst(stack, isProgram);
      step.frame = frame != nullptr ? cat(placeOf(*frame), " in ", frame->function) : "";
    }
  }
}

} // namespace watchdog

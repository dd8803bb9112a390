// The conditions in the source at which two ranks may have parted.
#include <algorithm>

#include "core/diagnose/slips.h"

namespace watchdog {
namespace {

// The program's frames of one side's call, innermost first.
struct Path {
  Rank rank = kNoRank;
  Stack frames;
  std::vector<Surroundings> around;
};

Path pathOf(const Job& job, const Involved& side) {
  const Snapshot& own = job[side.rank].snapshot;
  const SiteId site = side.call != nullptr ? side.call->site : 0;
  Path path{side.rank, programFrames(own.site(site))};
  for (size_t at = 0; at < path.frames.size(); ++at) {
    path.around.push_back(own.surroundingsOf(site, at));
  }
  return path;
}

// From the frame where the two part inwards, the first such line that the other has not passed too.
std::optional<slip::Condition> findIn(
    const Path& own, const Path& other, NearbyLine Surroundings::* kind) {
  const bool leavesLoop = kind == &Surroundings::loopExit;
  const bool isUsersOwn =
      std::any_of(own.frames.begin(), own.frames.end(), [](auto& each) { return each.user; });
  const size_t unshared = own.frames.size() - sharedDepth(own.frames, other.frames);
  for (size_t step = 0; step < unshared; ++step) {
    // Of a rank that has left, only the loop nearest to the call is a fair guess.
    const size_t at = other.frames.empty() ? step : unshared - 1 - step;
    const Surroundings& around = own.around[at];
    const NearbyLine& line = around.*kind;
    const auto isShared = [&](const Surroundings& theirs) {
      return (theirs.*kind).line == line.line && (theirs.*kind).text == line.text &&
             (leavesLoop || theirs.isInElse == around.isInElse);
    };
    const bool isFarInPackage =
        isUsersOwn && !own.frames[at].user && (step > 0 || other.frames.empty());
    if (line.line != 0 && !isFarInPackage &&
        std::none_of(other.around.begin(), other.around.end(), isShared)) {
      Frame frame = own.frames[at];
      frame.line = line.line;
      frame.text = line.text;
      return slip::Condition{own.rank, other.rank, std::move(frame), leavesLoop, around.isInElse};
    }
  }
  return std::nullopt;
}

} // namespace

void findConditions(const Job& job, const Finding& finding, std::vector<Slip>& slips) {
  const auto [odd, usual] = sidesOf(finding);
  const Path first = pathOf(job, odd);
  const Path second = pathOf(job, usual);
  std::optional<slip::Condition> found;
  if (finding.cause == Cause::Finished) {
    found = findIn(second, first, &Surroundings::loopExit);
  } else if (finding.cause == Cause::Mismatch && !first.frames.empty() && !second.frames.empty()) {
    for (const auto kind : {&Surroundings::guard, &Surroundings::loopExit}) {
      found = found ? found : findIn(first, second, kind);
      found = found ? found : findIn(second, first, kind);
    }
  }
  if (found) {
    slips.push_back({std::move(*found), Mistake::UnsharedDecision, true});
  }
}

} // namespace watchdog

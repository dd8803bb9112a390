#pragma once

#include <string>
#include <vector>

#include "core/base/text.h"
#include "core/diagnose/finding.h"

namespace watchdog {

using Lines = std::vector<std::string>;

inline std::string withPrefix(std::string_view prefix, std::string_view text) {
  return text.empty() ? "" : cat(prefix, text);
}

// Returns "rank 1 is" or "ranks 1-3 are", given " is" and " are".
inline std::string withVerb(const RankSet& ranks, std::string_view one, std::string_view many) {
  return cat(ranks.describe(), ranks.size() == 1 ? one : many);
}

// Returns "train.py:41" for the user's innermost frame, or with `inPackage` also a package's.
std::string placeOf(const Stack& stack, bool inPackage = false);
std::string placeOf(const Frame& frame);
// Returns " at train.py:41", or " at trainer.py:9 (from train.py:41)" for a line in a package.
std::string atPlaces(const Stack& stack);

// Returns "default group" or "group 2".
std::string groupName(const LaneState& lane);
// Returns "default group" or "group 2 of ranks 0-3".
std::string groupPhrase(const LaneState& lane);

// Returns the op as the report names it: "all_reduce", or a function such as "new_group".
std::string opOf(const Involved& involved);
// Returns opOf(), or "" if the op is unknown, as when a log does not name it.
std::string knownOpOf(const Involved& involved);
// Returns the op as the message names it, such as "DDP gradient all_reduce in backward".
std::string nameOf(const Job& job, const Involved& involved);
// Returns "collective #4, default group", or "" if the rank is in no call.
std::string numberOf(const Job& job, const Involved& involved);
// Returns "all_reduce on group 2" for a wait in a communicator outside the default group.
std::string outsideWaitName(const Wait& wait);

std::string_view activityName(Activity activity);
std::string_view stateName(RankState state);

// Says what a library such as DDP was doing when it made a call, in its users' words. Returns the
// bare op if the user made the call directly.
std::string libraryCallOf(Op op, const Stack& stack);

// Returns " for layers.3" if the module or the parameters that a call is for are known.
std::string subjectOf(const Snapshot& own, const Call& call);

// Says whether two stacks differ inside a package that one line of the user's code calls.
bool partInPackage(const Stack& stack, const Stack& other);

// Picks at most `most` frames, innermost first: the user's own, the one in which the stack parts
// from `other`, and the innermost of a few libraries' files. `other` may be the stack itself.
std::vector<const Frame*> framesToShow(const Stack& stack, const Stack& other, size_t most);

void addFrames(const std::vector<const Frame*>& frames, size_t indent, Lines& lines);

std::string padded(std::string text, size_t width);

// Joins the lines of a message. Their parts came from other processes, so each line is clipped.
std::string joinClipped(Lines lines);
constexpr size_t kLongestMessageLine = 600;

} // namespace watchdog

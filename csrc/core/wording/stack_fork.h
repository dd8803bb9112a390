#pragma once

#include <array>

#include "core/wording/clues.h"

namespace watchdog {

// A StackFork lines two stacks up, and says where they part. It points into both.
struct StackFork {
  StackFork(const Stack& one, const Stack& other);

  // Returns the side's frame in the innermost function that both are in, or null if there is none.
  const Frame* lastInCommon(size_t side) const {
    return inCommon > 0 ? frames.at(side)[inCommon - 1] : nullptr;
  }

  // These are the frames of the user's code and of libraries, outermost first.
  std::array<std::vector<const Frame*>, 2> frames;
  size_t inCommon = 0; // This many frames are of the same functions on both sides.
  bool hasTwoLines = false; // The two sides are at different lines of the last of those functions.
};

// A Comparison holds the stacks of two ranks of a finding, and their frames' variables and source.
class Comparison {
 public:
  explicit Comparison(const Sides& compared);
  Comparison(const Comparison&) = delete;
  Comparison& operator=(const Comparison&) = delete;
  ~Comparison() = default;

  // Returns the rank's variables and source for this frame. Both are empty if they were not read.
  const FrameState& stateOf(Rank rank, const Frame& frame) const;

  const Sides& sides;
  const std::array<Rank, 2> ranks; // The lower rank is side 0.
  const std::array<Stack, 2> stacks;
  const StackFork fork;

 private:
  const FrameState unread_;
};

// A Difference is a variable whose value differs between the two sides, in a function of both.
struct Difference {
  size_t depth = 0; // This is the function's index in StackFork::frames.
  std::array<const Variable*, 2> values{};
};

// Returns the few differing variables that best explain why the ranks parted, the best first.
std::vector<Difference> findDifferences(const Comparison& comparison);
void addVariableClues(
    const Comparison& comparison, const std::vector<Difference>& differences, Clues& clues);

// Quotes the source where the two stacks part, in at most `room` lines. A blank line ends each
// function's excerpt.
Lines listFork(
    const Comparison& comparison, const std::vector<Difference>& differences, size_t room);

// Labels each earlier call in the summaries with the frame at which its stack parts from that of
// the other compared rank's call, or else with the program's innermost frame.
void addFramesToHistories(const Sides& sides, std::vector<RankSummary>& summaries);

// Returns the frame's own line of source, and up to `before` lines of code above it.
std::vector<SourceLine> linesUpTo(const FrameState& state, const Frame& frame, size_t before);
bool isBranch(const SourceLine& line);
// Says whether the line names the variable, or an object that holds it other than `self`.
bool mentions(const SourceLine& line, const Variable& variable);

} // namespace watchdog

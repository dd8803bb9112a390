// Compares two ranks' variables, in the functions that both are in.
#include <algorithm>
#include <map>
#include <set>

#include "core/wording/stack_fork.h"

namespace watchdog {
namespace {

bool isScalar(const Variable& variable) {
  return variable.measure == Measure::Flag || variable.measure == Measure::Integer ||
         variable.measure == Measure::Fraction;
}

bool differ(const Variable& one, const Variable& other) {
  if (one.measure == other.measure || (isScalar(one) && isScalar(other))) {
    return one.value != other.value || one.digest != other.digest;
  }
  return one.value == "None" || other.value == "None";
}

// Says whether the values are of a kind that differs in a healthy job too, such as paths, losses
// and times. Those are shown only if the code near where the stacks part uses them.
bool oftenDiffer(const Variable& one, const Variable& other) {
  const auto isFinite = [](const Variable& each) {
    // "nan" and "inf" have an n.
    return each.measure == Measure::Fraction && !contains(each.value, "n");
  };
  return one.value == other.value || (isFinite(one) && isFinite(other));
}

// Use says how closely the code of a function bears on a variable. The closest comes first.
enum class Use : uint8_t { InBranch, NearLine, Elsewhere };

Use useOf(const Comparison& comparison, size_t depth, const Variable& variable) {
  Use use = Use::Elsewhere;
  const auto namesIt = [&](const SourceLine& line) { return mentions(line, variable); };
  const auto testsIt = [&](const SourceLine& line) { return isBranch(line) && namesIt(line); };
  for (const size_t side : {0, 1}) {
    const Frame& frame = *comparison.fork.frames.at(side)[depth];
    const FrameState& state = comparison.stateOf(comparison.ranks.at(side), frame);
    if (std::ranges::any_of(state.source, testsIt)) {
      return Use::InBranch;
    }
    use = std::ranges::any_of(linesUpTo(state, frame, 1), namesIt) ? Use::NearLine : use;
  }
  return use;
}

const Variable* variableOf(
    const Comparison& comparison, Rank rank, const Frame& frame, const std::string& name) {
  const auto isIt = [&](const Variable& each) { return each.name == name; };
  return findFirst(comparison.stateOf(rank, frame).variables, isIt);
}

// Returns the compared rank `side`, and the finding's other ranks with its value of the variable.
RankSet ranksLike(const Comparison& comparison, const Difference& difference, size_t side) {
  const Variable& value = *difference.values.at(side);
  const Frame& frame = *comparison.fork.frames.at(side)[difference.depth];
  std::set<Rank> ranks{comparison.ranks.at(side)};
  for (const Involved& each : comparison.sides.finding.involved) {
    const Variable* own = variableOf(comparison, each.rank, frame, value.name);
    if (own != nullptr && own->measure == value.measure && !differ(*own, value)) {
      ranks.insert(each.rank);
    }
  }
  return RankSet({ranks.begin(), ranks.end()});
}

bool isLeftOver(const Variable& one, const Variable& other) {
  return one.isFromEndedLoop && other.isFromEndedLoop;
}

// A caller's `trainer.stops` and a method's `self.stops` are one variable if their values agree.
std::string identityOf(const Variable& one, const Variable& other) {
  const size_t dot = one.name.find('.');
  return cat(one.name.substr(dot != std::string::npos ? dot : 0), ' ', one.value, ' ', other.value);
}

std::string noteOnAge(const Comparison& comparison, const Difference& difference) {
  const auto [one, other] = difference.values;
  if (isLeftOver(*one, *other)) {
    return " (left from a loop that has ended)";
  }
  return one->isBeingReplaced == other->isBeingReplaced
             ? ""
             : cat(" (rank ", comparison.ranks.at(one->isBeingReplaced ? 0 : 1),
                   " has yet to get its next value)");
}

// Returns "len(batches) is 6 on rank 0 and 7 on rank 1". `named` carries the ranks of the previous
// phrase from call to call, so that the same ranks are not named again.
std::string describeDifference(
    const Comparison& comparison, const Difference& difference, std::array<RankSet, 2>& named) {
  const Variable* one = difference.values[0];
  const Variable* other = difference.values[1];
  if (one->value == other->value) {
    return one->measure == Measure::Text
               ? cat(one->name, " differs")
               : cat("the texts in ", one->name, " differ, or their order does");
  }
  const Measure measure = one->measure == other->measure ? one->measure : Measure::Other;
  const std::array ranks{
      ranksLike(comparison, difference, 0), ranksLike(comparison, difference, 1)};
  const bool areNew = std::exchange(named, ranks) != ranks;
  const auto valueOf = [&](size_t side) {
    const Variable& own = *difference.values.at(side);
    return cat(
        isScalar(own) || one->measure == other->measure ? own.value : "not None",
        areNew ? cat(" on ", ranks.at(side).describe()) : "");
  };
  return cat(
      measure == Measure::Length ? cat("len(", one->name, ')') : one->name,
      measure == Measure::Shape ? ".shape" : "", " is ", valueOf(0), " and ", valueOf(1));
}

// Variables are read as they are now, which is not always as they were at the call.
std::string noteOnLaterValues(const Sides& sides) {
  std::vector<Rank> ranks;
  for (const Involved* side : {&sides.odd, &sides.usual}) {
    const LaneState* lane = side->call != nullptr ? laneOf(sides.job, *side) : nullptr;
    const bool isCollective = side->role == Role::Caller
                                  ? lane != nullptr && !isTransfer(side->call->signature.op)
                                  : lane != nullptr && side->waitsIn(WaitKind::Collective);
    if (isCollective && (side->call->done || lane->issued > side->call->slot)) {
      ranks.push_back(side->rank);
    }
  }
  return ranks.empty()
             ? ""
             : cat(" (read after ", RankSet(ranks).describe(), " had gone past the call)");
}

// A rank that is a step ahead has other data, so its values may differ for that reason alone.
std::string noteOnSteps(const Comparison& comparison) {
  const auto& [one, other] = comparison.ranks;
  const Progress& own = comparison.sides.job[one].snapshot.rankContext->progress;
  const Progress& theirs = comparison.sides.job[other].snapshot.rankContext->progress;
  return own.backwardPasses == theirs.backwardPasses || own.backwardPasses == 0 ||
                 theirs.backwardPasses == 0
             ? ""
             : cat(" Rank ", own.backwardPasses > theirs.backwardPasses ? one : other,
                   " has begun more backward passes, so these values may be of different "
                   "iterations.");
}

} // namespace

std::vector<Difference> findDifferences(const Comparison& comparison) {
  constexpr size_t kMostShown = 6;
  const StackFork& fork = comparison.fork;
  std::multimap<std::tuple<bool, bool, bool, Use, Measure>, Difference> found;
  std::set<std::string> seen;
  bool hasPassedUser = false;
  for (size_t depth = fork.inCommon; depth-- > 0;) {
    const Frame& frame = *fork.frames[0][depth];
    const bool isFork = fork.hasTwoLines && depth + 1 == fork.inCommon;
    const bool isClose = isFork || (isProgram(frame) && !hasPassedUser);
    hasPassedUser = hasPassedUser || frame.user;
    for (const Variable& own : comparison.stateOf(comparison.ranks[0], frame).variables) {
      const Variable* other =
          variableOf(comparison, comparison.ranks[1], *fork.frames[1][depth], own.name);
      if (other == nullptr || !differ(own, *other) || !(isFork || isProgram(frame))) {
        continue;
      }
      const Use use = useOf(comparison, depth, own);
      const Use farthest = own.measure == Measure::Text ? Use::NearLine : Use::InBranch;
      if ((!oftenDiffer(own, *other) || (isClose && use <= farthest)) &&
          seen.insert(identityOf(own, *other)).second) {
        found.insert(
            {{isLeftOver(own, *other), use == Use::Elsewhere, !isClose, use, own.measure},
             {depth, {&own, other}}});
      }
    }
  }
  std::vector<Difference> differences;
  for (auto each = found.begin(); each != found.end() && differences.size() < kMostShown; ++each) {
    differences.push_back(each->second);
  }
  return differences;
}

void addVariableClues(
    const Comparison& comparison, const std::vector<Difference>& differences, Clues& clues) {
  constexpr size_t kMostFunctions = 3;
  std::set<size_t> done;
  for (const Difference& first : differences) {
    if (done.size() == kMostFunctions || !done.insert(first.depth).second) {
      continue;
    }
    std::vector<std::string> parts;
    std::array<RankSet, 2> named;
    for (const Difference& each : differences) {
      if (each.depth == first.depth) {
        parts.push_back(describeDifference(comparison, each, named) + noteOnAge(comparison, each));
      }
    }
    const std::string& function = comparison.fork.frames[0][first.depth]->function;
    clues.push_back(
        {"variables",
         cat("In ", function, ", ", join(parts, "; "), noteOnLaterValues(comparison.sides), '.')});
  }
  if (!differences.empty()) {
    clues.back().text += noteOnSteps(comparison);
  }
}

} // namespace watchdog

// Quotes the source around the place where two stacks part, and makes no claim about that code.
#include <algorithm>
#include <map>
#include <set>

#include "core/wording/stack_fork.h"

namespace watchdog {
namespace {

constexpr size_t kLinesBefore = 3;
constexpr size_t kLongestListing = 12;

bool isCode(const SourceLine& line) {
  return !trim(line.text).empty() && !trim(line.text).starts_with('#');
}

// A Listing holds the known lines of one function, and which of them are to be shown.
class Listing {
 public:
  void add(const FrameState& state, const Frame& frame, size_t before, Rank rank) {
    for (const SourceLine& line : state.source) {
      if (isCode(line)) {
        known_[line.number] = line;
      }
    }
    for (const SourceLine& line : linesUpTo(state, frame, before)) {
      shown_.insert(line.number);
    }
    ranks_[frame.line].push_back(rank);
  }

  // Adds the branches that read the rank or one of these variables, or that leave a loop.
  void addBranchesOn(std::vector<const Variable*> variables, size_t most) {
    // Loop counters are left out, as they differ between any ranks that are out of step.
    std::erase_if(variables, [&](const Variable* each) { return isLoopVariable(*each); });
    addBranches(most, [&](const SourceLine& line) {
      const auto isRead = [&](const Variable* each) { return mentions(line, *each); };
      return contains(line.text, "rank") || std::ranges::any_of(variables, isRead) ||
             leavesLoop(line);
    });
  }

  // Adds the nearest branches that `isWanted` accepts, each with the line after it.
  template <typename Test>
  void addBranches(size_t most, const Test& isWanted) {
    std::multimap<int32_t, int32_t> nearestFirst;
    for (const auto& [number, line] : known_) {
      if (isBranch(line) && isWanted(line)) {
        nearestFirst.emplace(std::abs(number - ranks_.begin()->first), number);
      }
    }
    for (const auto& [distance, number] : nearestFirst) {
      const auto next = known_.upper_bound(number);
      if (next != known_.end() && shown_.size() + 2 <= most) {
        shown_.insert({number, next->first});
      }
    }
  }

  // Returns nothing if the source is unknown.
  Lines layOut(const std::string& title) const {
    size_t indent = SIZE_MAX;
    size_t width = 0;
    for (const int32_t number : shown_) {
      indent = std::min(indent, known_.at(number).text.find_first_not_of(' '));
      width = std::max(width, labelOf(number).size());
    }
    Lines lines{title};
    for (const int32_t number : shown_) {
      const auto line = known_.find(number);
      if (number != *shown_.begin() && !shown_.contains(std::prev(line)->first)) {
        lines.push_back(std::string(width + 4, ' ') + "...");
      }
      lines.push_back(
          cat("  ", padded(labelOf(number), width), "  ",
              padded(cat(number), cat(*shown_.rbegin()).size()), "  ",
              clipped(line->second.text.substr(indent), 120)));
    }
    lines.emplace_back();
    return shown_.empty() ? Lines{} : lines;
  }

 private:
  std::string labelOf(int32_t number) const {
    return ranks_.contains(number) ? RankSet(ranks_.at(number)).describe() : "";
  }

  bool leavesLoop(const SourceLine& branch) const {
    const auto next = known_.upper_bound(branch.number);
    const std::string_view text = next != known_.end() ? trim(next->second.text) : "";
    return text == "break" || text == "continue";
  }

  bool isLoopVariable(const Variable& variable) const {
    return std::ranges::any_of(known_, [&](const auto& numbered) {
      const std::string_view text = trim(numbered.second.text);
      return text.starts_with("for ") &&
             !afterWord(text.substr(0, text.find(" in ")), variable.name).empty();
    });
  }

  std::map<int32_t, SourceLine> known_;
  std::set<int32_t> shown_;
  std::map<int32_t, std::vector<Rank>> ranks_;
};

std::string functionPhrase(const Frame& frame) {
  return cat(frame.function, " (", baseName(frame.file), "):");
}

Lines listLastInCommon(
    const Comparison& comparison, const std::vector<Difference>& differences, size_t most) {
  const StackFork& fork = comparison.fork;
  size_t depth = fork.inCommon - 1;
  while (!fork.hasTwoLines && depth > 0 && !isProgram(*fork.frames[0][depth])) {
    --depth;
  }
  Listing listing;
  for (const size_t side : {0, 1}) {
    const Frame& frame = *fork.frames.at(side)[depth];
    const Rank rank = comparison.ranks.at(side);
    listing.add(comparison.stateOf(rank, frame), frame, kLinesBefore, rank);
  }
  std::vector<const Variable*> variables;
  for (const Difference& each : differences) {
    if (each.depth == depth) {
      variables.push_back(each.values[0]);
    }
  }
  listing.addBranchesOn(variables, most);
  return listing.layOut(
      cat(fork.hasTwoLines ? "The stacks part in " : "Both stacks pass through ",
          functionPhrase(*fork.frames[0][depth])));
}

bool isCondition(const SourceLine& line) {
  return isBranch(line) && !trim(line.text).starts_with("for ");
}

// Picks one of the frames that only this side has: one whose line closely follows a condition, or
// else one of the user's that has any. In a library, the condition must stand right above the line.
const Frame* ownFrameToList(const Comparison& comparison, size_t side) {
  std::vector<const Frame*> frames = comparison.fork.frames.at(side);
  frames.erase(frames.begin(), frames.begin() + static_cast<ptrdiff_t>(comparison.fork.inCommon));
  std::ranges::stable_partition(frames, &Frame::user);
  const Frame* fallback = nullptr;
  for (const Frame* frame : frames) {
    const FrameState& state = comparison.stateOf(comparison.ranks.at(side), *frame);
    if (std::ranges::any_of(
            linesUpTo(state, *frame, frame->user ? kLinesBefore : 1), isCondition)) {
      return frame;
    }
    if (fallback == nullptr && frame->user && std::ranges::any_of(state.source, isCondition)) {
      fallback = frame;
    }
  }
  return fallback;
}

// Quotes a function that only this side's rank is in. The other rank has skipped or left it, so any
// branch of the user's there may be the reason.
Lines listOwnBranch(const Comparison& comparison, size_t side, size_t most) {
  const Frame* frame = ownFrameToList(comparison, side);
  if (frame == nullptr) {
    return {};
  }
  const Rank rank = comparison.ranks.at(side);
  Listing listing;
  listing.add(comparison.stateOf(rank, *frame), *frame, frame->user ? kLinesBefore : 1, rank);
  listing.addBranches(most, [&](const SourceLine&) { return frame->user; });
  return listing.layOut(cat("Further in, rank ", rank, " is in ", functionPhrase(*frame)));
}

} // namespace

std::vector<SourceLine> linesUpTo(const FrameState& state, const Frame& frame, size_t before) {
  std::vector<SourceLine> lines;
  for (auto line = state.source.rbegin(); line != state.source.rend(); ++line) {
    if (isCode(*line) && lines.size() <= before && (!lines.empty() || line->number == frame.line)) {
      lines.insert(lines.begin(), *line);
    }
  }
  return lines;
}

bool isBranch(const SourceLine& line) {
  constexpr auto kKeywords =
      std::to_array<std::string_view>({"if", "elif", "else", "while", "for", "except"});
  const std::string_view text = trim(line.text);
  const std::string_view first(text.begin(), std::ranges::find_if_not(text, isNameLetter));
  // A colon or an open bracket tells a statement from a line of a comprehension or a ternary.
  return std::ranges::count(kKeywords, first) > 0 && (contains(text, ":") || text.ends_with('('));
}

bool mentions(const SourceLine& line, const Variable& variable) {
  std::string words = variable.name;
  std::ranges::replace_if(words, [](char letter) { return !isNameLetter(letter); }, ' ');
  return std::ranges::any_of(split(words, ' '), [&](std::string_view word) {
    return word != "self" && !afterWord(line.text, word).empty();
  });
}

Lines listFork(
    const Comparison& comparison, const std::vector<Difference>& differences, size_t room) {
  if (comparison.fork.inCommon == 0) {
    return {};
  }
  Lines lines = listLastInCommon(comparison, differences, kLongestListing);
  if (lines.size() > room) {
    lines = listLastInCommon(comparison, differences, 0);
  }
  if (lines.size() > room) {
    return {};
  }
  // Both sides are shown briefly before either is shown at length.
  for (const size_t most : {kLongestListing, kLongestListing * 2 / 3, size_t{0}}) {
    const std::array own{listOwnBranch(comparison, 0, most), listOwnBranch(comparison, 1, most)};
    if (most > 0 && lines.size() + own[0].size() + own[1].size() > room) {
      continue;
    }
    for (const Lines& each : own) {
      if (lines.size() + each.size() <= room) {
        lines.insert(lines.end(), each.begin(), each.end());
      }
    }
    break;
  }
  return lines;
}

} // namespace watchdog

#include "core/diagnose/crossed_calls.h"

#include <algorithm>
#include <array>
#include <functional>
#include <map>

#include "core/base/text.h"

namespace watchdog {
namespace {

constexpr uint64_t kFarthestApart = 32;
constexpr int kEnoughRounds = 3;

struct Pair {
  std::array<const Call*, 2> calls{};
  std::array<Stack, 2> frames; // These leave out torch's own frames.
};
using Pairs = std::map<uint64_t, Pair>;

// A Place identifies a call by its inner frames alone, so it is the same from any caller.
struct Place {
  uint64_t matchKey = 0;
  Stack inner;

  bool isThatOf(const Call& call, const Stack& frames) const {
    return call.signature.matchKey() == matchKey && frames.size() >= inner.size() &&
           std::equal(inner.begin(), inner.end(), frames.begin(), isSamePlace);
  }
  bool isThatOf(const Pair& pair, size_t side) const {
    return isThatOf(*pair.calls.at(side), pair.frames.at(side));
  }
};

struct Parting {
  std::array<Place, 2> places;
  // `isBranch` is false if the stacks part because one line of a loop calls each item in turn.
  bool isBranch = false;
};

// Says whether the source text that follows a name is a call, as in `name(`, `name.f(` or `name](`.
bool isCalled(std::string_view rest) {
  const auto isOnTheWay = [](char each) {
    return isNameLetter(each) || each == '.' || each == ']';
  };
  const auto* const end = std::find_if_not(rest.begin(), rest.end(), isOnTheWay);
  return end != rest.end() && *end == '(';
}

// Says whether the line calls its loop's variable, as in `for metric in metrics: metric.compute()`.
bool callsEachItem(std::string_view line, std::string_view loop) {
  const auto headers = afterWord(afterWord(line, "for").empty() ? loop : line, "for");
  if (headers.empty() || contains(headers[0], " in range(")) {
    return false;
  }
  std::string names(headers[0].substr(0, headers[0].find(" in ")));
  std::ranges::replace_if(names, std::not_fn(isNameLetter), ' ');
  return std::ranges::any_of(split(names, ' '), [&](std::string_view name) {
    return std::ranges::any_of(afterWord(line, name), isCalled);
  });
}

std::optional<Parting> partingOf(const Snapshot& first, const Pair& pair) {
  const auto& [one, other] = pair.frames;
  const size_t shared = sharedDepth(one, other);
  if (shared == one.size() || shared == other.size()) {
    return std::nullopt;
  }
  const size_t at = one.size() - shared - 1;
  const size_t otherAt = other.size() - shared - 1;
  const bool isOneFunction = one[at].function == other[otherAt].function &&
                             baseName(one[at].file) == baseName(other[otherAt].file);
  const auto placesUpTo = [&](ptrdiff_t more) {
    const uint64_t key = pair.calls[0]->signature.matchKey();
    return std::array{
        Place{key, {one.begin(), one.begin() + static_cast<ptrdiff_t>(at) + more}},
        Place{key, {other.begin(), other.begin() + static_cast<ptrdiff_t>(otherAt) + more}}};
  };
  const auto called = placesUpTo(0);
  const bool calleesDiffer =
      stackKey(called[0].inner) != stackKey(called[1].inner) && at > 0 && otherAt > 0;
  const Site* site =
      findFirst(first.sites, [&](const Site& each) { return each.id == pair.calls[0]->site; });
  const bool isLoop =
      !isOneFunction && shared > 0 &&
      callsEachItem(one[at + 1].text, at + 1 < site->loops.size() ? site->loops[at + 1] : "");
  return Parting{isOneFunction && calleesDiffer ? called : placesUpTo(1), !isLoop};
}

// Returns the number of the next collective after `slot` that the rank `side` (0 or 1) makes from
// `place` and the other rank does not. Returns 0 if none follows soon.
uint64_t nextAt(const Pairs& pairs, uint64_t slot, size_t side, const Place& place) {
  for (auto each = pairs.upper_bound(slot);
       each != pairs.end() && each->first - slot <= kFarthestApart; ++each) {
    if (place.isThatOf(each->second, side) && !place.isThatOf(each->second, 1 - side)) {
      return each->first;
    }
  }
  return 0;
}

// The two arms of an `if` may match each other on purpose. That is unlikely if, until now, both
// ranks have always run both calls in the same order.
bool wereInStep(const Pairs& pairs, uint64_t slot, uint64_t distance, const Parting& parting) {
  int rounds = 0;
  for (auto each = pairs.begin(); each->first < slot; ++each) {
    const auto later = pairs.find(each->first + distance);
    for (const Place& place : parting.places) {
      if (place.isThatOf(each->second, 0) != place.isThatOf(each->second, 1)) {
        return false;
      }
    }
    if (later != pairs.end() && later->first < slot &&
        parting.places[0].isThatOf(each->second, 0) &&
        parting.places[1].isThatOf(later->second, 0)) {
      ++rounds;
    }
  }
  return rounds >= kEnoughRounds;
}

// Where ranks take turns at a role on purpose, a third rank stays at one line while two swap.
bool takeTurns(
    const std::vector<CallsOfRank>& ranks,
    LaneId lane,
    std::array<uint64_t, 2> slots,
    const Parting& parting) {
  const auto stays = [&](const CallsOfRank& rank, const Place& place) {
    const LaneState* own = rank.snapshot.lane(lane);
    return own != nullptr && std::ranges::all_of(slots, [&](uint64_t slot) {
             const Call* call = own->callAt(slot);
             return call != nullptr &&
                    place.isThatOf(*call, programFrames(rank.snapshot.site(call->site)));
           });
  };
  return std::any_of(ranks.begin() + 2, ranks.end(), [&](const CallsOfRank& rank) {
    return stays(rank, parting.places[0]) || stays(rank, parting.places[1]);
  });
}

// Pairs the two ranks' collectives by their number. Returns no pairs if any two differ in their op
// or arguments, because that is an ordinary mismatch.
Pairs pairUp(const Snapshot& one, const Snapshot& other, LaneId lane) {
  Pairs pairs;
  const LaneState* own = one.lane(lane);
  const LaneState* theirs = other.lane(lane);
  if (own == nullptr || theirs == nullptr) {
    return pairs;
  }
  for (const Call& call : own->calls) {
    const Call* same = theirs->callAt(call.slot);
    if (same != nullptr && same->signature.matchKey() != call.signature.matchKey()) {
      return {};
    }
    if (same != nullptr && call.signature.bytes != 0) {
      pairs[call.slot] = {
          {&call, same},
          {programFrames(one.site(call.site)), programFrames(other.site(same->site))}};
    }
  }
  return pairs;
}

} // namespace

std::optional<CrossedCalls> findCrossedCalls(const std::vector<CallsOfRank>& ranks, LaneId lane) {
  const Pairs pairs = pairUp(ranks.at(0).snapshot, ranks.at(1).snapshot, lane);
  for (const auto& [slot, pair] : pairs) {
    const auto [first, second] = pair.calls;
    if (first->subject != 0 && second->subject != 0 && first->subject != second->subject) {
      return CrossedCalls{true, first, second};
    }
    const auto parting = partingOf(ranks[0].snapshot, pair);
    const uint64_t ownTurn = parting ? nextAt(pairs, slot, 0, parting->places[1]) : 0;
    const uint64_t theirTurn = parting ? nextAt(pairs, slot, 1, parting->places[0]) : 0;
    if (!parting || ownTurn == 0 || theirTurn == 0 ||
        takeTurns(ranks, lane, {slot, ownTurn}, *parting)) {
      continue;
    }
    const Parting reversed{{parting->places[1], parting->places[0]}};
    if (!parting->isBranch || wereInStep(pairs, slot, ownTurn - slot, *parting) ||
        wereInStep(pairs, slot, theirTurn - slot, reversed)) {
      return CrossedCalls{false, first, second};
    }
  }
  return std::nullopt;
}

} // namespace watchdog

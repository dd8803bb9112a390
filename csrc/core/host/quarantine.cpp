#include "core/host/quarantine.h"

#include <algorithm>
#include <iterator>

#include "core/base/text.h"

namespace watchdog {
namespace {

bool isDefaultGroup(const Lane& lane) {
  return lane.info.world == kDefaultWorld && lane.info.label == "default";
}

bool isDestroyed(const std::shared_ptr<Lane>& lane) {
  return lane->closed || lane->isGone();
}

// Returns whether the new group has the members of the aborted one, less the suspects.
bool isOfSurvivors(const Lane& made, const Lane& aborted, const RankSet& suspects) {
  std::vector<Rank> survivors = aborted.info.globalRanks;
  std::erase_if(survivors, [&](Rank rank) { return suspects.contains(rank); });
  return survivors.size() < aborted.info.globalRanks.size() && made.members == RankSet(survivors);
}

bool replaces(const Lane& made, const std::shared_ptr<Lane>& aborted, const Report& report) {
  // A group that has already made calls is no replacement, but an old one found by a new enable().
  if (!made.has(Trait::OrderedByStream) || made.issued() > 0 ||
      (made.info.world == kDefaultWorld) != (aborted->info.world == kDefaultWorld)) {
    return false;
  }
  if (made.info.world != kDefaultWorld) {
    return isDestroyed(aborted) || made.info.label == aborted->info.label;
  }
  if (isDeparture(report.cause) && isOfSurvivors(made, *aborted, report.suspects)) {
    return true;
  }
  if (isDefaultGroup(made) || isDefaultGroup(*aborted)) {
    return isDefaultGroup(made) && isDestroyed(aborted);
  }
  const auto wasMember = [&](Rank rank) { return aborted->members.contains(rank); };
  return made.members == aborted->members ||
         (isDestroyed(aborted) && std::ranges::all_of(made.info.globalRanks, wasMember));
}

} // namespace

template <typename Change>
void Quarantine::update(const Change& change) {
  std::vector<Entry> before; // This copy keeps dropped groups alive until the lock is released.
  const std::lock_guard lock(mutex_);
  before = entries_;
  change();
  std::erase_if(entries_, [](const Entry& each) { return each.aborted.empty(); });
  isOn_ = std::ranges::any_of(entries_, &Entry::hasBegun);
}

void Quarantine::expect(const std::shared_ptr<Incident>& incident, const Lanes& failed) {
  Entry entry{incident};
  std::ranges::copy_if(failed, std::back_inserter(entry.aborted), [](const auto& lane) {
    return lane->has(Trait::OrderedByStream) && lane->needsAbort();
  });
  update([&] { entries_.push_back(entry); });
}

void Quarantine::begin(const Incident& incident) {
  update([&] {
    for (Entry& entry : entries_) {
      entry.hasBegun = entry.hasBegun || entry.incident.get() == &incident;
    }
  });
}

void Quarantine::noteNewLanes(const Lanes& made) {
  const bool isNewWorld =
      std::ranges::any_of(made, [](const auto& each) { return isDefaultGroup(*each); });
  update([&] {
    bool rebuilds = false;
    for (Entry& entry : entries_) {
      const auto isReplaced = [&](const std::shared_ptr<Lane>& aborted) {
        return std::ranges::any_of(made, [&](const auto& each) {
          return replaces(*each, aborted, entry.incident->verdict.report);
        });
      };
      rebuilds |= entry.incident->released && std::erase_if(entry.aborted, isReplaced) > 0;
    }
    // A job that rebuilds need not bring back every group that it has destroyed.
    for (Entry& entry : entries_) {
      std::erase_if(entry.aborted, [&](const auto& lane) {
        return rebuilds && entry.incident->released && (isNewWorld || isDestroyed(lane));
      });
    }
  });
}

void Quarantine::lift() {
  update([&] {
    std::erase_if(entries_, [](const Entry& each) { return each.incident->released.load(); });
  });
}

bool Quarantine::isExpected() const {
  const std::lock_guard lock(mutex_);
  return !entries_.empty();
}

std::shared_ptr<Incident> Quarantine::incident() const {
  if (!isOn()) {
    return nullptr;
  }
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(entries_, &Entry::hasBegun);
  return found != entries_.end() ? found->incident : nullptr;
}

std::string wordRefusal(std::string_view refused) {
  return cat(
      "The watchdog refused to ", printable(refused, 400),
      ", because after NCCL's abort GPU tensors and their copies may hold garbage. Your last "
      "checkpoint is intact. Replace the failed group and load it, or call "
      "watchdog.lift_quarantine() if you know the data to be good.");
}

} // namespace watchdog

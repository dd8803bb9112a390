#include "adapters/c10d/module/groups.h"

#include <algorithm>
#include <numeric>

#include "adapters/c10d/gloo/gloo_lane.h"
#include "core/base/text.h"
#ifdef WATCHDOG_NCCL
#include "adapters/c10d/nccl/lookout.h"
#include "adapters/c10d/nccl/nccl_lane.h"
#endif

namespace watchdog {
namespace {

struct Current {
  std::mutex mutex; // No other lock is taken under this one.
  std::shared_ptr<Groups> groups;
};
Current* current = new Current; // This is never freed, as threads may call during exit.
std::atomic<uint64_t> generation{1};

// Each thread remembers its lookups, so that a call takes no lock.
struct Lookups {
  uint64_t generation = 0;
  std::vector<Groups::Entry> entries;
};
thread_local Lookups lookups;
// This points at `lookups`, and is quicker to reach: a thread-local object with a destructor costs
// two thread-local accesses, and a plain pointer one.
constinit thread_local Lookups* shortcutToLookups = nullptr;

c10d::Backend* backendOf(const c10d::ProcessGroup& group, c10::DeviceType deviceType) {
  // The map has one or two entries, so a search is quicker than hashing.
  for (const auto& [type, backend] : torch_private::backends(group)) {
    if (type == deviceType) {
      return backend.get();
    }
  }
  return nullptr;
}

template <typename Entries>
const Groups::Entry* entryIn(
    const Entries& entries, const c10d::ProcessGroup& group, const c10d::Backend* backend) {
  for (const Groups::Entry& each : entries) {
    if (each.backend == backend && each.group._unsafe_get_target() == &group) {
      return &each;
    }
  }
  return nullptr;
}

[[gnu::noinline]] const Groups::Entry* lookUp(
    c10d::ProcessGroup& group, c10::DeviceType deviceType) {
  Lookups& own = lookups;
  shortcutToLookups = &own;
  if (const uint64_t now = generation.load(std::memory_order_acquire); own.generation != now) {
    own.entries.clear();
    own.generation = now;
  }
  const auto groups = backendOf(group, deviceType) != nullptr ? currentGroups() : nullptr;
  return groups ? &own.entries.emplace_back(groups->find(group, deviceType)) : nullptr;
}

std::vector<Rank> membersOf(
    const c10d::ProcessGroup& group, c10d::Backend& backend, const Groups::Place& place) {
  const bool isWholeWorld = place.isDefault || place.world != kDefaultWorld;
  std::vector<Rank> members(isWholeWorld ? group.getSize() : 0);
  std::iota(members.begin(), members.end(), 0);
  if (!isWholeWorld && place.self != kNoRank) {
    const auto options = backend.getBackendOptions();
    members.assign(options->global_ranks_in_group.begin(), options->global_ranks_in_group.end());
  }
  const bool fits = std::ssize(members) == group.getSize() && group.getRank() >= 0 &&
                    members[group.getRank()] == place.self;
  return fits ? members : std::vector<Rank>{};
}

} // namespace

Groups::Groups(std::shared_ptr<Recorder> recorder, Notify notify)
    : recorder_(std::move(recorder)), notify_(std::move(notify)) {}

std::shared_ptr<BackendLane> Groups::makeLane(
    c10d::Backend& backend, BackendLane::Origin origin, const Place& place) {
  const auto identify = [&](Traits traits) {
    if (place.world != kDefaultWorld) {
      traits.add(Trait::MayIdle);
    }
    if (place.isHandMade) {
      traits.add(Trait::OwnerKeepsDeadline);
    }
    // We only warn for a group that a library has put together by hand. The library may abort it
    // and make a new one, which an exception of ours at an arbitrary line would prevent.
    if (place.isHandMade && !traits.has(Trait::CanReleaseWaiter) &&
        !recorder_->processState().settings.timesIdleWaits) {
      traits.add(Trait::OnlyWarns);
    }
    origin.info.traits = traits;
    origin.info.globalRanks = membersOf(*origin.group.lock(), backend, place);
    recorder_->identify(origin.info);
  };
  if (typeid(backend) == typeid(c10d::ProcessGroupGloo) && isAvailable(Feature::Gloo)) {
    identify(GlooLane::kTraits);
    return GlooLane::make(std::move(origin), static_cast<c10d::ProcessGroupGloo&>(backend));
  }
#ifdef WATCHDOG_NCCL
  if (auto nccl = NcclBackend::of(backend)) {
    identify(NcclLane::kTraits);
    return NcclLane::make(std::move(origin), std::move(nccl));
  }
#endif
  // A group with known global ranks needs no warning, as we can still poll Flight Recorder for it.
  const bool isLeftToPython = place.self != kNoRank && place.world == kDefaultWorld;
  const std::string type = c10::demangle(typeid(backend).name());
  if (!isLeftToPython && !contains(type, "Fake") && !std::exchange(warned_, true)) {
    notify_(cat("calls on ", printable(type), " are not watched, and fence() does not cover them"));
  }
  return nullptr;
}

void Groups::add(c10d::ProcessGroup& group, const Place& place) {
  std::erase_if(entries_, [](const Entry& each) {
    const bool gone = each.group.expired();
    if (gone && each.lane) {
      each.lane->closed = true;
    }
    return gone;
  });
  const WeakGroup weak(
      c10::intrusive_ptr<c10d::ProcessGroup>::unsafe_reclaim_from_nonowning(&group));
  const auto seq = std::make_shared<std::atomic<uint64_t>>(0);
  for (const auto& [deviceType, backend] : torch_private::backends(group)) {
    if (entryIn(entries_, group, backend.get()) != nullptr) {
      continue;
    }
    Entry& entry = entries_.emplace_back(Entry{weak, backend.get(), nullptr});
    const std::string& name = backend->getGroupUid();
    const std::string& description = group.getGroupDesc();
    const std::string label = !place.worldName.empty()                            ? place.worldName
                              : description.empty() || description == "undefined" ? name
                                                                                  : description;
    LaneInfo info{
        .world = place.world,
        .group = name,
        .label = place.isDefault ? "default" : printable(label.empty() ? "unnamed" : label, 60),
        .self = place.self,
        .seq = seq};
    entry.lane = makeLane(
        *backend, {std::move(info), recorder_, weak, deviceType, place.mayHaveMissedTransfers},
        place);
    if (entry.lane) {
      *seq += entry.lane->info.base;
      recorder_->add(entry.lane);
    }
#ifdef WATCHDOG_NCCL
    if (entry.lane && entry.lane->has(Trait::OrderedByStream)) {
      startLookout();
    }
#endif
  }
  ++generation;
}

void Groups::watch(c10d::ProcessGroup& group, const Place& place) {
  const std::lock_guard lock(mutex_);
  add(group, place);
}

std::vector<std::shared_ptr<Lane>> Groups::lanesOf(const c10d::ProcessGroup& group) {
  std::vector<std::shared_ptr<Lane>> lanes;
  const std::lock_guard lock(mutex_);
  for (const Entry& entry : entries_) {
    if (entry.lane && entry.group._unsafe_get_target() == &group) {
      lanes.push_back(entry.lane);
    }
  }
  return lanes;
}

std::vector<std::pair<std::string, std::shared_ptr<BackendLane>>> Groups::lanesByDevice(
    const c10d::ProcessGroup& group) {
  std::vector<std::pair<std::string, std::shared_ptr<BackendLane>>> lanes;
  const std::lock_guard lock(mutex_);
  for (const auto& [type, backend] : torch_private::backends(group)) {
    if (const Entry* entry = entryIn(entries_, group, backend.get());
        entry != nullptr && entry->lane) {
      lanes.emplace_back(c10::DeviceTypeName(type, true), entry->lane);
    }
  }
  return lanes;
}

// The old backends' entries are erased, as a later backend may be allocated at the same address.
void Groups::swapBackends(
    c10d::ProcessGroup& group, c10d::ProcessGroup& carrier, const Place& place) {
  auto& byType = torch_private::backendsByType(group);
  const std::lock_guard lock(mutex_);
  for (auto& [deviceType, fresh] : torch_private::backends(carrier)) {
    auto& own = torch_private::backends(group).at(deviceType);
    if (const Entry* entry = entryIn(entries_, group, own.get())) {
      entry->lane->detach();
      entries_.erase(entries_.begin() + (entry - entries_.data()));
    }
    for (auto& [backendType, backend] : byType) {
      backend = backend == own ? fresh : backend;
    }
    own.swap(fresh);
  }
  add(group, place);
}

Groups::Entry Groups::find(c10d::ProcessGroup& group, c10::DeviceType deviceType) {
  const c10d::Backend* backend = backendOf(group, deviceType);
  const std::lock_guard lock(mutex_);
  if (entryIn(entries_, group, backend) == nullptr) {
    add(group, {});
  }
  return *entryIn(entries_, group, backend);
}

void setGroups(std::shared_ptr<Groups> groups, bool abandon) {
  current = abandon ? new Current : current;
  const std::lock_guard lock(current->mutex);
  current->groups.swap(groups);
  ++generation;
}

std::shared_ptr<Groups> currentGroups() {
  const std::lock_guard lock(current->mutex);
  return current->groups;
}

BackendLane* laneFor(c10d::ProcessGroup& group, c10::DeviceType deviceType) {
  const Lookups* own = shortcutToLookups;
  const Groups::Entry* entry =
      own != nullptr && own->generation == generation.load(std::memory_order_acquire)
          ? entryIn(own->entries, group, backendOf(group, deviceType))
          : nullptr;
  if (entry == nullptr) [[unlikely]] {
    entry = lookUp(group, deviceType);
  }
  BackendLane* lane = entry != nullptr ? entry->lane.get() : nullptr;
  const bool watches = lane != nullptr && lane->recorder->active.load(std::memory_order_relaxed) &&
                       !lane->closed.load(std::memory_order_relaxed);
  return watches ? lane : nullptr;
}

std::vector<std::shared_ptr<Lane>> lanesOfGroup(const c10d::ProcessGroup& group) {
  const auto groups = currentGroups();
  return groups ? groups->lanesOf(group) : std::vector<std::shared_ptr<Lane>>{};
}

} // namespace watchdog

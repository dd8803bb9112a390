#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "adapters/c10d/common/backend_lane.h"
#include "core/monitor/adapter.h"

namespace watchdog {

// Finds the lane for a call, on any thread. One lives as long as its recorder.
class Groups {
 public:
  Groups(std::shared_ptr<Recorder> recorder, Notify notify);

  // Where a group belongs.
  struct Place {
    Rank self = kNoRank; // within its world; none if that is unknown
    bool isDefault = false;
    bool mayHaveMissedTransfers = true;
    WorldId world = kDefaultWorld; // any other consists of this group alone
    std::string name; // of that world
    bool isHandMade = false; // torch does not list it, so nothing tells us of its end
  };
  // Any other is found at its first call, with unknown members.
  void watch(c10d::ProcessGroup& group, const Place& place);
  std::vector<std::shared_ptr<Lane>> lanesOf(const c10d::ProcessGroup& group);

  Recorder& recorder() const {
    return *recorder_;
  }

  struct Entry {
    WeakGroup group; // also keeps its address from being used again
    const c10d::Backend* backend = nullptr;
    std::shared_ptr<BackendLane> lane; // null if the backend passes through
  };
  Entry find(c10d::ProcessGroup& group, c10::DeviceType deviceType);

 private:
  void add(c10d::ProcessGroup& group, const Place& place);
  // Null for a backend that passes through.
  std::shared_ptr<BackendLane> makeLane(
      c10d::Backend& backend, BackendLane::Origin origin, const Place& place);

  const std::shared_ptr<Recorder> recorder_;
  const Notify notify_;
  // Held while a lane is made, so it comes before every other lock, ours or torch's.
  std::mutex mutex_;
  std::vector<Entry> entries_;
  bool warned_ = false;
};

// Replaces the current one, which may be null. `abandon` leaks it and its locks.
void setGroups(std::shared_ptr<Groups> groups, bool abandon = false);
std::shared_ptr<Groups> currentGroups();

// The lane that watches this call, if any. It is valid until this thread's next lookup.
BackendLane* laneFor(c10d::ProcessGroup& group, c10::DeviceType deviceType);

// Empty while the watchdog is off.
std::vector<std::shared_ptr<Lane>> lanesOfGroup(const c10d::ProcessGroup& group);

} // namespace watchdog

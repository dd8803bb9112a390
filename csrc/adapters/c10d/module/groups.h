#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "adapters/c10d/common/backend_lane.h"
#include "core/monitor/adapter.h"

namespace watchdog {

// Maps each process group to the object that records its calls. Any thread may use it.
class Groups {
 public:
  Groups(std::shared_ptr<Recorder> recorder, Notify notify);

  struct Place {
    Rank self = kNoRank; // This is the process's global rank, or kNoRank if that is unknown.
    bool isDefault = false;
    bool mayHaveMissedTransfers = true;
    WorldId world = kDefaultWorld; // A group with its own numbering of ranks has its own world.
    std::string worldName;
    bool isHandMade = false; // If true, torch does not list the group or tell us of its end.
  };
  // Registers a group's members. Without this, its calls are recorded with unknown members.
  void watch(c10d::ProcessGroup& group, const Place& place);
  std::vector<std::shared_ptr<Lane>> lanesOf(const c10d::ProcessGroup& group);
  // Returns the group's watched lanes, each with the name of a device type that it serves.
  std::vector<std::pair<std::string, std::shared_ptr<BackendLane>>> lanesByDevice(
      const c10d::ProcessGroup& group);
  // Gives the group the backends of `carrier` in place of its own, which `carrier` gets in return.
  void swapBackends(c10d::ProcessGroup& group, c10d::ProcessGroup& carrier, const Place& place);

  Recorder& recorder() const {
    return *recorder_;
  }

  struct Entry {
    WeakGroup group; // The reference also keeps the group's address from being used again.
    const c10d::Backend* backend = nullptr;
    std::shared_ptr<BackendLane> lane; // This is null if we do not record the backend's calls.
  };
  Entry find(c10d::ProcessGroup& group, c10::DeviceType deviceType);

 private:
  void add(c10d::ProcessGroup& group, const Place& place);
  std::shared_ptr<BackendLane> makeLane(
      c10d::Backend& backend, BackendLane::Origin origin, const Place& place);

  const std::shared_ptr<Recorder> recorder_;
  const Notify notify_;
  // This is held while a group is added, and must be taken before any other lock, ours or torch's.
  std::mutex mutex_;
  std::vector<Entry> entries_;
  bool warned_ = false;
};

// Replaces the current Groups. After a fork, `abandon` leaks the old one, whose locks may be held.
void setGroups(std::shared_ptr<Groups> groups, bool abandon = false);
std::shared_ptr<Groups> currentGroups();

// Returns the lane of the group's backend for this device type, or null if that is not watched. The
// pointer is valid until this thread's next call of laneFor().
BackendLane* laneFor(c10d::ProcessGroup& group, c10::DeviceType deviceType);

std::vector<std::shared_ptr<Lane>> lanesOfGroup(const c10d::ProcessGroup& group);

} // namespace watchdog

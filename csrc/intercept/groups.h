#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "intercept/backend_lane.h"
#include "intercept/intercept.h"

namespace watchdog {

// Finds the lane for a call. One lives as long as its recorder.
class Groups {
 public:
  Groups(std::shared_ptr<Recorder> recorder, Notify notify);

  void watch(c10d::ProcessGroup& group, Rank self, bool isDefault, bool mayHaveMissedTransfers);
  std::vector<std::shared_ptr<Lane>> lanesOf(const c10d::ProcessGroup& group);

  struct Entry {
    WeakGroup group; // also keeps its address from being used again
    const c10d::Backend* backend = nullptr;
    std::shared_ptr<BackendLane> lane; // null if the backend passes through
  };
  Entry find(c10d::ProcessGroup& group, c10::DeviceType deviceType);

 private:
  // `self` is kNoRank for a group from outside the default world.
  void add(c10d::ProcessGroup& group, Rank self, bool isDefault, bool mayHaveMissedTransfers);
  // Null for a backend that passes through.
  std::shared_ptr<BackendLane> makeLane(
      c10d::Backend& backend, BackendLane::Origin origin, bool isDefault);

  const std::shared_ptr<Recorder> recorder_;
  const Notify notify_;
  std::mutex mutex_;
  std::vector<Entry> entries_;
  bool warned_ = false;
};

// Replaces the current one, which may be null. `abandon` leaks it and its locks.
void setGroups(std::shared_ptr<Groups> groups, bool abandon = false);
std::shared_ptr<Groups> currentGroups();

// The lane that watches this call, if any. It is valid until this thread's next lookup.
BackendLane* laneFor(c10d::ProcessGroup& group, c10::DeviceType deviceType);

c10d::ProcessGroup& groupIn(pybind11::handle object);

} // namespace watchdog

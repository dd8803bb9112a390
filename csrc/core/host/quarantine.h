#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/record/lane.h"

namespace watchdog {

// After an NCCL abort, queued GPU work runs on garbage. While the quarantine is on, the adapters
// refuse to read from a GPU and to save anything. It outlives disable(), and any thread may use it.
class Quarantine {
 public:
  // Notes the groups that are about to be aborted. Saves and GPU reads are not refused yet.
  void expect(const std::shared_ptr<Incident>& incident, const Lanes& failed);
  // Starts refusing saves and GPU reads, unless the incident is an old one or was never expected.
  void begin(const Incident& incident);
  // Allows saves and GPU reads again if these new groups replace the last of the aborted ones.
  void noteNewLanes(const Lanes& made);
  void lift();

  bool isOn() const {
    return isOn_.load(std::memory_order_acquire);
  }
  // Returns whether saves and GPU reads are refused, or soon will be because an abort is coming.
  bool isExpected() const;
  // Returns the hang's error to raise from a save or GPU read, or null if those are allowed.
  std::shared_ptr<Incident> incident() const;

 private:
  struct Entry {
    std::shared_ptr<Incident> incident;
    Lanes aborted; // The job has not replaced these groups yet.
    bool hasBegun = false;
  };
  template <typename Change>
  void update(const Change& change);

  std::atomic<bool> isOn_{false};
  mutable std::mutex mutex_;
  std::vector<Entry> entries_;
};

// Returns the line that is added to the error of a refused action. `refused` names that action.
std::string wordRefusal(std::string_view refused);

} // namespace watchdog

#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "core/model/settings.h"
#include "core/record/journal.h"
#include "core/record/lane.h"
#include "core/record/poll_clock.h"
#include "core/record/sites.h"
#include "core/record/thread_record.h"

namespace watchdog {

// Holds all that the job's threads record and the monitor reads. One lives from enable() to
// disable(), and a forked child abandons its parent's.
class Recorder {
 public:
  // Holds the state of this process, apart from its calls. The Sampler begins each snapshot with a
  // copy of the Snapshot part, and adds the calls and waits to that.
  struct ProcessState : Snapshot {
    Settings settings;
    Rank rank = 0;
    int device = -1;
  };

  explicit Recorder(const Settings& settings);

  ThreadRecord& thread();
  // Returns this thread's record. Tests that simulate many threads swap it for each.
  static OwnRecord& ownRecord();
  std::vector<std::shared_ptr<ThreadRecord>> threads();

  // Gives a group's backend its id, which is equal on all ranks, and its index within this process.
  void identify(LaneInfo& info);
  void add(std::shared_ptr<Lane> lane);
  std::vector<std::shared_ptr<Lane>> lanes() const;
  uint64_t callsMade() const;
  void noteFormed(FormedGroup group);
  // Forgets all groups of the default process group's ranks, after destroy_process_group().
  void clearWorld();
  void dropLanesOf(WorldId world);
  // Drops all lanes. They hold references to this recorder, which cannot be freed before that.
  void dropLanes();
  // Returns a number that changes whenever the lists of threads and groups do.
  uint64_t revision() const {
    return revision_.load(std::memory_order_acquire);
  }

  WaitId enter(Region region);
  // Ends a timed section or wait. Any thread may do so, since a generator can resume on another.
  void leave(WaitId region);
  bool isIn(WaitId region);
  void setError(WaitId region, const std::string& text);

  ProcessState processState() const;
  template <typename Change>
  void update(const Change& change) {
    {
      const std::lock_guard lock(mutex_);
      change(processState_);
      // We postpone torch's timeouts only while we can raise in their place. Once the script has
      // ended we cannot, so the calls of its exit hooks keep them.
      raises = processState_.settings.raises && processState_.life != Life::Crashed &&
               processState_.life != Life::Finished;
      givenTimeout_ = processState_.settings.timeout;
      timesIdleWaits_ = processState_.settings.timesIdleWaits;
      ++revision_;
    }
    wakeMonitor();
  }

  // Records how the process ends. An earlier crash is kept, whatever follows it.
  void endLife(Life life) {
    update([&](ProcessState& own) { own.life = own.life == Life::Crashed ? Life::Crashed : life; });
  }

  // Returns the last diagnosed hang for which this rank is among those told to raise, or null.
  std::shared_ptr<Incident> incidentInScope() const;
  void setIncidentInScope(std::shared_ptr<Incident> incident);

  // Returns the `timeout` given to enable() if it applies to this group, and otherwise kNever.
  Millis givenTimeout(const Lane& lane) const {
    return lane.has(Trait::MayIdle) && !timesIdleWaits_ ? kNever : givenTimeout_.load();
  }
  // Returns the timeout that a backup enforces on the group's calls if the monitor thread dies.
  Millis lastGrant(const Lane& lane, bool isTransfer) const;

  // Returns whether a fault was diagnosed so recently that further errors belong to it.
  bool hasJustNotedFault() const {
    return steadyMillis() - faultNotedAt < kOneIncident;
  }

  void wakeMonitor() const;
  int wakeDescriptor() const {
    return wakeTimer->descriptor();
  }

  const std::shared_ptr<AlarmClock> alarmClock = std::make_shared<AlarmClock>();
  const std::unique_ptr<Timer> wakeTimer = os().makeTimer();
  Sites sites;
  Journal journal;
  PollClock pollClock;
  std::atomic<bool> active{true};
  std::atomic<bool> raises;
  std::atomic<bool> hasHadVerdict{false}; // This stays true from a hang until the job recovers.
  // This is the steady time of the last verdict, or of its warning under action="warn".
  std::atomic<Millis> faultNotedAt{-kNever};
  std::atomic<Millis> monitorSeenAt; // The monitor thread last ran at this steady time.
  // The monitor has handled all messages that had arrived by this steady time.
  std::atomic<Millis> caughtUpAt{kNever};
  // The monitor has ended, and has restored torch's timeouts.
  std::atomic<bool> monitorHasEnded{false};
  // This counts waits that ended in an error. Each is counted before its call is marked as ended.
  std::atomic<uint64_t> failedWaits{0};
  // This counts the calls of is_completed() on handles that only wait() can complete.
  std::atomic<uint64_t> vainPolls{0};
  // Autograd's threads report their calls under the site and thread of the running backward().
  std::atomic<SiteId> backwardSite{0};
  std::atomic<uint16_t> backwardThread{0};
  // While this is true, new GPU collectives wait, because an NCCL abort is coming. It would pass
  // garbage through them to ranks that were never told.
  std::atomic<bool> devicesPaused{false};
  // These are the steady times at which the current CUDA query, and the current check of torch's
  // backends, began, or kNever. While either is blocked, our view of GPU calls is stale.
  std::atomic<Millis> queryingSince{kNever};
  std::atomic<Millis> tendingSince{kNever};

 private:
  static constexpr size_t kMostClosedLanes = 32;

  template <typename Change>
  void changeRegion(WaitId region, const Change& change);

  const uint64_t serial_;
  std::atomic<Millis> givenTimeout_; // These two copy the settings, for reading without the lock.
  std::atomic<bool> timesIdleWaits_;
  std::atomic<uint64_t> revision_{1};
  std::atomic<uint64_t> lastRegion_{0};
  mutable std::mutex mutex_; // This guards the members below.
  ProcessState processState_;
  std::shared_ptr<Incident> incidentInScope_;
  std::vector<std::shared_ptr<ThreadRecord>> threads_;
  std::vector<std::shared_ptr<Lane>> lanes_;
  std::map<LaneId, uint64_t> incarnations_;
  uint16_t lastThread_ = 0;
  uint16_t lastLane_ = 0;
};

} // namespace watchdog

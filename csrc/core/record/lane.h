#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "core/record/alarm_clock.h"
#include "core/record/incident.h"
#include "core/record/ring.h"
#include "core/record/splits.h"
#include "core/record/transfers.h"
#include "core/record/waited_time.h"

namespace watchdog {

struct LaneInfo {
  LaneId id = 0;
  WorldId world = kDefaultWorld;
  uint16_t number = 0; // This small per-process index stands for the group in a call's id.
  std::string group;
  std::string label;
  std::vector<Rank> globalRanks; // This is indexed by rank within the group, and empty if unknown.
  Rank self = 0;
  Traits traits;
  bool numbered = false; // If true, ranks that saw fewer earlier groups may have another `id`.
  uint64_t base = 0;
  std::shared_ptr<std::atomic<uint64_t>> seq; // The group's backends share this call count.
};

// A lane records the calls of one backend of one process group. Subclasses know the backend, and
// the rest of the watchdog sees only this class. Any thread may use it.
class Lane {
 public:
  explicit Lane(LaneInfo laneInfo);
  virtual ~Lane() = default;
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;

  // Frees the threads that wait for a failed call. This and the next two methods may block, so they
  // run on detached threads.
  virtual void release() = 0;
  // Cleans up after a failure, so that destroying the group or ending the process cannot hang.
  virtual void retire() = 0;
  // Restores torch's timeouts when the watchdog turns off, also for the calls in flight.
  virtual void standDown() = 0;
  // Updates the progress of GPU calls, and may block. Returns false if another thread is at it.
  virtual bool refresh() {
    return true;
  }
  // Looks for a fault of the GPU, and for calls that bypassed the watchdog. It may block.
  virtual void checkBackend() {}
  // Writes the Flight Recorder dump that torch would have written at its own timeout. It may block,
  // and with `withStacks` it takes the GIL. Returns whether torch would have written one.
  virtual bool dumpAsAtTimeout(bool /*withStacks*/) {
    return false;
  }

  // Returns whether the job has freed the group without destroying it. It never blocks.
  virtual bool isGone() const {
    return false;
  }

  // Gloo's timeout applies to each message of a collective. This returns how long the oldest
  // message has been awaited, nothing if none is, and kNever if whole calls must be timed instead.
  virtual std::optional<Millis> messageAge() const {
    return kNever;
  }
  // Returns when this backend's sockets last moved data. Being slow, it runs on a helper thread.
  virtual Traffic traffic() const {
    return {};
  }

  // Returns the call whose Future contains this futex address, on which a thread sleeps.
  virtual Ticket callAwaitedAt(uintptr_t /*address*/) {
    return {};
  }

  // Records a call, with one record for each of its parts, and fills in their numbers and time.
  // `backendCount` is the backend's count before the call.
  Batch beginCollective(uint64_t backendCount, std::span<Record> parts);
  Batch beginCollective(uint64_t backendCount, Record record) {
    return beginCollective(backendCount, {&record, 1});
  }
  Batch beginTransfer(Record record, int64_t tag);
  // Undoes the record of a call that the backend refused, so that peers need not match it.
  void withdraw(Batch batch);

  void mark(Batch batch, uint16_t marks);
  // Notes that a thread begins to wait for calls that were made earlier.
  void hold(Batch batch);
  // Marks the calls as done, and counts the time since `beganAt` as spent waiting.
  void finish(Batch batch, Micros beganAt);
  void finish(Batch batch) {
    finish(batch, batch.issuedAt);
  }
  std::optional<Record> read(Ticket ticket) const;
  bool isPending(Ticket ticket) const;

  // Holds the backend's error for a call while the watchdog looks for its cause.
  void setError(Ticket ticket, const std::string& text);
  void clearError(Ticket ticket);
  std::map<uint64_t, std::string> errors() const;

  void fail(const std::shared_ptr<Incident>& incident);
  bool hasFailed() const {
    return failed_.load(std::memory_order_acquire);
  }
  // Returns the diagnosed hang that this call must raise, or null if the call may go ahead.
  std::shared_ptr<Incident> failureOf(const Signature& call) const;
  std::shared_ptr<Incident> collectiveFailure() const {
    return failureOf({.op = Op::Barrier});
  }

  bool has(Trait trait) const {
    return info.traits.has(trait);
  }
  // Returns whether a diagnosed hang may make this group's calls raise.
  bool canFail() const {
    return !members.empty() && !has(Trait::OnlyWarns);
  }
  // Returns whether we see each call end, as fence() must.
  bool canBeFenced() const {
    return !has(Trait::HidesEnds) && !has(Trait::Polled);
  }
  bool hasPendingCalls() const;
  Millis torchTimeoutOf(bool isTransfer) const {
    return isTransfer && transferTimeout ? *transferTimeout : torchTimeout.load();
  }
  // Returns whether Future callbacks occupy all worker threads, so that no call can begin.
  bool isHeldUp() const {
    return callbacks >= workerThreads;
  }
  // Returns whether only an abort unblocks this group's callers, which leaves garbage in tensors.
  bool needsAbort() const {
    return !has(Trait::CanReleaseWaiter) && !has(Trait::Polled);
  }
  // Returns whether the basic adapter's last reading is so old that a call may have ended since.
  bool isOutOfDate() const {
    return has(Trait::Polled) && steadyMillis() - polledAt > kPolledFreshFor;
  }
  bool isBusyOnStream() const {
    return has(Trait::OrderedByStream) && hasPendingCalls();
  }
  uint64_t issued() const {
    return issued_.load(std::memory_order_acquire);
  }
  Rank globalRank(int64_t groupRank) const;

  const LaneInfo info;
  const RankSet members;
  Ring ring;
  Transfers transfers;
  Splits splits;
  WaitedTime waited;
  std::shared_ptr<AlarmClock> alarmClock; // This is set before other threads see this object.
  std::atomic<Millis> torchTimeout{kNever};
  // Torch lets the process live this long after one of the group's calls has timed out.
  std::atomic<Millis> lingersAfterTimeout{0};
  // Sends and receives may have another timeout. It is set before other threads see this object.
  std::optional<Millis> transferTimeout;
  std::atomic<Millis> granted{0}; // This is the longest timeout that a section has allowed.
  std::atomic<int> workerThreads{INT32_MAX};
  std::atomic<int> callbacks{0}; // This counts the Future callbacks that are running now.
  std::atomic<int> openFutures{0}; // This counts the Futures whose callbacks have yet to finish.
  std::atomic<bool> closed{false};
  std::atomic<bool> drifted{false};
  std::atomic<bool> uncounted{false};
  // If true, an earlier error had no cause that we could find, so later ones are raised at once.
  std::atomic<bool> passesErrors{false};
  std::atomic<bool> hasHeldErrorToWarn{false};
  std::atomic<uint64_t> fencedUpTo{0}; // fence() has confirmed this many of the group's calls.
  std::atomic<bool> isVouchedFor{true}; // If false, fence() warns that it compared only some ranks.
  std::atomic<Millis> polledAt{0}; // This is the steady time of the basic adapter's last reading.

 protected:
  // Advances our count of collectives to the backend's, even if some of them were not recorded.
  void skipTo(uint64_t backendCount);

 private:
  class SpinLock {
   public:
    void lock();
    void unlock() {
      held_.store(false, std::memory_order_release);
    }

   private:
    std::atomic<bool> held_{false};
  };

  void markAt(Batch batch, uint16_t marks, Micros now);
  // Sets a timer that wakes the monitor soon, unless this call ends first.
  void setAlarm(Ticket call, Micros now) const;
  uint64_t alignedSlot(uint64_t backendCount);
  // A group with two backends shares `seq` under no common lock, so only it needs an atomic add.
  uint64_t nextSeq() const {
    if (info.seq.use_count() > 1) {
      return info.seq->fetch_add(1, std::memory_order_relaxed) + 1;
    }
    const uint64_t seq = info.seq->load(std::memory_order_relaxed) + 1;
    info.seq->store(seq, std::memory_order_relaxed);
    return seq;
  }

  SpinLock issuing_; // This guards appending to the ring.
  std::atomic<uint64_t> issued_;
  std::atomic<bool> failed_{false};
  std::atomic<bool> hasErrors_{false};
  mutable std::mutex troubleMutex_; // This guards the members below.
  std::vector<std::shared_ptr<Incident>> incidents_;
  std::map<uint64_t, std::string> errors_;
};

using Lanes = std::vector<std::shared_ptr<Lane>>;

} // namespace watchdog

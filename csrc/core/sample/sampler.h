#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "core/coordinator/messages.h"
#include "core/record/recorder.h"
#include "core/sample/lane_scanner.h"

namespace watchdog {

// Reads the recorder on the monitor's thread, and times whatever stays unfinished. A wait's age
// counts from when it was first seen here, so it is never too high, and leaves out suspensions.
class Sampler {
 public:
  explicit Sampler(Recorder& recorder) : recorder_(recorder) {}

  void noteSuspensions(const AwakeClock& clock) {
    stopped_ = clock.stopped();
    awakeFor_ = clock.awakeFor();
  }
  void sample(Millis now);
  // Asks CUDA which calls have finished, within a bounded time. Our records lag behind the GPU, and
  // every group that seems busy gets aborted. Call this before a sample that may lead to an abort.
  void catchUpWithDevices() const;

  // Returns a hash that changes whenever the coordinator should get a new status at once.
  uint64_t news() const {
    return news_;
  }
  // Returns a value that changes with every call, to tell whether the rank is making progress.
  uint64_t progress() const {
    return progress_;
  }
  bool isWaiting() const {
    return waiting_;
  }
  // Says whether the rank waits for other ranks. A call counts once two samples have seen it.
  bool hasWaitForPeers() const;
  Millis oldestWait() const;
  bool hasNewCall() const;
  size_t digestsReady(WorldId world) const;

  // Returns the snapshot that `inquiry` asks for, or a heartbeat's small one if that is null. Its
  // stacks have no source text yet, and confineTo() must still trim its waits in other worlds.
  Snapshot snapshot(const Inquiry* inquiry, bool isWitness, WorldId world = kDefaultWorld);
  // Returns a full snapshot for a rank that is about to exit, and so cannot be asked later.
  Snapshot lastWords(WorldId world = kDefaultWorld);
  std::vector<Digest> takeDigests(WorldId world = kDefaultWorld);

  void restartClock(WaitId wait, Millis now, Millis granted = 0);
  // Stops reporting a wait, because an error has already been raised for it.
  void mute(WaitId wait);
  bool isOpen(WaitId wait) const {
    return clocks_.contains(wait);
  }

  bool mayBeInCallback() const;
  // Returns the wait with this id as last sampled, or null if it is over.
  const Wait* wait(WaitId id) const;
  const std::vector<Wait>& waits() const {
    return waits_;
  }
  const std::vector<std::shared_ptr<ThreadRecord>>& threads() const {
    return threads_;
  }
  Lanes lanes() const {
    return recorder_.lanes();
  }
  const Recorder::ProcessState& processState() const {
    return processState_;
  }

  Rank defaultSize = 1; // This is the size of the default process group.
  // This world's coordinator times the DataLoader fetches, sections and store waits.
  WorldId home = kDefaultWorld;

 private:
  struct Clock {
    Millis firstSeen = 0;
    Millis countsFrom = 0;
    Millis stoppedBefore = 0; // The process had been suspended this long when timing began.
    Millis granted = 0;
    Millis errorSince = kNever;
    uint64_t turn = 0;
    bool muted = false;
    bool launching = false;
  };

  void refresh();
  LaneScanner* scannerOf(Ticket ticket) const;
  Lane* laneWithId(LaneId id) const;
  void collectCalls(LaneScanner& scanner);
  Wait* addCall(const LaneScanner& scanner, Ticket ticket, bool evenIfEnded = false);
  WaitId waitBehind(Ticket ticket) const;
  void collectBlocked(const ThreadRecord& thread);
  void collectRegions(const ThreadRecord& thread);
  void applySections(Millis now);
  void followMessages(const Lane& lane, Wait& wait, Clock& clock) const;
  void alignClock(const LaneScanner& scanner, const Wait& wait, Clock& clock);
  void runClock(Wait& wait);
  void noteNews(const Wait& wait);
  void runClocks(Millis now);
  void publishGrants();
  bool isWorthReporting(const Wait& wait) const;
  bool belongsIn(WorldId world, const Wait& wait, bool wasAsked) const;
  Rank sizeOf(const Lane& lane) const;
  bool mayHaveEnded(const Wait& wait) const;
  LaneState describeLane(
      LaneScanner& scanner, const Snapshot& snapshot, const Inquiry* inquiry, bool isWitness);
  void addSites(Snapshot& snapshot, const Inquiry& inquiry, bool isWitness) const;
  void addRankContext(Snapshot& snapshot, bool isWitness) const;

  Recorder& recorder_;
  uint64_t revision_ = 0;
  Recorder::ProcessState processState_;
  std::vector<std::unique_ptr<LaneScanner>> scanners_;
  std::vector<std::shared_ptr<ThreadRecord>> threads_;
  std::vector<Wait> waits_;
  std::unordered_map<WaitId, Clock> clocks_;
  uint64_t turn_ = 0;
  uint64_t news_ = 0;
  uint64_t progress_ = 0;
  bool waiting_ = false;
  bool cudaIsSilent_ = false; // CUDA does not answer, so calls on a GPU may have ended unseen.
  Millis now_ = 0;
  Millis stopped_ = 0;
  Millis awakeFor_ = kNever;
  // The rank's share of time in collectives is measured from this moment.
  std::optional<Millis> trainingSince_;
  int64_t waitedBefore_ = 0;
};

} // namespace watchdog

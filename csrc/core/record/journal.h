#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string_view>

#include "core/model/snapshot.h"

namespace watchdog {

// A Journal records a rank's progress, exceptions and module names. Any thread may use it.
class Journal {
 public:
  void noteBatch();
  // Records how many batches a DataLoader's pass has given at this site, and whether it has ended.
  void noteFetch(SiteId site, uint64_t batches, bool hasEnded);
  std::vector<LoaderPasses> loaders() const;
  // Returns the highest and the sum of the counts of steps, backward passes and batches.
  std::pair<uint64_t, uint64_t> iterations() const;
  void noteBackwardPass();
  // Steps with no batch or backward pass between them count as one: a job may have two optimizers.
  void noteStep();

  // Records an exception for later messages. `key` is the same for one type at one place.
  void noteException(uint64_t key, SeenException seen);
  // Counts a frequent exception cheaply. If this returns false, the caller uses noteException().
  bool noteRepeat(uint64_t key, uint64_t calls);
  void withdrawException(uint64_t key);

  // Keeps the frames of a rank that is leaving, because nobody can ask for them later.
  void noteLastFrames(std::vector<FrameState> frames);

  SubjectId subjectNamed(std::string_view name);
  std::string nameOf(SubjectId subject) const;

  // Returns all that was recorded. `calls` is how many collectives the rank has made by now.
  RankContext read(uint64_t calls) const;

  // Counts the starts and ends of backward passes, so the number is odd during one.
  uint64_t phase() const {
    const uint64_t begun = backwardPassesBegun_.load(std::memory_order_relaxed);
    return (2 * begun) - (begun > 0 && backwardPassesRunning > 0 ? 1 : 0);
  }

  std::atomic<int> backwardPassesRunning{0};

 private:
  struct Entry {
    uint64_t order = 0;
    SeenException seen;
  };

  std::atomic<uint64_t> backwardPassesBegun_{0};
  mutable std::mutex mutex_; // This guards the members below.
  Progress progress_;
  std::vector<LoaderPasses> loaders_; // The site of the latest fetch comes first.
  uint64_t batchesAtStep_ = 0;
  uint64_t backwardPassesAtStep_ = 0;
  std::map<uint64_t, Entry> exceptions_;
  uint64_t lastOrder_ = 0;
  std::vector<FrameState> lastFrames_;
  std::map<SubjectId, std::string> subjects_;
};

} // namespace watchdog

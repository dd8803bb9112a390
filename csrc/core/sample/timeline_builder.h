#pragma once

#include <unordered_map>

#include "core/model/timeline.h"
#include "core/record/recorder.h"

namespace watchdog {

// Builds this rank's Timeline. Times are given by this host's steady clock. Any thread may use a
// builder, but only one at a time.
class TimelineBuilder {
 public:
  // `offset` turns this host's steady time into the coordinator's.
  TimelineBuilder(Recorder& recorder, WorldId world, Micros offset)
      : recorder_(recorder), world_(world), offset_(offset) {}

  // Returns the index of the stack among the timeline's places.
  uint32_t addPlace(Stack stack);
  // Adds the calls that were under way at `from` or came later. If there are more than `most` in
  // all, or some have been overwritten, the latest are kept and the timeline begins later.
  void addCalls(Micros from, size_t most);
  Timeline finish();

  Timeline timeline;

 private:
  template <typename Calls>
  void addLatestOf(const Lane& lane, const Calls& calls, uint64_t newest, size_t most);
  void add(const Lane& lane, const TimedRecord& timed);

  Recorder& recorder_;
  const WorldId world_;
  const Micros offset_;
  std::unordered_map<uint64_t, uint32_t> placesByKey_;
  std::unordered_map<SiteId, uint32_t> placesBySite_;
};

} // namespace watchdog

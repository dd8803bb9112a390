#include "core/sample/timeline_builder.h"

#include <algorithm>

#include "core/base/text.h"
#include "core/sample/world_view.h"

namespace watchdog {

uint32_t TimelineBuilder::addPlace(Stack stack) {
  const auto [known, isNew] = placesByKey_.try_emplace(stackKey(stack), timeline.places.size());
  if (isNew) {
    for (Frame& frame : stack) {
      frame.file = printable(frame.file, 300);
      frame.function = printable(frame.function, 100);
    }
    timeline.places.emplace_back(std::move(stack));
  }
  return known->second;
}

void TimelineBuilder::add(const Lane& lane, const TimedRecord& timed) {
  const Record& record = timed.record;
  const auto [place, isNew] = placesBySite_.try_emplace(record.site);
  if (isNew) {
    const Stack stack = recorder_.sites.stack(record.site);
    place->second = addPlace(userFrame(stack) != nullptr ? Stack{*userFrame(stack)} : Stack{});
  }
  const bool isOnGpu = lane.has(Trait::OrderedByStream);
  const auto seenAt = [](Micros time) { return time == 0 ? kNotYet : time; };
  const Micros ended = seenAt(timed.endedAt);
  const bool beginsLater = isOnGpu || record.has(kAsync);
  timeline.calls.push_back(
      {.group = static_cast<uint32_t>(timeline.groups.size() - 1),
       .place = place->second,
       .thread = record.thread,
       .slot = record.slot,
       .seq = record.seq,
       .tag = timed.tag,
       .signature = record.signature,
       .phase = record.phase,
       .issued = record.issuedAt,
       .began = beginsLater ? std::min(seenAt(timed.beganAt), ended) : record.issuedAt,
       .ended = ended});
}

// A stuck call may have thousands queued behind it, which would crowd out the calls before it.
template <typename Calls>
void TimelineBuilder::addLatestOf(
    const Lane& lane, const Calls& calls, uint64_t newest, size_t most) {
  constexpr uint64_t kMostQueued = 4;
  const auto isPending = [&](uint64_t index) {
    const auto timed = calls.readTimed(index);
    return timed && timed->record.isPending();
  };
  while (newest > kMostQueued && isPending(newest) && isPending(newest - kMostQueued)) {
    --newest;
  }
  Micros oldest = timeline.from;
  for (uint64_t index = newest; index > 0; --index) {
    const auto timed = newest - index < most ? calls.readTimed(index) : std::nullopt;
    if (!timed) {
      timeline.from = std::max(timeline.from, oldest);
      return;
    }
    if (timed->endedAt != 0 && timed->endedAt < timeline.from) {
      return;
    }
    oldest = timed->record.issuedAt;
    // Ranks wait in Horovod's join by design, and a rank's joins match no calls by number.
    if (!timed->record.has(kVoid) && timed->record.signature.op != Op::Join) {
      add(lane, *timed);
    }
  }
}

void TimelineBuilder::addCalls(Micros from, size_t most) {
  timeline.from = from;
  for (const auto& lane : recorder_.lanes()) {
    if (lane->info.world == world_ && lane->canBeFenced() && !lane->members.empty()) {
      timeline.groups.push_back(
          {translated(world_, lane->info.id), lane->info.label, lane->has(Trait::OrderedByStream)});
      addLatestOf(*lane, lane->ring, lane->ring.newest(), most);
      addLatestOf(*lane, lane->transfers, lane->transfers.begun(), most);
    }
  }
  timeline.until = steadyMicros();
  std::vector<TimedCall>& calls = timeline.calls;
  std::ranges::sort(
      calls, {}, [](const TimedCall& each) { return std::pair(each.issued, each.slot); });
  if (calls.size() > most) {
    const auto firstKept = calls.end() - static_cast<ptrdiff_t>(most);
    timeline.from = std::max(timeline.from, (firstKept - 1)->issued);
    calls.erase(calls.begin(), firstKept);
  }
}

Timeline TimelineBuilder::finish() {
  timeline.shift(offset_);
  return std::move(timeline);
}

} // namespace watchdog

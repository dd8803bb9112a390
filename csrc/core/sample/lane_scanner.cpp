#include "core/sample/lane_scanner.h"

#include <algorithm>

#include "core/base/hash.h"

namespace watchdog {

LaneScanner::LaneScanner(std::shared_ptr<Lane> scanned, const Sites& sites, uint64_t digestSpan)
    : lane(std::move(scanned)), sites_(sites), span_(digestSpan) {}

LaneScanner::PlaceKeys LaneScanner::placeKeysOf(SiteId site) {
  const auto [known, isNew] = placeKeys_.try_emplace(site);
  if (isNew) {
    const Stack frames = programFrames(sites_.stack(site));
    known->second = {stackKey(frames), frames.empty() ? 0 : stackKey({frames.front()})};
  }
  return known->second;
}

void LaneScanner::digest(const Record& record) {
  const auto spanOf = [&](uint64_t slot) { return (slot - 1) / span_; };
  if (current_.first == 0 || spanOf(record.slot) != spanOf(current_.first)) {
    if (current_.last > reportedUpTo_ && ready_.size() < kMostReady) {
      ready_.push_back(current_);
    }
    current_ = {.lane = lane->info.id, .first = record.slot};
  }
  shorter_ = current_;
  current_.last = record.slot;
  const uint64_t matchKey = record.signature.matchKey();
  current_.hash += mix(record.slot, matchKey);
  current_.balance += record.balance;
  current_.subjects += mix(record.slot, record.subject);
  // A call without data, such as a barrier, may come from any line, so its stack is not hashed.
  if (record.signature.bytes != 0) {
    const PlaceKeys keys = placeKeysOf(record.site);
    current_.places += mix(record.slot, keys.whole);
    current_.placesInAnyOrder += mix(matchKey, keys.innermost);
  }

  if (counts_.size() < kMostSites || counts_.contains(record.site)) {
    SiteCount& count =
        counts_.try_emplace(record.site, SiteCount{record.site, 0, record.seq}).first->second;
    ++count.count;
    count.lastSeq = record.seq;
  } else {
    countsExact_ = false;
  }
}

void LaneScanner::scan() {
  const Ring& ring = lane->ring;
  for (const uint64_t newest = ring.newest(); scanned_ < newest; ++scanned_) {
    const auto record = ring.read(scanned_ + 1);
    if (!record) {
      // The job has overwritten calls before we read them. The next digest starts at a call at
      // which the other ranks' digests do not, so it is compared with none of them.
      scanned_ = std::max(scanned_ + 1, ring.oldest() - 1) - 1;
      shorter_ = current_ = {};
      countsExact_ = false;
    } else if (!record->has(kEntered | kDone | kVoid)) {
      break;
    } else if (lane->has(Trait::Polled)) {
      countsExact_ = false; // Polling misses different calls on each rank.
    } else if (!record->has(kVoid)) {
      digest(*record);
    }
  }
  const uint64_t newest = ring.newest();
  const uint64_t pending = ring.nextPending(pending_);
  const uint64_t end = pending != 0 ? pending : newest + 1;
  for (uint64_t index = std::max(pending_, ring.oldest()); index < end && !met_; ++index) {
    met_ = ring.read(index).value_or(Record{}).has(kDone);
  }
  pending_ = end;
}

uint64_t LaneScanner::oldestPending() const {
  return pending_ <= lane->ring.newest() ? pending_ : 0;
}

void LaneScanner::takeDigests(std::vector<Digest>& digests) {
  digests.insert(digests.end(), ready_.begin(), ready_.end());
  ready_.clear();
  // Digests are compared only if they cover the same calls. We also send one without the last call,
  // in case a peer is one call behind.
  if (shorter_.last > reportedUpTo_) {
    digests.push_back(shorter_);
  }
  if (current_.last > reportedUpTo_) {
    digests.push_back(current_);
    reportedUpTo_ = current_.last;
  }
}

LaneState LaneScanner::state() const {
  return {
      .id = lane->info.id,
      .group = lane->info.group,
      .label = lane->info.label,
      .members = lane->members,
      .traits = lane->info.traits,
      .numbered = lane->info.numbered,
      .closed = lane->closed,
      .failed = lane->hasFailed(),
      .met = met_,
      .drifted = lane->drifted,
      .uncounted = lane->uncounted,
      .sequencesExact = lane->transfers.isExact(),
      .base = lane->info.base,
      .issued = count()};
}

void LaneScanner::addCalls(
    uint64_t first, uint64_t last, uint64_t entering, std::map<uint64_t, Call>& bySlot) const {
  for (uint64_t index = first; index <= std::min(last, lane->ring.newest()); ++index) {
    const auto record = lane->ring.read(index);
    if (record && !record->has(kVoid) && (record->has(kEntered | kDone) || index == entering)) {
      bySlot[record->slot] = record->call();
    }
  }
}

void LaneScanner::addCalls(
    const Focus& focus, uint64_t entering, bool withSplits, std::map<uint64_t, Call>& bySlot) {
  std::map<uint64_t, Call> found(
      pinned_.lower_bound(focus.first), pinned_.upper_bound(std::max(focus.first, focus.last)));
  for (uint64_t index = lane->ring.newest(); index >= lane->ring.oldest(); --index) {
    const auto record = lane->ring.read(index);
    if (!record || (record->slot < focus.first && !record->has(kVoid))) {
      break;
    }
    if (record->slot <= focus.last) {
      addCalls(index, index, entering, found);
    }
  }
  for (const uint64_t index : lane->ring.backlogIn(focus.first, focus.last)) {
    addCalls(index, index, entering, found);
  }
  for (auto& [slot, call] : found) {
    if (call.signature.op == Op::AllToAll && call.sendBytes.empty() && slot == focus.last) {
      lane->splits.fill(call);
    }
    Call& shown = bySlot[slot] = pinned_[slot] = call;
    if (!withSplits) {
      shown.sendBytes = shown.recvBytes = {};
    }
  }
  while (pinned_.size() > 4 * span_) {
    pinned_.erase(pinned_.begin());
  }
}

std::vector<SiteCount> LaneScanner::siteCountsBefore(uint64_t slot) const {
  auto counts = counts_;
  for (uint64_t index = scanned_; index > 0; --index) {
    const auto record = lane->ring.read(index);
    if (!record || !countsExact_) {
      return {};
    }
    if (record->slot < slot && !record->has(kVoid)) {
      // The calls from `slot` on have been taken out of the counts, and their sites' `lastSeq`
      // cleared. This finds the last earlier call of each such site.
      for (uint64_t earlier = index; earlier >= lane->ring.oldest() && index < scanned_;
           --earlier) {
        const auto before = lane->ring.read(earlier);
        if (before && counts[before->site].lastSeq == 0) {
          counts[before->site].lastSeq = before->seq;
        }
      }
      break;
    }
    if (!record->has(kVoid)) {
      --counts[record->site].count;
      counts[record->site].lastSeq = 0;
    }
  }
  std::vector<SiteCount> passed;
  for (const auto& [site, count] : counts) {
    if (count.count > 0) {
      passed.push_back(count);
    }
  }
  return passed;
}

EarlierSizes LaneScanner::sizesBefore(uint64_t slot) const {
  // Every rank looks back at most this many calls from `slot`, so that their results agree even if
  // one has run ahead and overwritten more of its ring.
  constexpr uint64_t kFarthest = Ring::kCapacity / 2;
  EarlierSizes sizes;
  SiteId site = 0;
  for (uint64_t index = lane->ring.newest(); index >= lane->ring.oldest(); --index) {
    const auto record = lane->ring.read(index);
    if (!record || record->has(kVoid) || record->slot + kFarthest < slot) {
      continue;
    }
    site = record->slot == slot ? record->site : site;
    if (site != 0 && record->site == site && record->slot < slot) {
      const int64_t count = record->signature.count;
      sizes = {
          sizes.calls + 1, sizes.calls > 0 ? std::min(sizes.least, count) : count,
          std::max(sizes.most, count), sizes.hash + mix(record->slot, count)};
    }
  }
  return sizes;
}

} // namespace watchdog

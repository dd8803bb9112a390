#pragma once

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "core/base/process.h"
#include "core/coordinator/messages.h"

// Hosts' clocks differ, so ranks give times by the coordinator's. Each end keeps the message that
// travelled fastest, as NTP does, since a message can only ever be delayed.
namespace watchdog {

// A rank reads the coordinator's clock from its heartbeats, and so is behind by their travel time.
class ClockOffset {
 public:
  void onPulse(const Pulse& pulse, Micros now) {
    isExact_ = pulse.clock == ownClock_;
    const Micros offset = pulse.sentAt - now;
    while (!readings_.empty() && readings_.back().offset <= offset) {
      readings_.pop_back();
    }
    readings_.push_back({now, offset});
    while (now - readings_.front().at > kClockReadingLifeMicros) {
      readings_.pop_front();
    }
  }
  // Returns what turns this host's steady time into the coordinator's, once that is known.
  std::optional<Micros> get() const {
    if (readings_.empty()) {
      return std::nullopt;
    }
    return isExact_ ? 0 : readings_.front().offset;
  }
  // A rank on the coordinator's host reads the very same clock, so its times need no correction.
  bool isExact() const {
    return isExact_;
  }

 private:
  struct Reading {
    Micros at = 0;
    Micros offset = 0;
  };

  uint64_t ownClock_ = steadyClockId();
  bool isExact_ = false;
  std::deque<Reading> readings_; // The offsets fall from the front to the back.
};

// The coordinator sees a whole round trip in each status, and adds half of that to a rank's times.
class ClockLags {
 public:
  void onStatus(Rank rank, const Status& status, Micros now) {
    if (status.sentAt != kNotYet) {
      Micros& shortest = roundTrips_.try_emplace(rank, kNotYet).first->second;
      shortest = std::min(shortest, std::max<Micros>(now - status.sentAt, 0));
    }
  }
  void correct(Rank rank, Timeline& timeline) const {
    if (const auto known = roundTrips_.find(rank); known != roundTrips_.end()) {
      timeline.shift(known->second / 2);
    }
    timeline.roundToPolls();
  }

 private:
  std::unordered_map<Rank, Micros> roundTrips_;
};

} // namespace watchdog

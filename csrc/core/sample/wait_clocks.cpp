#include "core/base/hash.h"
#include "core/sample/sampler.h"

namespace watchdog {

// While a thread is in a watchdog.section(), each sample restarts the timeout of those of its waits
// that would otherwise time out before the section does.
void Sampler::applySections(Millis now) {
  for (size_t at = 0; at < waits_.size(); ++at) {
    const Wait& section = waits_[at];
    if (section.kind != WaitKind::Section || section.limit == kNever) {
      continue;
    }
    for (size_t other = 0; other < waits_.size(); ++other) {
      const Wait& wait = waits_[other];
      const bool isInner = wait.kind == WaitKind::Section && other >= at;
      if (wait.call.thread == section.call.thread && !isInner && wait.limit < section.limit) {
        restartClock(wait.id, now, section.limit);
      }
    }
  }
}

// Gloo's timeout runs from the start of the message that a collective is waiting for. If no such
// message is seen, the call is either making progress or still under Gloo's own timeout.
void Sampler::followMessages(const Lane& lane, Wait& wait, Clock& clock) const {
  const Millis counted = now_ - clock.countsFrom;
  const bool seemsDue = counted + stopped_ - clock.stoppedBefore >= wait.limit;
  // Reading a message's age takes several system calls, which a short wait is not worth.
  if (!wait.torchLimit || !wait.error.empty() || (!seemsDue && counted < kFollowMessagesAfter)) {
    return;
  }
  const auto age = lane.messageAge();
  if (!age) {
    wait.limit = seemsDue ? kNever : wait.limit;
  } else if (*age < counted) {
    clock.countsFrom = now_ - *age;
    clock.stoppedBefore = stopped_;
  } else {
    // A suspension counts only if it came after the message began.
    clock.stoppedBefore = std::max(clock.stoppedBefore, stopped_ - (*age - counted));
  }
}

void Sampler::alignClock(const LaneScanner& scanner, const Wait& wait, Clock& clock) {
  const Lane& lane = *scanner.lane;
  const uint64_t oldest = scanner.oldestPending();
  // Gloo's timeout for a collective starts once the earlier collectives have ended.
  if (lane.has(Trait::TimesEachMessage) && oldest != 0 && oldest < Ticket{wait.id}.index()) {
    restartClock(wait.id, now_);
  }
  // While CUDA does not answer, the oldest call may have ended unseen. The later calls share its
  // clock, so that it does not time out before the one that is really stuck.
  if (cudaIsSilent_ && lane.has(Trait::OrderedByStream)) {
    const Ticket ticket = Ticket::of(lane.info.number, false, oldest);
    if (const auto earlier = clocks_.find(ticket.bits);
        earlier != clocks_.end() && !lane.read(ticket).value_or(Record{}).has(kReplayed)) {
      clock.firstSeen = earlier->second.firstSeen;
      clock.countsFrom = earlier->second.countsFrom;
      clock.stoppedBefore = earlier->second.stoppedBefore;
    }
  }
}

void Sampler::runClock(Wait& wait) {
  Clock& clock = clocks_[wait.id];
  const LaneScanner* scanner = wait.isCall() ? scannerOf({wait.id}) : nullptr;
  const bool isCollective = scanner != nullptr && wait.kind == WaitKind::Collective;
  if (isCollective) {
    alignClock(*scanner, wait, clock);
  }
  // Torch's timeout starts once the call has connected, or a thread of the backend has taken it up.
  if (std::exchange(clock.launching, wait.launching) && !wait.launching && wait.torchLimit) {
    restartClock(wait.id, now_);
  }
  if (isCollective && scanner->lane->has(Trait::TimesEachMessage)) {
    followMessages(*scanner->lane, wait, clock);
  }
  wait.age = now_ - clock.firstSeen;
  wait.counted = now_ - clock.countsFrom;
  wait.stopped = stopped_ - clock.stoppedBefore;
  // A call becomes overdue kDeviceErrorGrace after its NCCL error is first seen. The delay lets the
  // coordinator find a dead peer that caused the error.
  if (!wait.error.empty() && scanner != nullptr && !scanner->lane->has(Trait::NoticesLostPeer) &&
      !scanner->lane->has(Trait::Declared)) {
    clock.errorSince = std::min(clock.errorSince, now_);
    wait.limit = now_ - clock.errorSince >= kDeviceErrorGrace ? 0 : wait.limit;
  }
}

// Makes the rank report at once when the wait reaches an age at which a diagnosis may change.
void Sampler::noteNews(const Wait& wait) {
  waiting_ = waiting_ || !mayHaveEnded(wait);
  const int stage =
      int{wait.age >= kEnteringTime} + int{wait.age >= kReportAgainAt} +
      int{wait.age >= kSettleTime} + int{wait.counted >= processState_.settings.warnAfter} +
      (8 * int{wait.isOverdue()}) + (16 * int{wait.counted + wait.stopped >= wait.limit});
  news_ = mix(mix(mix(news_, wait.id), stage), wait.error.size() + (wait.started ? 1 : 0));
}

void Sampler::runClocks(Millis now) {
  for (const Wait& wait : waits_) {
    clocks_.try_emplace(wait.id, Clock{now, now, stopped_}).first->second.turn = turn_;
  }
  std::erase_if(clocks_, [&](const auto& each) { return each.second.turn != turn_; });
  applySections(now);
  std::erase_if(waits_, [&](const Wait& wait) {
    return clocks_[wait.id].muted ||
           (wait.isCall() && wait.error.empty() && scannerOf({wait.id})->lane->isOutOfDate());
  });
  news_ = revision_;
  waiting_ = false;
  for (Wait& wait : waits_) {
    runClock(wait);
    if (isWorthReporting(wait) && (wait.kind != WaitKind::Section || wait.isOverdue())) {
      noteNews(wait);
    }
  }
}

void Sampler::publishGrants() {
  for (const auto& scanner : scanners_) {
    Millis granted = 0;
    for (const Wait& wait : waits_) {
      granted =
          std::max(granted, wait.lane == scanner->lane->info.id ? clocks_[wait.id].granted : 0);
    }
    if (scanner->lane->granted != granted) {
      scanner->lane->granted = granted;
    }
  }
}

void Sampler::restartClock(WaitId wait, Millis now, Millis granted) {
  if (const auto clock = clocks_.find(wait); clock != clocks_.end()) {
    clock->second.countsFrom = now;
    clock->second.stoppedBefore = stopped_;
    clock->second.granted = std::max(clock->second.granted, granted);
  }
}

void Sampler::mute(WaitId wait) {
  if (const auto clock = clocks_.find(wait); clock != clocks_.end()) {
    clock->second.muted = true;
  }
}

} // namespace watchdog

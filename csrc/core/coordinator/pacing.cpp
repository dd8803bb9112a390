#include "core/coordinator/pacing.h"

namespace watchdog {
namespace {

Pacing::News newsIn(const Status& status) {
  const Snapshot& snapshot = status.snapshot;
  const auto isInTrouble = [](const Wait& wait) { return !wait.error.empty() || wait.isOverdue(); };
  if (status.isUnusual || snapshot.life != Life::Running || !snapshot.gpuFault.empty() ||
      std::ranges::any_of(snapshot.waits, isInTrouble)) {
    return Pacing::News::Alarming;
  }
  const auto isSection = [](const Wait& wait) { return wait.kind == WaitKind::Section; };
  const auto isIdle = [](const LaneState& lane) { return lane.calls.empty(); };
  const bool isQuiet =
      std::ranges::all_of(snapshot.waits, isSection) && std::ranges::all_of(snapshot.lanes, isIdle);
  return isQuiet ? Pacing::News::None : Pacing::News::Routine;
}

} // namespace

void Pacing::onStatus(const Status& status, Millis now) {
  const News news = newsIn(status);
  const bool isFirstAlarm = news == News::Alarming && news_ != News::Alarming;
  // A large job's hang brings a flood of reports. The diagnosis is put off until they pause, or it
  // would blame the ranks whose reports come last.
  if (isLarge(worldSize_) && (status.isUnusual || isFirstAlarm)) {
    if (now - std::exchange(lastAlarmAt_, now) > kLongestFlood) {
      floodSince_ = now;
    }
    if (now - floodSince_ < kLongestFlood) {
      nextDiagnosis_ = std::max(nextDiagnosis_, now + kFloodGap);
    }
  }
  note(news);
}

void Pacing::onDiagnosed(Millis now) {
  news_ = News::None;
  nextDiagnosis_ = now + diagnosisGapOf(worldSize_);
  nextRoutine_ = isLarge(worldSize_) ? now + heartbeatOf(worldSize_) : nextDiagnosis_;
}

// A large job's stored snapshots list the failed waits for one more heartbeat, so diagnosis pauses.
void Pacing::onVerdict(Millis now) {
  if (isLarge(worldSize_)) {
    nextDiagnosis_ = now + heartbeatOf(worldSize_);
  }
}

void Pacing::onInquiryHeldBack(Millis now) {
  news_ = News::Alarming;
  nextDiagnosis_ = std::max(nextDiagnosis_, std::min(nextInquiry_, now + kDiagnoseAgainAfter));
}

// Each inquiry that finds no hang lengthens the gap before the next. A long quiet spell resets it.
void Pacing::onFruitlessInquiry(Millis now) {
  const Gaps gaps = inquiryGapsOf(worldSize_);
  if (now - nextInquiry_ > 4 * gaps.longest) {
    inquiries_ = {};
  }
  if (mayInquire(now)) {
    nextInquiry_ = now + inquiries_.grow(gaps);
  }
}

} // namespace watchdog

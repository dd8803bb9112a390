#pragma once

#include "core/base/backoff.h"
#include "core/coordinator/messages.h"

namespace watchdog {

// Limits how often we diagnose and ask for snapshots, because a healthy job always has waits.
class Pacing {
 public:
  // News says how pressing the reports are that have arrived since the last diagnosis.
  enum class News : uint8_t {
    None,
    Routine, // A large job diagnoses these ordinary reports only once per heartbeat.
    Alarming, // A healthy job never reports such a thing, so it is diagnosed at once.
  };

  explicit Pacing(Rank worldSize) : worldSize_(worldSize) {}

  void note(News news) {
    news_ = std::max(news_, news);
  }
  void onStatus(const Status& status, Millis now);
  void onDiagnosed(Millis now);
  void onVerdict(Millis now);
  void onInquiryHeldBack(Millis now);
  void onFruitlessInquiry(Millis now);
  // Schedules another request for snapshots at `time`, for a finding that cannot be acted on yet.
  void inquireAgainAt(Millis time) {
    news_ = News::Alarming;
    nextInquiry_ = time;
  }
  void hurry(Millis now) {
    inquireAgainAt(nextDiagnosis_ = now);
  }

  bool hasNews() const {
    return news_ != News::None;
  }
  bool isDiagnosisDue(Millis now) const {
    return hasNews() && now >= nextDiagnosis_ && (news_ == News::Alarming || now >= nextRoutine_);
  }
  bool mayInquire(Millis now) const {
    return now >= nextInquiry_;
  }

 private:
  const Rank worldSize_;
  News news_ = News::None;
  Millis nextDiagnosis_ = 0;
  Millis nextRoutine_ = 0;
  Millis nextInquiry_ = 0;
  Backoff inquiries_;
  Millis floodSince_ = -kNever;
  Millis lastAlarmAt_ = -kNever;
};

} // namespace watchdog

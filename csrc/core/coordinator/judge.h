#pragma once

#include "core/coordinator/digest_board.h"
#include "core/coordinator/pacing.h"
#include "core/coordinator/tracer.h"
#include "core/coordinator/verdicts.h"
#include "core/coordinator/warnings.h"

namespace watchdog {

// Diagnoses the job, and decides whether a confirmed hang raises, is warned of, or must wait.
class Judge {
 public:
  Judge(
      Roster& roster,
      Verdicts& verdicts,
      Warnings& warnings,
      Pacing& pacing,
      DigestBoard& digests,
      Tracer& tracer)
      : roster_(roster),
        verdicts_(verdicts),
        warnings_(warnings),
        pacing_(pacing),
        digests_(digests),
        tracer_(tracer) {}

  // Returns the most urgent finding. A wait for a rank that is inside a longer watchdog.section()
  // also gets its timeout restarted.
  std::optional<Finding> diagnoseJob(Millis now);
  // If every rank concerned has action="warn", no finding is more than a warning.
  Urgency urgencyOf(const Finding& finding) const;
  bool isWorthAnInquiry(const Finding& finding, Millis now) const {
    return urgencyOf(finding) != Urgency::Warning || warnings_.isDue(finding, now);
  }
  void act(const Finding& finding, Millis now);
  void actOnCycle(const Tracer::Cycle& cycle, Millis now);

 private:
  bool awaitsMembers(const Finding& finding, Millis now);
  bool extendDeadlines(const Finding& finding, Millis granted);
  void pronounce(const Finding& finding, const Report* traced, Millis now);

  Roster& roster_;
  Verdicts& verdicts_;
  Warnings& warnings_;
  Pacing& pacing_;
  DigestBoard& digests_;
  Tracer& tracer_;
  std::map<uint64_t, Millis> mismatchSince_; // This has when each mismatch was first seen.
};

} // namespace watchdog

#include "core/deliver/last_resort.h"

#include <algorithm>

#include "core/base/detached.h"
#include "core/base/process.h"
#include "core/deliver/output.h"
#include "core/sample/inspector.h"
#include "core/sample/source_lines.h"

namespace watchdog {
namespace {

constexpr Millis kLookFrom = 5000;
constexpr Millis kGiveUpAt = 7000;
constexpr Millis kGiveUpInSetUpAt = 2000; // those calls ignore signals, so waiting gains nothing
constexpr Millis kGiveUpUnfreedAt = 3000;
constexpr Millis kLookEvery = 100;
constexpr Millis kDyingTime = 6000;

uint64_t userPlace(const Stack& stack) {
  const Frame* innermost = userFrame(stack);
  return innermost != nullptr ? stackKey({stack.begin() + (innermost - stack.data()), stack.end()})
                              : 0;
}

} // namespace

LastResort::LastResort(
    std::shared_ptr<Recorder> recorder,
    const Sampler& sampler,
    Host& host,
    std::shared_ptr<Incident> incident)
    : recorder_(std::move(recorder)),
      sampler_(sampler),
      host_(host),
      incident_(std::move(incident)) {
  for (const Wait& wait : sampler_.waits()) {
    inSetUp_ = inSetUp_ || wait.kind == WaitKind::Init || wait.kind == WaitKind::NewGroup ||
               (wait.kind == WaitKind::Store && wait.isOverdue());
    if (!wait.isCall() && wait.isOverdue()) {
      regions_.push_back(wait.id);
    }
  }
}

bool LastResort::isStillInItsRegions() const {
  return std::all_of(
      regions_.begin(), regions_.end(), [&](WaitId id) { return sampler_.isOpen(id); });
}

void LastResort::checkSwallowed(Millis spent, SiteId interruptedAt, bool backendsReleased) {
  // Calls that raise at once are never recorded, so any progress is on a healthy group. The first
  // moments are left out: the last sample may be older than the last call before the verdict.
  progress_ =
      spent < kLookFrom / 10 ? sampler_.progress() : progress_.value_or(sampler_.progress());
  if (progress_ != sampler_.progress()) {
    return;
  }
  const Verdict& verdict = incident_->verdict;
  const bool survivable = verdict.survivable && sampler_.standing().settings.timeout == kNever;
  if (incident_->retried && !survivable) {
    exitWithReport(verdict.report, "this rank keeps catching the error and calling again");
  }
  if (spent < kLookFrom || spent > kGiveUpAt + kLookEvery || spent < nextLook_ ||
      (interruptedAt == 0 && backendsReleased)) {
    return;
  }
  nextLook_ = spent + kLookEvery;
  const Stack stack = mainStack(host_);
  if (isInDebugger(stack)) {
    return;
  }
  if (interruptedAt != 0 && isStillInItsRegions() && userPlace(stack) != 0 &&
      userPlace(stack) == userPlace(recorder_->sites.stack(interruptedAt))) {
    exitWithReport(verdict.report, "this rank caught the error and is stuck in the same place");
  }
  Snapshot look{.threads = {{.stack = stack}}};
  addSourceLines(look);
  const bool isStill = std::exchange(lastStack_, stackKey(stack)) == stackKey(stack);
  deviceWaits_ = !backendsReleased && isStill &&
                         seemsToWaitForDevice(look.threads[0].stack).guess(AfterTheRules())
                     ? deviceWaits_ + 1
                     : 0;
  if (deviceWaits_ >= (kGiveUpAt - kLookFrom) / kLookEvery / 2) {
    exitWithReport(verdict.report, "NCCL's abort does not return and this rank waits for its GPU");
  }
}

// Exit hooks may be saving something. Joining threads and tearing down backends are not.
void LastResort::checkLingering(Millis spent) {
  if (spent < nextLook_) {
    return;
  }
  nextLook_ = spent + (5 * kLookEvery);
  const auto joinsThreads = [&] {
    const Stack stack = mainStack(host_);
    return !stack.empty() && stack.back().function == "_shutdown";
  };
  const bool crashed = sampler_.standing().life == Life::Crashed;
  // On a crowded host an ordinary shut-down takes many seconds, most of them waiting for a core.
  const Millis now = spent - starvedMillis();
  dyingSince_ =
      host_.isFinalizing() || (crashed && joinsThreads()) ? std::min(dyingSince_, now) : kNever;
  if (dyingSince_ != kNever && now - dyingSince_ >= kDyingTime) {
    exitWithReport(incident_->verdict.report, "this rank cannot finish shutting down");
  }
}

void LastResort::checkUnfreed(const Lanes& failed, Millis now) {
  const auto isStuck = [](const auto& lane) {
    return lane->has(Trait::Polled) && !lane->closed && lane->hasPendingCalls();
  };
  const auto stuck = std::find_if(failed.begin(), failed.end(), isStuck);
  unfreedSince_ = stuck != failed.end() ? std::min(unfreedSince_, now) : kNever;
  if (now - unfreedSince_ >= kGiveUpUnfreedAt && !(*stuck)->isOutOfDate()) {
    exitWithReport(incident_->verdict.report, "the basic adapter cannot free this rank");
  }
}

void LastResort::check(Millis spent, SiteId interruptedAt, bool backendsReleased) {
  const Life life = sampler_.standing().life;
  if (life == Life::Crashed || life == Life::Finished) {
    checkLingering(spent);
  } else if (incident_->raised) {
    checkSwallowed(spent, interruptedAt, backendsReleased);
  } else if (spent >= std::max(inSetUp_ ? kGiveUpInSetUpAt : kGiveUpAt, nextLook_)) {
    if (!isInDebugger(mainStack(host_))) {
      exitWithReport(incident_->verdict.report, "this rank cannot be made to raise");
    }
    nextLook_ = spent + kGiveUpAt;
  }
}

} // namespace watchdog

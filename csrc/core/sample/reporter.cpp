#include "core/sample/reporter.h"

#include <algorithm>

#include "core/base/detached.h"
#include "core/sample/awaited.h"
#include "core/sample/source_lines.h"
#include "core/sample/world_view.h"

namespace watchdog {
namespace {

// Stacks make up most of a snapshot. This drops the stack of a thread that is blocked in a call, as
// the call has its own, and the side threads that make no calls.
void shortenThreads(bool isProved, Snapshot& snapshot) {
  // A rank whose wait is young may still become a suspect, so it keeps its full stack.
  const Millis settledAfter = isProved ? 0 : kSettleTime;
  std::erase_if(
      snapshot.threads.edit(), [](const ThreadState& each) { return !each.main && each.id == 0; });
  for (ThreadState& thread : snapshot.threads.edit()) {
    const auto holdsIt = [&](const Wait& wait) {
      return wait.isCall() && wait.hold != Hold::None && wait.call.thread == thread.id &&
             wait.age >= settledAfter;
    };
    if (std::ranges::any_of(snapshot.waits, holdsIt)) {
      thread.stack.clear();
    }
  }
}

bool holdsMainThread(const std::vector<Wait>& waits, const Inspection& inspection) {
  return !inspection.threads.empty() && std::ranges::any_of(waits, [&](const Wait& wait) {
    return wait.hold == Hold::Certain && wait.call.thread == inspection.threads.front().state.id;
  });
}

// Says whether a status may be sent between heartbeats. One is allowed per `period`, with short
// bursts. Each moves `spentUntil`, the time up to which the allowance is used, by one period.
bool takeAllowance(Millis& spentUntil, Millis now, Millis period) {
  constexpr int kBurst = 8;
  if (spentUntil > now + (kBurst * period)) {
    return false;
  }
  spentUntil = std::max(spentUntil, now) + period;
  return true;
}

} // namespace

Reporter::Reporter(
    Sampler& sampler, Host& host, Machine& machine, const Identity& self, WorldId world, bool late)
    : sampler_(sampler),
      host_(host),
      machine_(machine),
      rank_(self.rank),
      worldSize_(self.worldSize),
      world_(world),
      late_(late) {}

// Destroying the default process group does not end the process's part in another communicator.
Life Reporter::life() const {
  const Life own = sampler_.processState().life;
  if (world_ == kDefaultWorld || (own != Life::Running && own != Life::Destroyed)) {
    return hasLeft_ && own == Life::Exiting ? Life::Finished : own;
  }
  return hasLeft_ ? Life::Destroyed : Life::Running;
}

std::optional<Status> Reporter::due(Millis now) {
  constexpr size_t kDigestsAtOnce = 32;
  machine_.watchGpu(host_, sampler_.processState());
  const Millis heartbeat = heartbeatOf(worldSize_);
  const bool progressed = sampler_.progress() != sentProgress_;
  // A job that has just gone quiet may be ending, so we send its last calls' hashes to compare.
  const bool paused =
      std::exchange(lastProgress_, sampler_.progress()) == sampler_.progress() && progressed;
  const bool small = worldSize_ <= 256;
  const size_t troubles = std::ranges::count_if(
      sampler_.waits(), [](const Wait& each) { return each.isOverdue() || !each.error.empty(); });
  const bool isUnusual = usualWaits_.becomesUnusual(sampler_.oldestWait(), now);
  if ((std::exchange(troubles_, troubles) < troubles || isUnusual) && !small) {
    Status status = routine(now);
    status.isUnusual = true;
    return status;
  }
  const bool isDue =
      now - sentAt_ >=
          (progressed || sampler_.isWaiting() ? heartbeat : 3 * heartbeat) - kHeartbeatSlack ||
      (sampler_.news() != sentNews_ &&
       takeAllowance(forNews_, now, small ? heartbeat / 4 : 2 * heartbeat)) ||
      (small && sampler_.digestsReady(world_) >= kDigestsAtOnce) ||
      (small && paused && takeAllowance(forPauses_, now, 4 * heartbeat));
  return isDue ? std::optional(routine(now)) : std::nullopt;
}

Status Reporter::wrap(Snapshot snapshot, Millis now) {
  sentAt_ = now;
  sentNews_ = sampler_.news();
  sentProgress_ = sampler_.progress();
  snapshot.inDebugger = inDebugger_;
  if (inDebugger_) {
    for (const Wait& wait : sampler_.waits()) {
      sampler_.restartClock(wait.id, now);
    }
  }
  snapshot.life = life();
  snapshot.late = world_ == kDefaultWorld ? snapshot.late : late_;
  Status status{.snapshot = std::move(snapshot), .digests = sampler_.takeDigests(world_)};
  confineTo(world_, status);
  return status;
}

Status Reporter::routine(Millis now) {
  inDebugger_ = inDebugger_ && isStillInDebugger(host_);
  const Life life = this->life();
  if (life == Life::Running || life == Life::Disabled) {
    return wrap(sampler_.snapshot(nullptr, false, world_), now);
  }
  Snapshot lastWords = sampler_.lastWords(world_);
  if (!lastWords.sites.empty() || !lastWords.threads.empty() || life == Life::Crashed) {
    addSourceLines(lastWords);
    addCachedLines(host_, lastWords);
  }
  if (!lastWords.gpuFault.empty()) {
    lastWords.evidence = machine_.afterGpuFault();
  }
  return wrap(std::move(lastWords), now);
}

Status Reporter::answer(const Inquiry& inquiry, const std::function<Millis()>& readClock) {
  if (life() != Life::Running && life() != Life::Exiting) {
    Status status = routine(readClock());
    status.inquiry = inquiry.id;
    return status;
  }
  const bool withActivity = inquiry.depth == Depth::Activity;
  const bool isWitness = inquiry.witnesses.contains(rank_);
  std::optional<Inspection> inspection;
  RankContext rankContext;
  std::map<LaneId, Traffic> traffic;
  const Millis askedAt = readClock();
  const MachineLook machineLook = machine_.look(inquiry, rank_);
  if (inquiry.depth >= Depth::Stacks) {
    const auto& waits = sampler_.waits();
    const bool fetches = std::ranges::count(waits, WaitKind::Loader, &Wait::kind) > 0;
    // Sockets are read first, so that a call whose last bytes have just come has time to end.
    traffic = inspectTraffic(sampler_.lanes(), waits);
    inspection =
        inspect(host_, sampler_.threads(), sampler_.lanes(), withActivity, withActivity && fetches);
    if (withActivity && !holdsMainThread(waits, *inspection)) {
      followMainThread(host_, *inspection);
    }
    rankContext = inspectRankContext(host_, *inspection, withActivity);
  }
  Evidence evidence = machineLook.await();
  if (inspection) {
    sampler_.catchUpWithDevices();
  }
  const Millis now = readClock();
  sampler_.sample(now);
  Snapshot snapshot = sampler_.snapshot(&inquiry, isWitness, world_);
  snapshot.answerTime = now - askedAt;
  snapshot.evidence = std::move(evidence);
  for (LaneState& lane : snapshot.lanes) {
    lane.traffic = traffic[lane.id];
  }
  if (inspection) {
    snapshot.othersMayCall = sampler_.mayBeInCallback();
    addInspection(*inspection, withActivity, snapshot);
    addInspected(std::move(rankContext), isWitness, snapshot.rankContext.edit());
    inDebugger_ = snapshot.inDebugger;
    if (!isWitness) {
      shortenThreads(!withActivity, snapshot);
    }
  }
  if (inquiry.depth >= Depth::Sites) {
    addSourceLines(snapshot, isWitness && inquiry.depth == Depth::Sites);
    addCachedLines(host_, snapshot);
  }
  Status status = wrap(std::move(snapshot), now);
  status.inquiry = inquiry.id;
  return status;
}

} // namespace watchdog

#pragma once

#include <algorithm>
#include <cstdint>
#include <ctime>

// This file has every native duration, in milliseconds unless its name says otherwise. A "wait" is
// an unfinished call or a timed stretch of code, and its age counts from when it began.
namespace watchdog {

using Millis = int64_t;
using Micros = int64_t;

// kNever stands for no deadline: it is later than any real one, yet safe to add to.
constexpr Millis kNever = INT64_MAX / 4;
constexpr Millis kMinute = 60'000;
constexpr Millis kHour = 60 * kMinute;
constexpr int64_t kNanosPerMilli = 1'000'000;
constexpr Micros kMicrosPerMilli = 1000;

// The gaps of a Backoff start at `first`, and grow by `factor` until they reach `longest`.
struct Gaps {
  int64_t first;
  int64_t longest;
  double factor = 2;
};

// ---- The monitor thread

// Every wake-up costs the job CPU time, so an idle monitor wakes only to send its heartbeat.
constexpr Millis kCalmTick = 250;
// While a call is unfinished, the monitor wakes this often, so that a timeout is noticed promptly.
constexpr Millis kTick = 70;
// While the ranks diagnose or raise a hang, the monitor wakes this often so as not to delay them.
constexpr Millis kBusyTick = 2;
// A longer gap between the monitor's wake-ups is taken for a suspension, which no timeout counts.
constexpr Millis kLongestStep = 750;
// A call that is still unfinished this long after it began wakes an idle monitor thread early.
constexpr Millis kAlarmAfter = 55;
// A call this soon after the monitor's wake-up timer was set reuses it, to save a system call.
constexpr int64_t kAlarmReuseNanos = 12 * kNanosPerMilli;
// A thread stops waiting for the monitor to run its task after this long, in case that is stuck.
constexpr Millis kTaskTime = 3000;
// Threads that wait for the monitor take it for dead, and go on, once it has not run for this long.
constexpr Millis kMonitorGoneAfter = 3000;
// While the monitor waits for a helper thread, it still wakes this often to show that it is alive.
constexpr Millis kTickWhileBlocked = 100;
// pollUntil() starts fast, because most of its conditions come true at once.
constexpr Gaps kPollGapsMicros{50, 2000, 1.5};

// ---- Sampling one rank

// A rank tells the coordinator of a call only from this age on, as nearly all calls end sooner.
constexpr Millis kYoungestReported = 15;
// A wait for a DataLoader or the store is reported only from this age on, as those are often slow.
constexpr Millis kYoungestFetch = 1000;
// A call that the backend has not refused this long after it began is taken to be accepted.
constexpr Millis kEnteringTime = 100;
// A rank reports again when a wait reaches this age, because some diagnoses ignore younger waits.
constexpr Millis kReportAgainAt = 500;
// In a large job, a rank reports a wait before its next heartbeat only if it has lasted this long.
constexpr Millis kShortestUnusualWait = 250;
// A rank's estimate of its usual wait halves in this time, so that one slow step is forgotten.
constexpr Millis kUsualWaitHalfLife = 2 * kMinute;
// Even under a small warn_after, a rank must idle this long to seem stuck, as a busy host lags too.
constexpr Millis kShortestStandstill = 3000;
// A rank that is slow to set up asks its host's other processes what they are doing at these gaps.
constexpr Gaps kHostSurveyGaps{500, 10'000};
// A rank that asks another process of its host what it is doing gives up after this long.
constexpr time_t kHostSurveySeconds = 2;
// Once a CUDA query has blocked for this long, we no longer trust our list of unfinished GPU calls.
constexpr Millis kBlindAfter = 250;
// We check Gloo's sockets for traffic only once a call is this old, as that takes system calls.
constexpr Millis kReadTrafficAfter = 250;
// Gloo times each message of a call. Reading a message's age is slow, so only calls this old do it.
constexpr Millis kFollowMessagesAfter = 500;
// A thread that waits for its GPU is surely blocked by an unfinished collective that is this old.
constexpr Millis kCertainAfter = 1000;
// An NCCL error is treated as a timeout only this long after we see it, as a dead peer may show up.
constexpr Millis kDeviceErrorGrace = 1000;
// Under action="warn", we report a stuck call up to this long before torch's timeout ends the rank.
constexpr Millis kAheadOfTorch = 2000;
// A call this long, as at a checkpoint, adds to a rank's time in collectives only if such recur.
constexpr int64_t kLongWaitNanos = 10'000 * kNanosPerMilli;
// CUDA events are queried this often, which is too rare to slow the job's launches.
constexpr Millis kPollEvery = 50;
// The basic adapter's last poll of Flight Recorder is stale at this age, as calls may have ended.
constexpr Millis kPolledFreshFor = 400;

// ---- Work that may block, which the monitor gives to a helper thread

// We give up on getting the GIL after this long, as a thread that computes yields it much sooner.
constexpr Millis kGilPatience = 150;
// We give up asking Python's linecache for source lines after this long, as reports need none.
constexpr Millis kSourceCachePatience = 100;
// We wait at most this long for the GIL in order to raise an exception in a thread of the job.
constexpr Millis kInterruptPatience = 200;
// We give up reading a rank's Python variables for a report after this long.
constexpr Millis kContextPatience = 2 * kGilPatience;
// We give up reading /proc or a source file after this long, as only a dead mount is so slow.
constexpr Millis kReadPatience = 200;
// We give up reading Python's stacks after this long: one wait for the GIL, and one read of /proc.
constexpr Millis kStackPatience = kGilPatience + kReadPatience;
// We give up reading a rank's threads, stacks and DataLoader workers after this long in all.
constexpr Millis kInspectionPatience = kStackPatience + kGilPatience;
// A thread is looked at twice, this far apart, to tell whether it computes or sleeps.
constexpr Millis kSecondLookAfter = 25;
// A check of the host's health runs while a rank's stacks are read, and gets at most this long.
constexpr Millis kHostPatience = 250;
// Our helper process that reads GPUs and network ports must answer this soon, even if only in part.
constexpr Millis kDevicesAnswerTime = 180;
// A thread that stays in one uninterruptible wait for this long is blocked, and not just reading.
constexpr Millis kBlockedIoTime = 150;
// When the watchdog turns off, it waits at most this long for a backend's timeouts to be restored.
constexpr Millis kStandDownTime = 100;

// ---- The connections between the ranks' watchdogs

// A busy rank reports this often, which keeps the coordinator's load the same at any large size.
constexpr Millis heartbeatOf(int worldSize) {
  return std::max<Millis>(kCalmTick, worldSize / 2);
}
// A heartbeat may be sent this much early, because the monitor's next wake-up would be too late.
constexpr Millis kHeartbeatSlack = 65;
// The coordinator sends the ranks a heartbeat this often, and looks for silent ranks as often.
constexpr Millis pulseOf(int worldSize) {
  return 2 * heartbeatOf(worldSize);
}
// A rank that has missed eight heartbeats is frozen or cut off.
constexpr Millis silenceLimitOf(int worldSize) {
  return 8 * heartbeatOf(worldSize);
}
// A request to or from the coordinator is given up after this long. Larger jobs need more time.
constexpr Millis answerTimeOf(int worldSize) {
  return 1500 + (worldSize / 4);
}
// A rank pauses this long before it connects again, so that a large job cannot swamp a coordinator.
constexpr Millis redialGapOf(int worldSize) {
  return 5 + (worldSize / 64);
}
// A new connection that does not send the job's secret within this time is no rank, and is closed.
constexpr Millis kGreetingTime = 5000;
// A joining rank gives up on the coordinator after this long, time enough to try each standby rank.
constexpr Millis kJoiningTime = kMinute;
// A host is taken for unreachable if it neither accepts nor refuses a connection within this time.
constexpr Millis kProbeTime = 1000;
// A report says that a host does not answer once an attempt to connect has been open this long.
constexpr Millis kUnansweredAfter = 400;
// A process that has run out of descriptors stops accepting for this long, or it would spin.
constexpr Millis kListenAgainAfter = 1000;
// A rank that forwards its host's messages gathers them for this long, to send them as one batch.
constexpr Millis kGatheringTime = 4;
// A rank connects directly once the rank that forwards its messages has been silent this long.
constexpr Millis kHubPatience = 1500;
// The `status` command gives up after this long, which is enough to ask all ranks several times.
constexpr Millis kStatusPatience = 10'000;
// A status client that does not read its answer keeps a thread for at most this long.
constexpr time_t kStatusSendSeconds = 5;
// The thread that awaits the death of a rank on this host checks this often if it is still needed.
constexpr time_t kLifelineRecheckSeconds = 5;
// After a rank on this host dies, we poll at most this long for the signal that killed it.
constexpr Millis kExitStatusTime = 20;

// ---- The coordinator

// A diagnosis takes microseconds for each rank, so diagnoses are at least this far apart.
constexpr Millis diagnosisGapOf(int worldSize) {
  return worldSize / 32;
}
// In a large job, each report of a possible hang defers the diagnosis this long, as more will come.
constexpr Millis kFloodGap = 80;
// Reports of a possible hang stop deferring the diagnosis this long after the first of them.
constexpr Millis kLongestFlood = 1000;
// A suspected hang that fresh snapshots keep disproving is checked again at these growing gaps.
constexpr Gaps inquiryGapsOf(int worldSize) {
  return {20, 4 * heartbeatOf(worldSize)};
}
// Until the coordinator may ask for fresh snapshots again, it diagnoses its stored ones this often.
constexpr Millis kDiagnoseAgainAfter = 100;
// A rank that connects while all ranks are being asked for snapshots has this long to send its own.
constexpr Millis kTimeForNewcomer = 750;
// A mismatch is reported up to this long after it is found, so that late members are listed too.
constexpr Millis kWaitForMembers = 1000;
// A rank in watchdog.fence() has its calls compared with its peers' at once, then at these gaps.
constexpr Gaps fenceGapsOf(int worldSize) {
  return {1, heartbeatOf(worldSize)};
}
// A thread in watchdog.fence() checks this often whether it may go on, which delays every step.
constexpr int64_t kFencePollMicros = 200;
// The coordinator blames no rank until this long after its connection broke, as it may reconnect.
constexpr Millis kTimeToReturn = 500;
// A new coordinator adds this to kTimeToReturn, because all ranks connect to it at once.
constexpr Millis reconnectTimeOf(int worldSize) {
  return worldSize / 8;
}
// The coordinator tries to connect to a disconnected rank at these gaps, to learn if it has died.
constexpr Gaps kProbeGaps{10, 2000};
// Choosing the standby coordinators visits every rank, so it happens at most this often.
constexpr Millis successionGapOf(int worldSize) {
  return worldSize / 128;
}
// We give up asking another communicator's coordinator whom a rank waits for after this long.
constexpr Millis kTracePatience = 1200;
// Another coordinator's answer on whom a rank waits for is stale this long after we asked.
constexpr Millis kTraceLife = 3000;
// The coordinator waits at most this long for ranks to list calls that may be in different orders.
constexpr Millis kOrderCheckPatience = 2000;
// Healthy ranks may also call from different lines, so checks for swapped calls get ever rarer.
constexpr Gaps kOrderCheckGaps{250, 10 * kMinute};

// ---- The rules

// A wait that might still end without its missing peers counts as stuck at this age.
constexpr Millis kSettleTime = 1000;
// From this age on, a wait counts as stuck in itself, and not as the brief result of a late rank.
constexpr Millis kLongSettleTime = 5 * kSettleTime;
// The measured ages of two waits that began together may differ by this much.
constexpr Millis kAgeError = 250;
// On NCCL, a dead rank is blamed only for a call this old, as the kernel may finish without it.
constexpr Millis kDevicePatience = 300;
// On Gloo, a dead rank is blamed only for a call this old, as Gloo nearly always raises by itself.
constexpr Millis kGlooPatience = 2000;
// When a wait times out, ranks this close to their own timeout raise too, to avoid a second report.
constexpr Millis kAboutToTimeOut = 500;
// A wait that was read from a dump gets this age, so that the diagnosis treats it as overdue.
constexpr Millis kLongAgo = kHour;

// ---- The log

// This is the default of warn_after, which few healthy collectives reach.
constexpr Millis kDefaultWarnAfter = 30'000;
// However small warn_after is, a warning is not repeated sooner than this.
constexpr Millis kShortestWarningGap = 500;
// A warning that is given before warn_after could come at every step, so it repeats at these gaps.
constexpr Gaps kEarlyWarningGaps{kDefaultWarnAfter, kHour};
// After each mismatch warning, its group is muted for the next gap, as later calls may differ too.
constexpr Gaps kMismatchWarningGaps{1000, kHour, 4};
// Each rank's share of time in collectives covers one or two such windows, to even out the steps.
constexpr Millis kWaitShareWindow = kMinute;
// A rank's share of time in collectives is ignored as noise if measured over less time than this.
constexpr uint64_t kShortestShareMicros = 500'000;
// A line goes to stderr if Python's logging, which needs the GIL, has not taken it in this time.
constexpr Millis kLoggingTime = 400;
// A post to the webhook waits at most this long for the previous one, to keep them in order.
constexpr Millis kTimeForEarlierPost = 1000;

// ---- Slowdowns

// The coordinator looks for slow ranks this often, so that a warning comes within twice warn_after.
constexpr Millis slowdownPeriodOf(Millis warnAfter, int worldSize) {
  return std::max(std::clamp<Millis>(warnAfter / 2, 1000, 30'000), pulseOf(worldSize));
}
// The search for a recurring slowdown looks back at most this many times slowdownPeriodOf(). A job
// whose time in collectives is steady is searched ever more rarely, but at least that often.
constexpr int64_t kMostSlowdownPeriods = 16;
// A stack is sampled at most this often, which keeps the cost of a slow step below 0.5%.
constexpr Micros kShortestSampleGapMicros = 25'000;
// Two ranks' times may still differ by this much after conversion to the coordinator's clock.
constexpr Micros kClockErrorMicros = 1000;
// Clocks drift apart, so a rank forgets a reading of the coordinator's clock after this long.
constexpr Micros kClockReadingLifeMicros = 30'000'000;

// ---- From the diagnosis of a hang until the ranks may raise

// After a hang is diagnosed, printing it and writing its report delay the error at most this long.
constexpr Millis kAnnouncingTime = 700;
// Once a hang is diagnosed, the Flight Recorder dump and webhook delay the error at most this long.
constexpr Millis kDumpingTime = 1200;
// Before NCCL's abort, a rank waits at most this long for the GIL, to make Python refuse saves.
constexpr Millis kGuardingTime = 1200;
// Telling a rank's other communicators of a hang delays the error at most this long beyond on_hang.
constexpr Millis kRelayTime = 1000;
// After a diagnosis, the coordinator waits at most this long, plus on_hang's time, for ready ranks.
constexpr Millis readyTimeOf(int worldSize) {
  return 1500 + (worldSize / 8);
}
// Before an NCCL abort, the coordinator waits up to this much longer for ranks to confirm that they
// refuse GPU reads and saves. If one does not, the others exit instead of aborting.
constexpr Millis kTimeToConfirm = 3000;
// A monitor that has read no messages for this long may have been frozen and missed news of a hang.
constexpr Millis kOutOfTouchAfter = 1500;
// A rank raises by itself this long after the coordinator's deadline, in case that rank has died.
constexpr Millis kSelfReleaseMargin = 500;
// A thread in a call raises this long after its monitor should have let it, in case that has died.
constexpr Millis kCallerReleaseMargin = 1000;
// A rank that is saving stops delaying the error this long before the ranks would raise unprompted.
constexpr Millis kReadyAhead = 500;
// Each request of a saving rank delays the error this long, so a dead saver holds nobody for long.
constexpr Millis kPostponement = 2000;
// A rank that is saving a checkpoint asks this often to delay the error, well before a delay ends.
constexpr Millis kAskToPostponeEvery = 400;
// The coordinator relays a save's delay at most this often, and ends it this much before the ranks.
constexpr Millis kPostponementStep = kPostponement / 8;
// A backend's own error is held back for at most this long, while the ranks look for its cause.
constexpr Millis kCausePatience = 3000;
// Under action="warn", a backend's error is held back at most this long, to log its cause first.
constexpr Millis kNotingTime = 1000;
// Gloo aborts the process on a size mismatch. We delay that up to this long, to raise our error.
constexpr Millis kVerdictPatience = 5000;
// An error this soon after a diagnosed hang is taken for its consequence, and not reported anew.
constexpr Millis kOneIncident = 10'000;
// A crash this soon after a hang's diagnosis is not reported anew, as the rank may not have heard.
constexpr Millis kTimeToHear = 500;
// on_hang waits at most this long for the GPU to reach the stuck call and stop changing weights.
constexpr Millis kDeviceCatchUpTime = 10'000;
// A Flight Recorder dump is redone with stacks, and we wait at most this long for that second dump.
constexpr Millis kDumpStacksTime = 40;

// ---- Checkpoints being written, which our error must not interrupt

// A checkpoint that makes no progress for this long counts as stuck, and no longer delays errors.
constexpr Millis kSaveStuckAfter = 5000;
// A file that may be no checkpoint, such as an empty one, delays no error once idle for this long.
constexpr Millis kDoubtfulStuckAfter = 2000;
// Once we have watched saves this long, a file that may be a database counts only while it grows.
constexpr Millis kBenefitOfDoubt = 15'000;
// A save that we have just noticed delays the error this long, and longer only if it progresses.
constexpr Millis kTimeToShowProgress = 1000;
// A save still counts as running this long after we last saw it, as another file may follow.
constexpr Millis kBetweenFiles = 1000;
// A copy from the GPU that lasts this long is taken to be stuck behind an unfinished collective.
constexpr Millis kLongestCopy = 500;
// The search for checkpoints being written reads /proc, so it is repeated at most this often.
constexpr Millis kLookForSavesEvery = 50;
// A search that found no save is believed for this long, because one may begin at any time.
constexpr Millis kNoSaveHoldsFor = 300;
// A search that takes this long is blocked on a dead mount, where no save makes progress either.
constexpr Millis kLongestSaveSearch = 1000;
// A save may be endless, so it delays the error only this long, or until torch's timeout if later.
constexpr Millis kLongestSave = 10 * kMinute;

// ---- Raising the error, counted from when all ranks are ready

// We signal the main thread to raise only after this long, as in a collective it raises by itself.
constexpr Millis kSignalAfter = 60;
// If the main thread ignores our signal, we set an asynchronous exception on it this often.
constexpr Millis kForceEvery = 1000;
// A rank that was spared the error may still be told to raise for this long, if a peer dies of it.
constexpr Millis kEnforcementTime = 15'000;
// A job that catches our error and repeats the same call for this long is made to exit.
constexpr Millis kRetryTime = 5000;
// This long after ranks may raise, we start sampling a stuck rank's stack to see if it still moves.
constexpr Millis kWatchHandlerFrom = 5000;
// A stuck rank's stack is sampled this often, so that even a slow `except` block is seen to move.
constexpr Millis kWatchHandlerEvery = 100;
// A rank that cannot be made to raise exits this long after it was due to. The docs promise 10 s.
constexpr Millis kGiveUpAt = 7000;
// Group set-up ignores signals, so a rank stuck in it exits this long after it should have raised.
constexpr Millis kGiveUpInSetUpAt = 2000;
// The basic adapter cannot abort a call, so a rank that stays this long in a failed one exits.
constexpr Millis kGiveUpUnfreedAt = 3000;
// If torch would time out a group's set-up within this time, we let it, as the job may catch that.
constexpr Millis kLongestWaitForTorch = kMinute;
// A process that has been shutting down for this long after a hang is blocked, and is ended.
constexpr Millis kDyingTime = 6000;

// ---- The exit of a rank

// An exiting rank waits at most this long for the coordinator to acknowledge its last report.
constexpr Millis kFarewellTime = 600;
// A launcher kills all ranks once one exits, so an exit waits up to this long for peers to raise.
constexpr Millis kExitPatience = 2000;
// A process's abort is held until this long after a GPU fault, so that peers can diagnose it first.
constexpr Millis kAbortDelay = 500;
// With on_hang set, a crashed rank stays alive up to this long for its peers to diagnose the crash.
constexpr Millis kTimeToBeMissed = 3000;
// A rank that leaves a communicator stays connected up to this long, to deliver its last messages.
constexpr Millis kLeavingTime = 3000;
// A rank counts as finished once Python has been shutting down for this long with no call pending.
constexpr Millis kDestructorTime = 2000;
// An exit skips a step, such as writing a file or awaiting a thread, that blocks for this long.
constexpr Millis kExitStepTime = 1000;
// An exit waits up to this long for our threads to leave Python, whose shutdown would kill them.
constexpr Millis kLeavePythonTime = 300;
// A fork waits up to this long for our threads to leave Python, lest the child inherit held locks.
constexpr Millis kForkPatience = 1000;
// An exit waits for a Flight Recorder dump for as long as torch waits for its own.
constexpr Millis kLongestDump = 15'000;
// A Flight Recorder dump that delays an exit is interrupted this often, until it gives up.
constexpr Millis kInterruptDumpEvery = 200;
// We stop waiting for failed backends to shut down once none of their calls has ended in this time.
constexpr Millis kRetiringTime = 4000;

// ---- Gloo

// Gloo gets this timeout in place of the job's, which we enforce ourselves. It fits in 32 bits.
constexpr Millis kMovedTimeout = kHour * 24 * 20;
// To make Gloo close its connections, we post a dummy receive that times out after this long.
constexpr Millis kTrapTimeout = 1;
// A failed call waits up to this long for Gloo's connections to close, so that its peers fail too.
constexpr Millis kClosingTime = 200;
// We wait at most this long for a failed Gloo backend's calls to end, and then go on without them.
constexpr Millis kDrainingTime = 500;
// A send or receive on a failed group may yet have succeeded, so we wait up to this long to see.
constexpr Millis kLastTransferTime = 1000;
// We start timing a call up to this long after Gloo does, so Gloo's timeout may seem to come early.
constexpr Millis kClockLag = 500;
// The backup thread that enforces timeouts if the monitor dies wakes at most this often.
constexpr Millis kShortestSwitchSleep = 250;
// The backup thread that enforces Gloo's timeouts wakes at least this often, in case one shrinks.
constexpr Millis kLongestSwitchSleep = 1000;
// The backup thread times out no call younger than this, as a busy host can pause the monitor.
constexpr Millis kLongestPauseOfMonitor = 1000;
// A helper thread that times a backend's call or shutdown checks on it this often.
constexpr Millis kCheckBackendEvery = 20;

// ---- NCCL

// We keep torch's NCCL timeout only this far ahead, so that it still fires if our monitor dies.
constexpr Millis kLease = 5000;
// The monitor thread must be silent at least this long before we let torch's NCCL timeouts fire.
constexpr Millis kShortestMonitorLoss = 1500;
// The nccl2 backend keeps a finished call, or a process that has timed out, for this long.
constexpr Millis kNccl2Linger = 1000;
// An NCCL call that bypassed us is left to torch's timeout at this age. A younger one may be done.
constexpr Millis kUnseenCallIsLateAfter = kNccl2Linger + 500;
// We stop waiting for an NCCL abort after this long, because it is then itself stuck.
constexpr Millis kAbortTime = 3000;
// Once a hang is diagnosed, we abandon an NCCL shutdown after this long, as a peer may be stuck.
constexpr Millis kShutdownTimeAfterVerdict = 2000;
// An NCCL shutdown this soon after an abandoned one gets less time, as it awaits the same peer.
constexpr Millis kNextShutdownWithin = 1000;
// The GPU is checked for a fault this often, so that one is found before torch aborts on it.
constexpr Millis kCheckGpuEvery = 100;
// As a process ends, a last check for GPU faults is given up after this long, as CUDA may block.
constexpr Millis kBackendCheckTime = 250;
// Our SIGABRT handler waits at most this long for a check for GPU faults, as that may deadlock.
constexpr Millis kAbortCheckingTime = 500;
// After a GPU fault, our SIGABRT handler waits up to this long for the other ranks to hear of it.
constexpr Millis kAbortTellingTime = 3000;

// ---- These checks keep the durations above in the order that the code relies on

static_assert(kBusyTick < kYoungestReported && kYoungestReported < kAlarmAfter);
static_assert(kAlarmAfter < kTick && kHeartbeatSlack < kTick && kTick < kFloodGap);
static_assert(kCalmTick < kLongestStep && kInspectionPatience < kLongestStep);
static_assert(kTickWhileBlocked < kLongestPauseOfMonitor && kLongestStep < kMonitorGoneAfter);
static_assert(kReadTrafficAfter < kSettleTime && kReportAgainAt <= kSettleTime / 2);
static_assert(kInspectionPatience + kReadPatience < kTimeForNewcomer);
static_assert(std::max(kDevicesAnswerTime, kBlockedIoTime) < kHostPatience);
static_assert(kHostPatience < kInspectionPatience && kUnansweredAfter < kTimeToReturn);
static_assert(kHubPatience <= answerTimeOf(1) && answerTimeOf(1) < silenceLimitOf(1));
static_assert(kTracePatience < kTraceLife && kWaitForMembers < kCausePatience);
static_assert(kGlooPatience < kCausePatience && kCausePatience < kVerdictPatience);
static_assert(
    std::max({kAnnouncingTime, kDumpingTime, kGuardingTime, kRelayTime}) < readyTimeOf(1));
static_assert(2 * kCalmTick < kOutOfTouchAfter && kOutOfTouchAfter < silenceLimitOf(1) - kCalmTick);
static_assert(kPostponementStep < kAskToPostponeEvery);
static_assert(kAskToPostponeEvery + kReadyAhead < kPostponement - kPostponementStep);
static_assert(kLookForSavesEvery < kNoSaveHoldsFor && kDoubtfulStuckAfter < kSaveStuckAfter);
static_assert(kSignalAfter < kForceEvery && kForceEvery < kWatchHandlerFrom);
static_assert(kWatchHandlerFrom < kGiveUpAt && kGiveUpAt + kExitStepTime < kEnforcementTime);
static_assert(kAbortTime < kRetiringTime && kShortestMonitorLoss < kLease);
static_assert(kMovedTimeout < INT32_MAX);

} // namespace watchdog

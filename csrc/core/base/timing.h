#pragma once

#include <algorithm>
#include <cstdint>
#include <ctime>

// This file has every native duration, in milliseconds unless its name says otherwise.
namespace watchdog {

using Millis = int64_t;
using Micros = int64_t;

// This is later than any deadline, yet safe to add to.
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
// While the ranks diagnose or raise a hang, the monitor wakes this often, as others wait for it.
constexpr Millis kBusyTick = 2;
// A longer gap between two ticks means that the process was suspended, which no deadline counts.
constexpr Millis kLongestStep = 750;
// A call that lasts this long wakes an idle monitor ahead of its tick.
constexpr Millis kAlarmAfter = 55;
// Setting the timer that wakes the monitor is a system call, so calls this close share a setting.
constexpr int64_t kAlarmReuseNanos = 12 * kNanosPerMilli;
// A thread waits this long for the monitor to run a task, so a stuck monitor cannot hang the job.
constexpr Millis kTaskTime = 3000;
// A monitor that has not ticked for this long is taken for dead by the threads that wait for it.
constexpr Millis kMonitorGoneAfter = 3000;
// The monitor keeps ticking this often while it waits for a helper thread.
constexpr Millis kTickWhileBlocked = 100;
// pollUntil() starts fast, because most of its conditions come true at once.
constexpr Gaps kPollGapsMicros{50, 2000, 1.5};

// ---- Sampling one rank

// A younger call is not reported, because nearly all calls end by then.
constexpr Millis kYoungestReported = 15;
// A younger wait for a DataLoader or the store is not reported, because those are often slow.
constexpr Millis kYoungestFetch = 1000;
// A backend that is going to refuse a call has done so by this age.
constexpr Millis kEnteringTime = 100;
// A rank reports again when a wait reaches this age, because some diagnoses ignore younger waits.
constexpr Millis kReportAgainAt = 500;
// In a large job, a wait must last at least this long to be reported ahead of the heartbeat.
constexpr Millis kShortestUnusualWait = 250;
// The length of a rank's usual wait halves in this time, so that one slow step is forgotten.
constexpr Millis kUsualWaitHalfLife = 2 * kMinute;
// However small warn_after is, a shorter pause is no standstill, as a busy host causes such pauses.
constexpr Millis kShortestStandstill = 3000;
// During a long set-up, the host's other processes are asked where they are at these growing gaps.
constexpr Gaps kHostSurveyGaps{500, 10'000};
// A process of this host has this long to say where it is.
constexpr time_t kHostSurveySeconds = 2;
// A CUDA query that blocks for this long means that we cannot tell which calls have finished.
constexpr Millis kBlindAfter = 250;
// Gloo's sockets are read only for a wait of this age, because that takes several system calls.
constexpr Millis kReadTrafficAfter = 250;
// The age of Gloo's current message takes system calls too, so only a wait this old reads it.
constexpr Millis kFollowMessagesAfter = 500;
// A thread that has waited for its GPU this long counts as blocked by the unfinished collective.
constexpr Millis kCertainAfter = 1000;
// After an NCCL error we wait this long before reporting it, in case a dead peer is the cause.
constexpr Millis kDeviceErrorGrace = 1000;
// Under action="warn", a call is overdue this long before torch's timeout, to be explained first.
constexpr Millis kAheadOfTorch = 2000;
// A longer wait, such as for a checkpoint, counts in a rank's share of waiting only if it recurs.
constexpr int64_t kLongWaitNanos = 10'000 * kNanosPerMilli;
// CUDA events are queried this often, which is too rare to slow the job's launches.
constexpr Millis kPollEvery = 50;
// A reading of Flight Recorder is ignored after this long, because its calls may have ended since.
constexpr Millis kPolledFreshFor = 400;

// ---- Work that may block, which the monitor gives to a helper thread

// We wait this long for the GIL. A thread that computes hands it over within milliseconds.
constexpr Millis kGilPatience = 150;
// We wait this long for source lines from Python's linecache, since a report can do without them.
constexpr Millis kSourceCachePatience = 100;
// We wait this long for the GIL in order to raise an exception in another thread.
constexpr Millis kInterruptPatience = 200;
// Python has this long to read a rank's variables, once the GIL is known to be free.
constexpr Millis kContextPatience = 2 * kGilPatience;
// We give up reading /proc or a source file after this long, as only a dead mount is so slow.
constexpr Millis kReadPatience = 200;
// We give up reading Python's stacks after this long: one wait for the GIL, and one read of /proc.
constexpr Millis kStackPatience = kGilPatience + kReadPatience;
// We give up inspecting a rank after this long. It reads the stacks and the DataLoader's workers.
constexpr Millis kInspectionPatience = kStackPatience + kGilPatience;
// A thread is looked at twice, this far apart, to tell whether it computes or sleeps.
constexpr Millis kSecondLookAfter = 25;
// A look at the host runs beside the inspection of its rank, and is given up after this long.
constexpr Millis kHostPatience = 250;
// The program that reads a host's GPUs and ports answers within this time, with what it has.
constexpr Millis kDevicesAnswerTime = 180;
// A thread that stays in one uninterruptible wait for this long is blocked, and not just reading.
constexpr Millis kBlockedIoTime = 150;
// We wait this long to restore a backend's own timeouts. Only a stuck lock would take longer.
constexpr Millis kStandDownTime = 100;

// ---- The connections between the ranks' watchdogs

// A busy rank reports this often, which keeps the coordinator's load the same at any large size.
constexpr Millis heartbeatOf(int worldSize) {
  return std::max<Millis>(kCalmTick, worldSize / 2);
}
// A heartbeat may be sent this much early, because the next tick would be too late.
constexpr Millis kHeartbeatSlack = 65;
// The coordinator sends the ranks a heartbeat this often, and does its own slow checks as often.
constexpr Millis pulseOf(int worldSize) {
  return 2 * heartbeatOf(worldSize);
}
// A rank that has missed eight heartbeats is frozen or cut off.
constexpr Millis silenceLimitOf(int worldSize) {
  return 8 * heartbeatOf(worldSize);
}
// A peer has this long to answer the coordinator. It grows with the job, as one process reads all.
constexpr Millis answerTimeOf(int worldSize) {
  return 1500 + (worldSize / 4);
}
// A rank dials again after this pause, so that a large job does not swamp the next coordinator.
constexpr Millis redialGapOf(int worldSize) {
  return 5 + (worldSize / 64);
}
// A connection that has not sent the job's secret by now is not from a rank, and is dropped.
constexpr Millis kGreetingTime = 5000;
// A rank has this long to find the coordinator, which may mean trying each standby rank in turn.
constexpr Millis kJoiningTime = kMinute;
// A host that has not accepted or refused a connection by now is out of reach.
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
// The thread that watches a neighbour's process wakes this often to see if it is still needed.
constexpr time_t kLifelineRecheckSeconds = 5;
// The kernel publishes a killed process's exit status within this time of freeing its mutex.
constexpr Millis kExitStatusTime = 20;

// ---- The coordinator

// A diagnosis takes microseconds for each rank, so diagnoses are at least this far apart.
constexpr Millis diagnosisGapOf(int worldSize) {
  return worldSize / 32;
}
// In a large job, a diagnosis waits until alarming reports have paused for more than a tick.
constexpr Millis kFloodGap = 80;
// A flood of alarming reports delays the diagnosis by at most this long.
constexpr Millis kLongestFlood = 1000;
// A suspected hang that fresh snapshots keep disproving is checked again at these growing gaps.
constexpr Gaps inquiryGapsOf(int worldSize) {
  return {20, 4 * heartbeatOf(worldSize)};
}
// While it is too soon to ask the ranks again, their stored snapshots are diagnosed this often.
constexpr Millis kDiagnoseAgainAfter = 100;
// A rank that connects while all ranks are being asked for snapshots has this long to send its own.
constexpr Millis kTimeForNewcomer = 750;
// A mismatch waits this long for members that have not arrived, so that the report lists them too.
constexpr Millis kWaitForMembers = 1000;
// A rank in watchdog.fence() has its calls compared with its peers' at once, then at these gaps.
constexpr Gaps fenceGapsOf(int worldSize) {
  return {1, heartbeatOf(worldSize)};
}
// A thread in watchdog.fence() checks this often whether it may go on, which delays every step.
constexpr int64_t kFencePollMicros = 200;
// A rank that has lost its connection has this long to connect again before it is judged.
constexpr Millis kTimeToReturn = 500;
// After a change of coordinator, all ranks connect at once and need this much longer.
constexpr Millis reconnectTimeOf(int worldSize) {
  return worldSize / 8;
}
// A disconnected rank is probed soon, because it has probably died, and then less often.
constexpr Gaps kProbeGaps{10, 2000};
// Choosing the standby coordinators visits every rank, so it happens at most this often.
constexpr Millis successionGapOf(int worldSize) {
  return worldSize / 128;
}
// We wait this long for another communicator's coordinator to say whom a blocked rank waits for.
constexpr Millis kTracePatience = 1200;
// What another communicator's coordinator said of a wait is dropped after this long, as stale.
constexpr Millis kTraceLife = 3000;
// The few ranks that are asked about the order of their calls have this long to answer.
constexpr Millis kOrderCheckPatience = 2000;
// Healthy ranks also call from different lines, so we check the order of calls ever more rarely.
constexpr Gaps kOrderCheckGaps{250, 10 * kMinute};

// ---- The rules

// A wait that might still end without its missing peers counts as stuck at this age.
constexpr Millis kSettleTime = 1000;
// At this age, even a wait that the diagnosis first took to be merely slow counts as stuck.
constexpr Millis kLongSettleTime = 5 * kSettleTime;
// The measured ages of two waits that began together may differ by this much.
constexpr Millis kAgeError = 250;
// We wait this long before blaming a dead rank, as its peers' kernels may still finish without it.
constexpr Millis kDevicePatience = 300;
// On Gloo we wait this long before blaming a dead peer, since Gloo nearly always raises by itself.
constexpr Millis kGlooPatience = 2000;
// A rank this close to its own timeout raises with the others, or it would get a second report.
constexpr Millis kAboutToTimeOut = 500;
// A wait that was read from a dump gets this age, so that the diagnosis treats it as overdue.
constexpr Millis kLongAgo = kHour;

// ---- The log

// This is the default of warn_after, which few healthy collectives reach.
constexpr Millis kDefaultWarnAfter = 30'000;
// However small warn_after is, a warning is not repeated sooner than this.
constexpr Millis kShortestWarningGap = 500;
// A warning that does not wait for warn_after could come at every step, so it is spaced out.
constexpr Gaps kEarlyWarningGaps{kDefaultWarnAfter, kHour};
// One mismatch may spoil every later call of its group, so each warning mutes the group for longer.
constexpr Gaps kMismatchWarningGaps{1000, kHour, 4};
// Each rank's share of time in collectives covers one or two such windows, to even out the steps.
constexpr Millis kWaitShareWindow = kMinute;
// A rank's share of time in collectives is ignored as noise if measured over less time than this.
constexpr uint64_t kShortestShareMicros = 500'000;
// Python's logging needs the GIL. After this long, the line is written to stderr instead.
constexpr Millis kLoggingTime = 400;
// A post to the webhook waits this long for the one before it, so that they arrive in order.
constexpr Millis kTimeForEarlierPost = 1000;

// ---- Slowdowns

// The ranks' waits are looked at this often, so that a warning comes within twice warn_after.
constexpr Millis slowdownPeriodOf(Millis warnAfter, int worldSize) {
  return std::max(std::clamp<Millis>(warnAfter / 2, 1000, 30'000), pulseOf(worldSize));
}
// The search for waits that recur goes back this many periods. A job whose shares of waiting stay
// the same is examined ever more rarely, but at least once in as many periods.
constexpr int64_t kMostSlowdownPeriods = 16;
// A stack is sampled at most this often, which keeps the cost of a slow step below 0.5%.
constexpr Micros kShortestSampleGapMicros = 25'000;
// Two ranks' aligned clocks may still differ by this much.
constexpr Micros kClockErrorMicros = 1000;
// Clocks drift apart, so a rank forgets a reading of the coordinator's clock after this long.
constexpr Micros kClockReadingLifeMicros = 30'000'000;

// ---- From the diagnosis of a hang until the ranks may raise

// A rank may spend this long on printing the message and writing the report.
constexpr Millis kAnnouncingTime = 700;
// A rank may spend this long on its Flight Recorder dump and the webhook.
constexpr Millis kDumpingTime = 1200;
// A rank may wait this long for the GIL, which it needs to make Python refuse saves of bad data.
constexpr Millis kGuardingTime = 1200;
// A rank may spend this long on telling the peers in its other communicators of the hang.
constexpr Millis kRelayTime = 1000;
// The coordinator waits this long for all ranks to print, dump and post, before it lets them raise.
constexpr Millis readyTimeOf(int worldSize) {
  return 1500 + (worldSize / 8);
}
// The coordinator waits this much longer before NCCL is aborted, since the ranks must exit instead
// if one of them has not confirmed that it is in quarantine.
constexpr Millis kTimeToConfirm = 3000;
// A monitor that has read no messages for this long may have been frozen and missed a verdict.
constexpr Millis kOutOfTouchAfter = 1500;
// A rank raises unprompted this long after the coordinator's deadline, in case that has died.
constexpr Millis kSelfReleaseMargin = 500;
// A thread in a call raises this long after its monitor should have let it, in case that has died.
constexpr Millis kCallerReleaseMargin = 1000;
// A rank that is saving a checkpoint stops delaying the error this long before peers raise anyway.
constexpr Millis kReadyAhead = 500;
// A checkpoint delays the error by this much at a time, so that a dead saver holds nobody for long.
constexpr Millis kPostponement = 2000;
// A rank that is saving a checkpoint asks this often to delay the error, so a request may be late.
constexpr Millis kAskToPostponeEvery = 400;
// The coordinator passes on a delay at most this often, and its deadline leads the ranks' by this.
constexpr Millis kPostponementStep = kPostponement / 8;
// A backend's own error is held back for this long, while the ranks look for its cause.
constexpr Millis kCausePatience = 3000;
// Under action="warn", an error is held back for this long, so that its cause is logged first.
constexpr Millis kNotingTime = 1000;
// A thread that Gloo would terminate on a size mismatch sleeps this long, awaiting our diagnosis.
constexpr Millis kVerdictPatience = 5000;
// An error this soon after a diagnosed hang is taken for its consequence, and not reported anew.
constexpr Millis kOneIncident = 10'000;
// A rank that crashes this soon after a hang is diagnosed may not have been told of it yet.
constexpr Millis kTimeToHear = 500;
// on_hang waits at most this long for the GPU to reach the stuck call and stop changing weights.
constexpr Millis kDeviceCatchUpTime = 10'000;
// A rank that dumps Flight Recorder waits this long for the stacks before it goes on.
constexpr Millis kDumpStacksTime = 40;

// ---- Checkpoints being written, which our error must not interrupt

// A checkpoint that makes no progress for this long counts as stuck, and no longer delays errors.
constexpr Millis kSaveStuckAfter = 5000;
// An empty file, or one that is also open for reading, may be no save at all and gets less time.
constexpr Millis kDoubtfulStuckAfter = 2000;
// After this long, a file open for reading too counts as a checkpoint only while it keeps growing.
constexpr Millis kBenefitOfDoubt = 15'000;
// A thread that is first found in a saving function has this long to make progress.
constexpr Millis kTimeToShowProgress = 1000;
// A checkpoint is often several files and a rename, with up to this long between them.
constexpr Millis kBetweenFiles = 1000;
// A copy from the GPU that lasts this long is taken to be stuck behind an unfinished collective.
constexpr Millis kLongestCopy = 500;
// Searching for saves reads /proc, so it is repeated at most this often.
constexpr Millis kLookForSavesEvery = 50;
// A search that found no save is believed for this long, because one may begin at any time.
constexpr Millis kNoSaveHoldsFor = 300;
// A search that takes this long is blocked on a dead mount, where no save makes progress either.
constexpr Millis kLongestSaveSearch = 1000;
// No save holds up a verdict for longer, because a file that grows for ever is no checkpoint.
constexpr Millis kLongestSave = 10 * kMinute;

// ---- Raising the error, counted from when all ranks are ready

// The main thread is signalled only after this long, as in a collective it raises sooner by itself.
constexpr Millis kSignalAfter = 60;
// If the main thread ignores our signal, we set an asynchronous exception on it this often.
constexpr Millis kForceEvery = 1000;
// A rank that did not have to raise stays ready to for this long, in case the error ends another.
constexpr Millis kEnforcementTime = 15'000;
// A job that catches our error and repeats the same call for this long is made to exit.
constexpr Millis kRetryTime = 5000;
// After this long, we sample a stuck rank's stack, to see if its `except` block makes progress.
constexpr Millis kWatchHandlerFrom = 5000;
// The stack of a rank that is still stuck is read this often, so a slow handler is seen to move.
constexpr Millis kWatchHandlerEvery = 100;
// A rank that cannot be made to raise exits after this long, within the documented 10 s.
constexpr Millis kGiveUpAt = 7000;
// A rank stuck in init_process_group or new_group exits after this long, as those ignore signals.
constexpr Millis kGiveUpInSetUpAt = 2000;
// The basic adapter cannot abort a call, so a rank that is still in one after this long exits.
constexpr Millis kGiveUpUnfreedAt = 3000;
// If a group's set-up has a timeout below this, we let torch raise, as the job may catch that.
constexpr Millis kLongestWaitForTorch = kMinute;
// A process that has been shutting down for this long after a hang is blocked, and is ended.
constexpr Millis kDyingTime = 6000;

// ---- The exit of a rank

// A rank that is ending waits this long for the coordinator to acknowledge its last report.
constexpr Millis kFarewellTime = 600;
// A launcher kills all ranks when one exits, so a rank waits this long for the others to raise.
constexpr Millis kExitPatience = 2000;
// An aborting process waits this long for its peers' verdict, before the launcher kills them.
constexpr Millis kAbortDelay = 500;
// A rank that has crashed stays alive this long, so that its peers notice and can run on_hang.
constexpr Millis kTimeToBeMissed = 3000;
// A rank that leaves a communicator stays connected this long, to pass on what it knows.
constexpr Millis kLeavingTime = 3000;
// A rank that has been finalizing for this long without a call counts as finished.
constexpr Millis kDestructorTime = 2000;
// One step of an exit, such as writing a file or letting a thread finish, may block this long.
constexpr Millis kExitStepTime = 1000;
// An exit waits this long for our threads to leave Python, which would kill them as it finalizes.
constexpr Millis kLeavePythonTime = 300;
// A fork waits this long for our threads to leave Python, whose locks the child would inherit.
constexpr Millis kForkPatience = 1000;
// An exit waits for a Flight Recorder dump for as long as torch waits for its own.
constexpr Millis kLongestDump = 15'000;
// A dump that is overdue is interrupted this often, because a module may swallow the exception.
constexpr Millis kInterruptDumpEvery = 200;
// Failed backends get this long to shut down, which is more than an abort needs.
constexpr Millis kRetiringTime = 4000;

// ---- Gloo

// Gloo gets this timeout in place of the job's, which we enforce ourselves. It fits in 32 bits.
constexpr Millis kMovedTimeout = kHour * 24 * 20;
// To make Gloo close its connections, we post a dummy receive that times out after this long.
constexpr Millis kTrapTimeout = 1;
// A failed call waits this long for the connections to close, so that its peers fail too.
constexpr Millis kClosingTime = 200;
// Gloo's threads finish within this time of the closing, or else the backend must be leaked.
constexpr Millis kDrainingTime = 500;
// After a hang elsewhere in its group, a send or receive between live ranks has this long to end.
constexpr Millis kLastTransferTime = 1000;
// Our clock starts up to this long after Gloo's, whose timeout may therefore come first.
constexpr Millis kClockLag = 500;
// The backup thread that enforces timeouts if the monitor dies wakes at most this often.
constexpr Millis kShortestSwitchSleep = 250;
// The backup thread for timeouts wakes at least this often, to notice a new and shorter one.
constexpr Millis kLongestSwitchSleep = 1000;
// A busy host can pause a healthy monitor this long, so the backup for timeouts never acts sooner.
constexpr Millis kLongestPauseOfMonitor = 1000;
// A helper thread that times a backend's call or shutdown checks on it this often.
constexpr Millis kCheckBackendEvery = 20;

// ---- NCCL

// Torch's NCCL timeout is put off by this much at a time, so that it applies again if we die.
constexpr Millis kLease = 5000;
// Once our monitor thread has been silent this long, we stop postponing torch's NCCL timeouts.
constexpr Millis kShortestMonitorLoss = 1500;
// The nccl2 backend keeps a finished call, or a process that has timed out, for this long.
constexpr Millis kNccl2Linger = 1000;
// An NCCL call that bypassed us counts as stuck at this age. A younger one may have just finished.
constexpr Millis kUnseenCallIsLateAfter = kNccl2Linger + 500;
// An abort that has not returned by now is itself stuck.
constexpr Millis kAbortTime = 3000;
// After a verdict, a shutdown that waits for a stuck peer is abandoned after this long.
constexpr Millis kShutdownTimeAfterVerdict = 2000;
// A shutdown that begins this soon after an abandoned one probably waits for the same peer.
constexpr Millis kNextShutdownWithin = 1000;
// The GPU is checked for a fault this often, so that one is found before torch aborts on it.
constexpr Millis kCheckGpuEvery = 100;
// A last check of the backends, as a process ends, may block on CUDA for this long.
constexpr Millis kBackendCheckTime = 250;
// SIGABRT is held this long for a check of the GPU, which may need a lock of the aborting thread.
constexpr Millis kAbortCheckingTime = 500;
// If the GPU has a fault, SIGABRT is held this long for the other ranks to hear of it.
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

#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/model/causes.h"
#include "core/model/slowdown.h"
#include "core/model/snapshot.h"

namespace watchdog {

// A Step is one collective, send or receive in a report's history of a rank.
struct Step {
  uint64_t seq = 0;
  std::string op;
  std::string call;
  std::string site;
  std::string frame; // This is where the call's stack parts from another rank's, or else ends.
  WATCHDOG_FIELDS(seq, op, call, site, frame)
};

// docs/report-format.md describes each state.
enum class RankState : uint8_t {
  Unknown,
  Called,
  Waiting,
  Running,
  Debugger,
  Finished,
  Crashed,
  Lost,
  Last = Lost
};

// A RankSummary joins ranks in the same state at the same line, to keep a report small.
struct RankSummary {
  RankSet ranks;
  RankState state = RankState::Unknown;
  std::string detail; // The message prints this line for these ranks.
  std::string group;
  uint64_t seq = 0;
  std::string op;
  std::string thread;
  std::string host; // The host and the pid are set only if there is a single rank.
  int32_t pid = 0;
  RankSet waitsFor;
  Stack stack;
  std::vector<Step> history;
  std::vector<ThreadState> threads;
  std::vector<WorkerState> workers;
  std::vector<Step> transfers;
  Progress progress;
  std::vector<SeenException> exceptions;
  std::vector<Awaited> awaited;
  std::vector<TimedStep> timeline;
  WATCHDOG_FIELDS(
      ranks,
      state,
      detail,
      group,
      seq,
      op,
      thread,
      host,
      pid,
      waitsFor,
      stack,
      history,
      threads,
      workers,
      transfers,
      timeline,
      progress,
      awaited,
      exceptions)
};

// A Clue is an observed fact, in one line, about what led to the stuck call.
struct Clue {
  std::string kind;
  std::string text;
  std::string_view remedy; // This is empty unless the fact leaves little doubt about what to do.
  WATCHDOG_FIELDS(kind, text)
};

struct ProcessesOnHost {
  std::string host; // The name is empty if it is unknown.
  RankSet ranks;
  std::vector<int32_t> pids; // The pids are in the order of the ranks, with 0 where one is unknown.
  WATCHDOG_FIELDS(host, ranks, pids)
};

// Report says what the user is told. Its JSON is described in docs/report-format.md.
struct Report {
  uint64_t incident = 0; // This id is the same in every copy of the report, on any rank.
  Cause cause = Cause::Stalled;
  std::string world; // This names the communicator whose ranks these are. "" is the default.
  RankSet suspects;
  std::vector<ProcessesOnHost> suspectProcesses;
  std::vector<std::string> suspectHosts; // A faulty host is listed even if no rank is a suspect.
  std::string jobId;
  bool endsJob = false; // The ranks raise this report as an error, and do not just log it.
  std::string group; // The group, seq and op are empty or 0 if no call is stuck.
  uint64_t seq = 0;
  std::string op;
  bool tainted = false;
  Rank worldSize = 1;
  int64_t unixTime = 0;
  uint64_t divergedAt = 0;
  std::string message;
  std::string path; // The report is written to this file.
  std::vector<RankSummary> summaries;
  std::vector<Clue> clues;
  Evidence evidence;
  NextStep nextStep = NextStep::Unknown;
  std::vector<Slowdown> slowdowns; // A report with slowdowns is of no hang, and has no `cause`.

  bool isLost(Rank rank) const {
    return cause == Cause::Lost && suspects.contains(rank);
  }
  // Returns whether the uncaught exception is this report's error, or wraps it.
  bool isErrorOf(const Crash& crash) const {
    return incident != 0 && crash.incident == incident;
  }
  WATCHDOG_FIELDS(
      incident,
      cause,
      endsJob,
      jobId,
      world,
      suspects,
      suspectHosts,
      suspectProcesses,
      group,
      seq,
      op,
      tainted,
      divergedAt,
      worldSize,
      unixTime,
      path,
      message,
      clues,
      evidence,
      nextStep,
      slowdowns,
      summaries)
};

// These ranks close their connections in one failed Gloo group. The others keep theirs.
struct LaneCutOff {
  LaneId lane = 0;
  RankSet ranks;
};

// Verdict is a report, and what each rank must do about it.
struct Verdict {
  uint64_t id = 0;
  Report report;
  RankSet scope; // These ranks raise the error.
  RankSet spared; // These ranks go on, unless the error ends a rank in `scope`.
  RankSet cutOff; // These ranks close their Gloo connections. The others can still talk.
  std::vector<LaneCutOff> cutOffByLane; // After a deadlock, this replaces `cutOff`.
  bool survivable = false; // If true, Gloo would raise too, so the job may catch it and go on.
  bool forestallsDump = false; // If true, ranks dump Flight Recorder, as at torch's timeout.
  bool skipsRescue = false; // The job has asked for this error, so on_hang is not run.
  bool forbidsAbort = false; // If true, ranks exit, as an abort would give a peer garbage.
  Rank crossingRank = kNoRank; // This rank is itself blocked in an unrelated communicator.
  WaitId crossingWait = 0;
  bool isRelayed = false; // Another coordinator diagnosed the hang and wrote the report file.
  Rank speaker = 0; // This rank prints the message and writes the report file.
  bool isTwin = false; // An earlier verdict told of the same fault in a group of other ranks.
  RankSet printers; // On each host, only one of these ranks prints an uncaught error in full.
  bool listsOwnRanks = false; // If false, the report numbers the ranks of another communicator.
  Rank logger = kNoRank; // This rank logs the verdict, and `poster` posts it to the webhook.
  Rank poster = kNoRank;
  Millis releaseWithin = 0; // Ranks raise after this long if the coordinator never tells them to.
  Millis waited = 0; // The longest of the stuck waits has lasted this long.
  Millis age = 0; // The verdict is this old when it is repeated for a rank that joins late.
  std::vector<LaneId> lanes; // The failed groups come last, so that they can be appended when sent.

  const RankSet& cutOffIn(LaneId lane) const {
    const auto own = std::ranges::find(cutOffByLane, lane, &LaneCutOff::lane);
    return own != cutOffByLane.end() ? own->ranks : cutOff;
  }
  // Says whether every rank may carry on with every group, as after a call that torch refused.
  bool breaksNothing() const {
    return survivable && lanes.empty() && cutOff.empty();
  }
  bool isValid() const {
    return releaseWithin >= 0 && releaseWithin <= 2 * kNever && isDuration(age) &&
           isDuration(waited);
  }
};

} // namespace watchdog

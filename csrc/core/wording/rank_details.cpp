#include "core/wording/inner_waits.h"
#include "core/wording/rank_summaries.h"

namespace watchdog {
namespace {

std::string sectionPhrase(const Snapshot& own) {
  const Wait* section = regionOf(own, WaitKind::Section);
  return section != nullptr ? cat(", in section \"", section->name, '"') : "";
}

std::string callPhrase(const Job& job, const Involved& involved, CallNames& names) {
  const Wait* wait = involved.wait;
  if (wait != nullptr && !wait->isCall() && job.offlineEvidence) {
    return opOf(involved); // Dumps and logs do not have the call's arguments.
  }
  if (wait != nullptr && wait->kind == WaitKind::NewGroup) {
    return wait->splits
               ? cat("new_group, which splits the communicator of ", wait->members.describe())
               : cat("new_group(", wait->members.describe(), ')');
  }
  if (wait != nullptr && wait->kind == WaitKind::Init) {
    return job[involved.rank].identity.world.empty()
               ? cat("init_process_group(world_size=", wait->members.size(), ')')
               : cat("the set-up of a group of ", wait->members.size());
  }
  if (wait != nullptr && !wait->isCall()) {
    return cat(opOf(involved), "()");
  }
  const std::string call = involved.call->signature.describe();
  std::string& name = names[{&stackOf(job, involved), involved.call->signature.op}];
  if (name.empty()) {
    name = nameOf(job, involved);
  }
  const std::string op = opOf(involved);
  return cat(
      name.starts_with(op) ? call + name.substr(op.size()) : cat(call, ", ", name),
      subjectOf(job[involved.rank].snapshot, *involved.call));
}

void addThreadName(const ThreadState& thread, RankSummary& summary) {
  summary.thread = thread.name;
  summary.detail += cat(", on thread \"", thread.name, '"');
}

std::string devicePhrase(const Snapshot& own, const Wait& wait) {
  if (wait.onOtherGpu) {
    return cat(", on GPU ", own.otherGpu);
  }
  if (wait.connecting) {
    return ", setting up the NCCL communicator";
  }
  return wait.started ? "" : ", which its GPU has not started";
}

// Names the line at which a thread now waits for an async call, because the stack that is shown is
// that of the call's start.
std::string laterWaitPhrase(const Snapshot& own, const Wait& wait) {
  const ThreadState* thread = own.thread(wait.call.thread);
  const Frame* now = thread != nullptr ? findFirst(thread->stack, isProgram) : nullptr;
  const Frame* start = findFirst(own.site(wait.call.site), isProgram);
  const bool isLater = wait.isCall() && wait.hold == Hold::Certain && now != nullptr &&
                       start != nullptr && !isSamePlace(*now, *start) &&
                       contains(now->text, "wait");
  return isLater
             ? cat(", in the wait at ", placeOf(*now), " for the call made at ", placeOf(*start))
             : "";
}

void describeElsewhere(const Snapshot& own, RankSummary& summary) {
  const ThreadState* thread = busyThread(own);
  std::vector<std::string> parts;
  if (own.inDebugger) {
    parts.emplace_back("stopped in a debugger");
  } else if (regionOf(own, WaitKind::Loader) != nullptr) {
    parts.emplace_back("in a DataLoader");
  }
  if (const Wait* outside = outsideWaitOf(own)) {
    parts.push_back(cat("waiting in ", outsideWaitName(*outside)));
  } else if (const Wait* store = regionOf(own, WaitKind::Store)) {
    parts.push_back(cat("waiting in the store for ", store->name));
  } else if (std::string inner = innerWaitPhrase(own); !inner.empty() && !own.inDebugger) {
    parts.push_back(std::move(inner));
  } else if (
      !own.inDebugger && own.workers.empty() && thread != nullptr &&
      thread->activity != Activity::Unknown) {
    parts.emplace_back(activityName(thread->activity));
  }
  if (own.life == Life::Exiting) {
    parts.emplace_back("in an exit hook");
  }
  summary.detail = cat(parts.empty() ? "running" : join(parts, ", "), sectionPhrase(own));
  if (thread != nullptr && !thread->main) {
    addThreadName(*thread, summary);
  }
}

// Returns "" for a rank that is still running.
std::string absencePhrase(const Member& member, RankState state) {
  const Snapshot& own = member.snapshot;
  switch (state) {
    case RankState::Unknown:
      return "not heard from";
    case RankState::Crashed:
      return cat(
          "crashed: ",
          own.gpuFault.empty() ? own.crash.type + withPrefix(": ", own.crash.text) : own.gpuFault);
    case RankState::Finished:
      return own.life == Life::Finished || own.life == Life::Exiting
                 ? "reached the end of the program, or sys.exit()"
                 : "destroyed the group";
    case RankState::Lost:
      return member.presence == Presence::Dead ? "gone without a word"
                                               : "does not answer: frozen, or its host is cut off";
    default:
      return "";
  }
}

// Dumps and logs say less about a rank than its own watchdog would, so these lines claim less.
void rewordOffline(const Job& job, Rank rank, RankSummary& summary) {
  if (summary.state == RankState::Unknown) {
    summary.detail = "left no record of a call or an error";
  } else if (job.offlineEvidence->deviceStopped.contains(rank)) {
    summary.detail = "still in calls that peers have finished";
  } else if (job.offlineEvidence->overflowed.contains(rank)) {
    summary.detail = "ended by Gloo";
  } else if (summary.state == RankState::Running && job[rank].snapshot.threads.empty()) {
    summary.detail = "in no recorded call";
  }
}

} // namespace

RankSummary describeCall(
    const Job& job, const Involved& involved, const Involved& stuck, CallNames& names) {
  const Snapshot& own = job[involved.rank].snapshot;
  const Wait* wait = involved.wait;
  const LaneState* lane = laneOf(job, involved);
  const Signature& call = involved.call->signature;
  RankSummary summary{
      .state = involved.role == Role::Caller ? RankState::Called : RankState::Waiting,
      .detail = cat(wait != nullptr ? "waiting in " : "", callPhrase(job, involved, names)),
      .group = lane != nullptr ? lane->label : "",
      .seq = involved.call->seq,
      .op = knownOpOf(involved)};
  const bool isStuckCall =
      stuck.call != nullptr && involved.lane == stuck.lane && summary.seq == stuck.call->seq;
  if (involved.role == Role::Caller && isStuckCall && call.bytes != stuck.call->signature.bytes &&
      call.describe() == stuck.call->signature.describe()) {
    summary.detail += cat(" on ", call.bytes, " bytes");
  }
  if (!summary.group.empty() && !isStuckCall) {
    summary.detail += cat(" (", numberOf(job, involved), ')');
  }
  const bool lacksPeer = job.offlineEvidence && isTransfer(call.op) && call.peer == kNoRank;
  if (involved.waitsFor && !involved.waitsFor->empty() && !lacksPeer) {
    summary.waitsFor = *involved.waitsFor;
    summary.detail +=
        cat(summary.detail.ends_with(')') ? " for " : ", for ", summary.waitsFor.describe());
  }
  if (wait != nullptr) {
    summary.detail +=
        cat(devicePhrase(own, *wait), wait->replayed ? ", in a CUDA graph replay" : "",
            laterWaitPhrase(own, *wait), sectionPhrase(own));
  }
  const ThreadState* thread = own.thread(involved.call->thread);
  if (thread != nullptr && !thread->name.empty() &&
      (!thread->main || sharesLaneWithThreads(job, involved))) {
    addThreadName(*thread, summary);
  }
  return summary;
}

RankSummary describeRank(const Job& job, Rank rank, LaneId lane) {
  RankSummary summary{.state = stateOf(job[rank], lane)};
  summary.detail = absencePhrase(job[rank], summary.state);
  if (summary.detail.empty()) {
    describeElsewhere(job[rank].snapshot, summary);
  }
  if (job.offlineEvidence) {
    rewordOffline(job, rank, summary);
  }
  return summary;
}

} // namespace watchdog

#include "core/diagnose/alarms.h"

#include <algorithm>

namespace watchdog {
namespace {

// A call's timeout is put off while a rank that it waits for is in a section or a debugger.
struct Extension {
  Millis limit = 0;
  bool debugger = false;
};

std::vector<Extension> findExtensions(const WaitGraph& graph) {
  std::vector<Extension> extensions(graph.meetings.size());
  std::map<Millis, std::vector<Rank>> byLimit;
  std::vector<Rank> debugged;
  for (Rank rank = 0; rank < graph.job.size(); ++rank) {
    const Member& member = graph.job[rank];
    if (member.snapshot.inDebugger && !member.hasDeparted()) {
      debugged.push_back(rank);
    } else if (
        const Millis limit = longestSection(member.snapshot); limit > 0 && member.isActive()) {
      byLimit[limit].push_back(rank);
    }
  }
  for (const auto& [limit, ranks] : byLimit) {
    for (const size_t at : graph.upstream(ranks, {})) {
      extensions[at].limit = limit;
    }
  }
  if (!debugged.empty()) {
    for (const size_t at : graph.upstream(debugged, {})) {
      extensions[at].debugger = true;
    }
  }
  return extensions;
}

// Says whether the last member has only just arrived. The call then gets a moment to complete.
bool hasJustFilled(const Meeting& meeting, const Alarm& alarm, Millis warnAfter) {
  const Wait& wait = *alarm.wait;
  const bool full = meeting.isUnderWay() && meeting.absent.empty();
  const Millis grace =
      std::min(wait.limit, alarm.urgency == Urgency::Due ? kSettleTime : warnAfter);
  if (!full || meeting.hasError() || meeting.lane == nullptr || meeting.lane->members.empty()) {
    return false;
  }
  const size_t expected = wait.kind == WaitKind::Transfer ? 2 : meeting.lane->members.size();
  const auto isNew = [&](const Waiter& each) { return each.wait->age < grace; };
  // A member that reports no wait has either finished the call or only just made it.
  return std::ranges::any_of(meeting.waiters, isNew) ||
         (meeting.waiters.size() < expected && wait.counted < wait.limit + kSettleTime &&
          wait.counted >= wait.limit);
}

// Returns how long all the missing ranks are known to have run without being suspended. If nothing
// is known of them and the timeout is torch's, returns kNever, as torch's clock never pauses.
Millis missingRanksRan(const Job& job, const Meeting& meeting) {
  const bool isTorchs = !meeting.unknown.empty() && meeting.wait().torchLimit;
  Millis ran = meeting.missing.empty() && !isTorchs ? 0 : kNever;
  for (const Rank rank : meeting.missing) {
    ran = std::min(ran, job[rank].isActive() ? job[rank].snapshot.awakeFor : 0);
  }
  return ran;
}

// Time for which the waiter was suspended counts only as far as the missing ranks ran meanwhile.
Millis timeSpent(const Wait& wait, Millis othersRan) {
  return std::max(wait.counted, std::min(wait.counted + wait.stopped, othersRan));
}

// A rank in join() waits for as long as the others have work. Its wait therefore counts only from
// the latest call of a rank that has yet to join.
Millis sinceOthersWorked(const Job& job, const Meeting& meeting) {
  Millis least = kNever;
  if (meeting.wait().kind == WaitKind::Named && meeting.wait().call.signature.op == Op::Join) {
    least = meeting.unknown.empty() ? kNever : 0;
    for (const Rank rank : meeting.missing) {
      const LaneState* lane = job[rank].snapshot.lane(meeting.wait().lane);
      least = std::min(least, lane != nullptr && job[rank].isActive() ? lane->issuedAgo : kNever);
    }
  }
  return least;
}

void checkMeeting(const WaitGraph& graph, size_t at, Extension extension, Alarms& alarms) {
  const Meeting& meeting = graph.meetings[at];
  const bool foreign = meeting.lane != nullptr && meeting.lane->members.empty();
  std::optional<Alarm> worst;
  const Millis othersRan = missingRanksRan(graph.job, meeting);
  const Millis idleFor = sinceOthersWorked(graph.job, meeting);
  // Where calls are only polled from Flight Recorder, we cannot see Gloo's messages. Gloo's own
  // timeout then decides about a call that all members have made.
  const bool backendDecides =
      meeting.has(Trait::Polled) && meeting.has(Trait::NoticesLostPeer) && meeting.isUnderWay();
  // While CUDA does not answer, only a missing rank proves that a call is unfinished. Torch's own
  // watchdog is blocked too, so it would not time out.
  const bool couldHaveEnded =
      (meeting.missing.empty() && meeting.absent.empty()) || meeting.partial || !meeting.exact;
  const auto mayGoOn = [&](const Wait& wait) {
    const bool cannotTell = backendDecides || (wait.unconfirmed && couldHaveEnded);
    return wait.error.empty() && (idleFor < wait.limit || (cannotTell && wait.torchLimit));
  };
  for (const auto& [rank, wait, _] : meeting.waiters) {
    const Snapshot& own = graph.job[rank].snapshot;
    const bool extended =
        wait->error.empty() && (extension.debugger || extension.limit > wait->limit);
    if (extended) {
      alarms.extended.push_back({rank, wait->id, extension.limit});
    }
    const bool unawaited = wait->kind == WaitKind::Transfer && wait->hold == Hold::None;
    const bool isLong = extension.debugger
                            ? wait->age >= std::min(own.warnAfter, wait->limit)
                            : std::min(wait->counted, idleFor) >= own.warnAfter && !unawaited &&
                                  std::max(extension.limit, longestSection(own)) <= own.warnAfter;
    const bool due = !extended && !foreign &&
                     (wait->isOverdue() || timeSpent(*wait, othersRan) >= wait->limit) &&
                     !mayGoOn(*wait);
    if ((due || isLong) && (!worst || (due && worst->urgency != Urgency::Due))) {
      worst = {due ? Urgency::Due : Urgency::Warning, rank, wait, at};
    }
  }
  if (worst && !hasJustFilled(meeting, *worst, graph.job[worst->rank].snapshot.warnAfter)) {
    alarms.raised.push_back(*worst);
  }
}

void checkRegions(const WaitGraph& graph, Rank rank, std::vector<Alarm>& alarms) {
  const Snapshot& own = graph.job[rank].snapshot;
  for (const Wait& wait : own.waits) {
    const bool loader = wait.kind == WaitKind::Loader;
    const bool due = (loader || wait.kind == WaitKind::Section) && wait.isOverdue();
    if (!due &&
        !(loader && wait.counted >= own.warnAfter && longestSection(own) <= own.warnAfter)) {
      continue;
    }
    Alarm alarm{due && !own.inDebugger ? Urgency::Due : Urgency::Warning, rank, &wait, {}};
    // If a collective holds up the section's thread, that collective is diagnosed instead.
    for (const Waiter& waiter : graph.waitsOf[rank]) {
      if (waiter.wait->hold != Hold::None && waiter.wait->call.thread == wait.call.thread &&
          waiter.wait->age >= std::min(kSettleTime, wait.age) / 4) {
        alarm.meeting = waiter.meeting;
      }
    }
    alarms.push_back(alarm);
  }
}

// Some ranks may idle in the store while others work. If all wait there, nobody can set a key.
void checkStore(const Job& job, std::vector<Alarm>& alarms) {
  Millis granted = 0;
  bool allWait = true;
  std::optional<Alarm> longest;
  for (Rank rank = 0; rank < job.size(); ++rank) {
    const Snapshot& own = job[rank].snapshot;
    const Wait* wait =
        job[rank].isActive() && own.isHome ? regionOf(own, WaitKind::Store) : nullptr;
    granted = std::max(granted, own.inDebugger ? kNever : longestSection(own));
    allWait = allWait && job[rank].identity.worldSize == job.size() && wait != nullptr &&
              wait->counted >= std::max(own.warnAfter, longestSection(own));
    if (wait != nullptr && (!longest || wait->counted > longest->wait->counted)) {
      longest = {Urgency::Warning, rank, wait, {}};
    }
  }
  if (!longest || job[longest->rank].identity.worldSize < 2) {
    return;
  }
  if (longest->wait->isOverdue() && longest->wait->counted >= granted) {
    longest->urgency = Urgency::Due;
  }
  if (allWait || longest->urgency == Urgency::Due) {
    alarms.push_back(*longest);
  }
}

} // namespace

Alarms findAlarms(const WaitGraph& graph) {
  const std::vector<Extension> extensions = findExtensions(graph);
  Alarms alarms;
  for (size_t at = 0; at < graph.meetings.size(); ++at) {
    checkMeeting(graph, at, extensions[at], alarms);
  }
  for (Rank rank = 0; rank < graph.job.size(); ++rank) {
    if (graph.job[rank].isActive() && graph.job[rank].snapshot.isHome) {
      checkRegions(graph, rank, alarms.raised);
    }
  }
  checkStore(graph.job, alarms.raised);
  for (Alarm& alarm : alarms.raised) {
    if (alarm.meeting && extensions[*alarm.meeting].debugger &&
        alarm.wait->kind == WaitKind::Section) {
      alarm.urgency = Urgency::Warning;
      alarms.extended.push_back({alarm.rank, alarm.wait->id});
    }
  }
  return alarms;
}

std::vector<ExtendedWait> findExtendedWaits(const WaitGraph& graph) {
  const auto mayExtend = [](const Member& each) {
    return each.snapshot.inDebugger || longestSection(each.snapshot) > 0;
  };
  return std::ranges::any_of(graph.job.members, mayExtend) ? findAlarms(graph).extended
                                                           : Alarms{}.extended;
}

} // namespace watchdog

#include <algorithm>

#include "base/hash.h"
#include "diagnose/rules.h"

namespace watchdog {
namespace {

// Where a chain of waits ends.
struct Trail {
  std::vector<size_t> meetings;
  std::vector<Rank> gone;
  std::vector<Rank> elsewhere;
  std::vector<Rank> deviceBusy;
  std::vector<Rank> unknown;
  bool deviceError = false;

  bool isEmpty() const {
    return gone.empty() && elsewhere.empty() && deviceBusy.empty() && unknown.empty();
  }
};

class Tracker {
 public:
  explicit Tracker(const WaitGraph& graph)
      : graph_(graph), meetingSeen_(graph.meetings.size()), rankSeen_(graph.waitsOf.size()) {}

  // Meetings that an earlier trail has covered are not entered again.
  Trail follow(size_t origin) {
    Trail trail;
    // A rank that only just began to wait was itself the one that was late.
    const Millis longEnough = std::min(kSettleTime, graph_.meetings[origin].age() / 2);
    visit(origin, trail);
    for (size_t next = 0; next < trail.meetings.size(); ++next) {
      const Meeting& meeting = graph_.meetings[trail.meetings[next]];
      for (const Rank rank : meeting.missing) {
        followRank(rank, longEnough, trail);
      }
      for (const Rank rank : meeting.absent) {
        if (!graph_.job[rank].snapshot.hasLeft()) {
          followRank(rank, longEnough, trail);
        }
      }
      trail.unknown.insert(trail.unknown.end(), meeting.unknown.begin(), meeting.unknown.end());
      for (const size_t earlier : meeting.behind) {
        visit(earlier, trail);
      }
      if (meeting.previous) {
        visit(*meeting.previous, trail);
      }
      noteDevices(meeting, trail);
    }
    return trail;
  }

 private:
  void visit(size_t meeting, Trail& trail) {
    if (!meetingSeen_[meeting]) {
      meetingSeen_[meeting] = true;
      trail.meetings.push_back(meeting);
    }
  }

  void followRank(Rank rank, Millis longEnough, Trail& trail) {
    if (rankSeen_[rank]) {
      return;
    }
    rankSeen_[rank] = true;
    if (!graph_.job[rank].isActive()) {
      trail.gone.push_back(rank);
      return;
    }
    bool waits = false;
    for (const Waiter& waiter : graph_.waitsOf[rank]) {
      if (waiter.wait->hold != Hold::None && waiter.wait->age >= longEnough &&
          !isListener(rank, *waiter.wait)) {
        visit(waiter.meeting, trail);
        waits = true;
      }
    }
    if (!waits) {
      trail.elsewhere.push_back(rank);
    }
  }

  // A side thread that sits in a receive says nothing about why the main thread is late.
  bool isListener(Rank rank, const Wait& wait) const {
    const ThreadState* thread = graph_.job[rank].snapshot.thread(wait.call.thread);
    return wait.kind == WaitKind::Transfer && thread != nullptr && !thread->main;
  }

  static void noteDevices(const Meeting& meeting, Trail& trail) {
    trail.deviceError = trail.deviceError || (meeting.onDevice() && meeting.hasError());
    for (const Waiter& waiter : meeting.waiters) {
      if (!waiter.wait->started && !waiter.wait->connecting && meeting.behind.empty()) {
        trail.deviceBusy.push_back(waiter.rank);
      }
    }
  }

  const WaitGraph& graph_;
  std::vector<bool> meetingSeen_;
  std::vector<bool> rankSeen_;
};

bool isSetUp(const Wait& wait) {
  return wait.kind == WaitKind::Init || wait.kind == WaitKind::NewGroup || wait.connecting;
}

void blame(const WaitGraph& graph, const Trail& trail, Finding& finding) {
  const Wait& origin = graph.meetings[trail.meetings.front()].wait();
  finding.cause = Cause::Stalled;
  if (!trail.gone.empty() &&
      !(graph.meetings[trail.meetings.front()].isFromAnyRank() && !trail.elsewhere.empty())) {
    finding.cause = causeOfLeaving(graph.job[trail.gone.front()], origin.lane);
    for (const Rank rank : trail.gone) {
      if (causeOfLeaving(graph.job[rank], origin.lane) == finding.cause) {
        finding.suspects.push_back(rank);
      }
    }
  } else if (trail.isEmpty() || (trail.deviceError && !origin.connecting)) {
    finding.cause = Cause::Transport;
    finding.tainted = trail.deviceError;
  } else if (!trail.elsewhere.empty()) {
    finding.suspects = trail.elsewhere;
  } else if (!trail.deviceBusy.empty()) {
    finding.variant = Variant::DeviceBusy;
    finding.suspects = RankSet(trail.deviceBusy).list();
  } else if (origin.kind == WaitKind::Init) {
    finding.suspects = RankSet(trail.unknown).list();
  }
}

// The longest wait on the trail that nobody is missing from: the others may only be behind it.
std::optional<size_t> endOf(const WaitGraph& graph, const Trail& trail) {
  std::optional<size_t> end;
  for (const size_t at : trail.meetings) {
    const Meeting& meeting = graph.meetings[at];
    if (meeting.isUnderWay() && (!end || meeting.age() > graph.meetings[*end].age())) {
      end = at;
    }
  }
  return end;
}

Finding describeTrail(const WaitGraph& graph, const Trail& trail) {
  Finding finding;
  blame(graph, trail, finding);
  for (const size_t meeting : graph.upstream(finding.suspects, trail.meetings)) {
    graph.involve(meeting, finding);
  }
  for (const Rank rank : finding.suspects) {
    finding.involved.push_back({.rank = rank, .role = Role::Missing});
  }
  if (finding.suspects.empty()) {
    for (const Rank rank : RankSet(trail.unknown).list()) {
      finding.involved.push_back({.rank = rank, .role = Role::Bystander});
    }
    const bool blamesTransport = finding.cause == Cause::Transport;
    const auto end = blamesTransport ? endOf(graph, trail) : std::nullopt;
    const Waiter& lowest = graph.meetings[end.value_or(trail.meetings.back())].waiters.front();
    finding.stuck = *std::find_if(
        finding.involved.begin(), finding.involved.end(),
        [&](const Involved& each) { return each.wait == lowest.wait; });
  } else {
    chooseStuckCall(finding);
  }
  if (isSetUp(*finding.stuck.wait) && !isDeparture(finding.cause)) {
    finding.cause = Cause::Rendezvous;
  }
  return finding;
}

// A wait that has lasted too long.
struct Alarm {
  Urgency urgency = Urgency::Warning;
  Rank rank = kNoRank;
  const Wait* wait = nullptr;
  std::optional<size_t> meeting; // none for a section or a DataLoader
};

// What holds a meeting's clock: the longest section, or a debugger, at the end of its chain.
struct Shelter {
  Millis limit = 0;
  bool debugger = false;
};

Millis longestSection(const Snapshot& snapshot) {
  Millis longest = 0;
  for (const Wait& wait : snapshot.waits) {
    if (wait.kind == WaitKind::Section && wait.limit != kNever && !wait.isOverdue()) {
      longest = std::max(longest, wait.limit);
    }
  }
  return longest;
}

std::vector<Shelter> findShelters(const WaitGraph& graph) {
  std::vector<Shelter> shelters(graph.meetings.size());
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
      shelters[at].limit = limit;
    }
  }
  if (!debugged.empty()) {
    for (const size_t at : graph.upstream(debugged, {})) {
      shelters[at].debugger = true;
    }
  }
  return shelters;
}

// When all have arrived, the clock that counts is that of the last to do so.
bool hasJustFilled(const Meeting& meeting, const Alarm& alarm, Millis warnAfter) {
  const Wait& wait = *alarm.wait;
  const bool full = meeting.isUnderWay() && meeting.absent.empty();
  const Millis beforeVerdict = wait.torchLimit && !meeting.onDevice() ? kNever : kSettleTime;
  const Millis grace =
      std::min(wait.limit, alarm.urgency == Urgency::Due ? beforeVerdict : warnAfter);
  if (!full || meeting.hasError() || meeting.lane == nullptr || meeting.lane->members.empty()) {
    return false;
  }
  const size_t expected = wait.kind == WaitKind::Transfer ? 2 : meeting.lane->members.size();
  const auto isNew = [&](const Waiter& each) { return each.wait->age < grace; };
  // A member that is not waiting has either finished or only this moment arrived.
  return std::any_of(meeting.waiters.begin(), meeting.waiters.end(), isNew) ||
         (meeting.waiters.size() < expected && wait.counted < wait.limit + kSettleTime &&
          wait.counted >= wait.limit);
}

// Gloo's timeout is for one message, so each member that arrives may start its clock again.
Millis sinceLastMessage(const WaitGraph& graph, const Meeting& meeting) {
  const Wait& wait = meeting.wait();
  if (wait.kind != WaitKind::Collective || meeting.onDevice() || meeting.lane == nullptr ||
      meeting.hasError()) {
    return kNever;
  }
  if (meeting.isUnderWay() && meeting.absent.empty() && wait.call.signature.bytes > kLargeBytes) {
    return 0; // it takes many messages, and we cannot see them
  }
  Millis least = kNever;
  auto waiter = meeting.waiters.begin();
  for (const Rank rank : meeting.lane->members.list()) {
    while (waiter != meeting.waiters.end() && waiter->rank < rank) {
      ++waiter;
    }
    const LaneState* lane = graph.job[rank].snapshot.lane(wait.lane);
    if (waiter != meeting.waiters.end() && waiter->rank == rank) {
      least = std::min(least, waiter->wait->age);
    } else if (lane != nullptr && lane->issued >= wait.call.slot && graph.job[rank].isActive()) {
      least = std::min(least, lane->issuedAgo); // it has done its part and gone on
    }
  }
  return least;
}

void checkMeeting(
    const WaitGraph& graph,
    size_t at,
    Shelter shelter,
    std::vector<Alarm>& alarms,
    Diagnosis& diagnosis) {
  const Meeting& meeting = graph.meetings[at];
  const bool foreign = meeting.lane != nullptr && meeting.lane->members.empty();
  std::optional<Alarm> worst;
  std::optional<Millis> quietFor;
  const auto glooMayGoOn = [&](const Wait& wait) {
    if (!wait.torchLimit || wait.counted / (std::ssize(graph.job.members) + 1) >= wait.limit) {
      return false;
    }
    quietFor = quietFor ? quietFor : sinceLastMessage(graph, meeting);
    return *quietFor < wait.limit;
  };
  for (const auto& [rank, wait, _] : meeting.waiters) {
    const Snapshot& own = graph.job[rank].snapshot;
    const bool excused = wait->error.empty() && (shelter.debugger || shelter.limit > wait->limit);
    if (excused) {
      diagnosis.excused.emplace_back(rank, wait->id);
    }
    const bool unawaited = wait->kind == WaitKind::Transfer && wait->hold == Hold::None;
    const bool isLong = shelter.debugger
                            ? wait->age >= std::min(own.warnAfter, wait->limit)
                            : wait->counted >= own.warnAfter && !unawaited &&
                                  std::max(shelter.limit, longestSection(own)) <= own.warnAfter;
    const bool due = !excused && !foreign && wait->isOverdue() && !glooMayGoOn(*wait);
    if ((due || isLong) && (!worst || (due && worst->urgency != Urgency::Due))) {
      worst = {due ? Urgency::Due : Urgency::Warning, rank, wait, at};
    }
  }
  if (worst && !hasJustFilled(meeting, *worst, graph.job[worst->rank].snapshot.warnAfter)) {
    alarms.push_back(*worst);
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
    // A section that is held up by a call is not to blame itself.
    for (const Waiter& waiter : graph.waitsOf[rank]) {
      if (waiter.wait->hold != Hold::None && waiter.wait->call.thread == wait.call.thread &&
          waiter.wait->age >= std::min(kSettleTime, wait.age) / 4) {
        alarm.meeting = waiter.meeting;
      }
    }
    alarms.push_back(alarm);
  }
}

// All ranks that have been in a region like the alarm's for nearly as long are suspects alike.
Finding describeRegion(const WaitGraph& graph, const Alarm& alarm) {
  Finding finding{.cause = Cause::Stalled};
  for (Rank rank = 0; rank < graph.job.size(); ++rank) {
    const auto& waits = graph.job[rank].snapshot.waits;
    const auto like = std::find_if(waits.begin(), waits.end(), [&](const Wait& each) {
      return each.kind == alarm.wait->kind && each.name == alarm.wait->name &&
             each.counted >= alarm.wait->counted / 2;
    });
    const auto holds = [](const Waiter& each) { return each.wait->hold != Hold::None; };
    const bool waitsForOthers =
        std::any_of(graph.waitsOf[rank].begin(), graph.waitsOf[rank].end(), holds);
    if (like != waits.end() && graph.job[rank].isActive() &&
        (rank == alarm.rank || !waitsForOthers)) {
      finding.suspects.push_back(rank);
      finding.involved.push_back({.rank = rank, .role = Role::Missing, .wait = &*like});
    }
  }
  for (const size_t meeting : graph.upstream(finding.suspects, {})) {
    graph.involve(meeting, finding);
  }
  chooseStuckCall(finding);
  return finding;
}

// A long wait for ranks that are busy with calls of their own says nothing about the transport.
bool endsInStuckCall(const WaitGraph& graph, const Trail& trail, Urgency urgency) {
  constexpr Millis kLongestReprieve = 5 * kSettleTime;
  const auto end = endOf(graph, trail);
  const Meeting& origin = graph.meetings[trail.meetings.front()];
  const Millis enough =
      std::min(origin.age() / 2, urgency == Urgency::Due ? kLongestReprieve : kNever);
  return end && (graph.meetings[*end].age() >= enough || origin.hasError());
}

std::optional<Finding> explainAlarms(const WaitGraph& graph, const std::vector<Alarm>& alarms) {
  Tracker tracker(graph);
  std::optional<Trail> endless; // nobody is at its end: a cycle, or the transport
  for (const Alarm& alarm : alarms) {
    if (!alarm.meeting) {
      return describeRegion(graph, alarm);
    }
    Trail trail = tracker.follow(*alarm.meeting);
    if (!trail.isEmpty()) {
      return describeTrail(graph, trail);
    }
    if (!endless) {
      endless = std::move(trail);
    }
  }
  std::optional<Finding> cycle = endless->deviceError ? std::nullopt : findUnprovenCycle(graph);
  if (cycle) {
    return cycle;
  }
  if (!endless->deviceError && !endsInStuckCall(graph, *endless, alarms.front().urgency)) {
    return std::nullopt; // a cycle that has yet to settle, or a call that may only be slow
  }
  return describeTrail(graph, *endless);
}

} // namespace

std::optional<Finding> findOverdue(const WaitGraph& graph, Diagnosis& diagnosis) {
  const std::vector<Shelter> shelters = findShelters(graph);
  std::vector<Alarm> alarms;
  for (size_t at = 0; at < graph.meetings.size(); ++at) {
    checkMeeting(graph, at, shelters[at], alarms, diagnosis);
  }
  for (Rank rank = 0; rank < graph.job.size(); ++rank) {
    if (graph.job[rank].isActive()) {
      checkRegions(graph, rank, alarms);
    }
  }
  for (Alarm& alarm : alarms) {
    if (alarm.meeting && shelters[*alarm.meeting].debugger &&
        alarm.wait->kind == WaitKind::Section) {
      alarm.urgency = Urgency::Warning;
      diagnosis.excused.emplace_back(alarm.rank, alarm.wait->id);
    }
  }
  if (alarms.empty()) {
    return std::nullopt;
  }
  std::stable_sort(alarms.begin(), alarms.end(), [](const Alarm& one, const Alarm& other) {
    return std::tie(one.urgency, one.wait->age) > std::tie(other.urgency, other.wait->age);
  });
  const Alarm first = alarms.front();
  std::erase_if(alarms, [&](const Alarm& each) { return each.urgency != first.urgency; });
  std::optional<Finding> finding = explainAlarms(graph, alarms);
  if (finding) {
    finding->urgency = first.urgency;
    finding->trigger = {.rank = first.rank, .wait = first.wait};
    // Not the oldest wait: which one that is changes with the order in which reports arrive.
    const Involved& anchor =
        finding->stuck.wait != nullptr ? finding->stuck : finding->involved.front();
    finding->key = mix(mix(static_cast<uint64_t>(finding->cause), anchor.rank), anchor.wait->id);
  }
  return finding;
}

} // namespace watchdog

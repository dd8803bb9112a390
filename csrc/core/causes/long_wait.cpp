#include <algorithm>

#include "core/base/hash.h"
#include "core/causes/rules.h"
#include "core/diagnose/alarms.h"
#include "core/diagnose/follow_up.h"

namespace watchdog {
namespace {

// A Chain holds calls that wait for each other, and the ranks that they all finally wait for.
struct Chain {
  std::vector<size_t> meetings;
  std::vector<Rank> gone;
  std::vector<Rank> elsewhere;
  std::vector<Rank> deviceBusy;
  std::vector<Rank> unknown;
  bool deviceError = false;

  void append(const Chain& other) {
    meetings.insert(meetings.end(), other.meetings.begin(), other.meetings.end());
    for (const auto ranks :
         {&Chain::gone, &Chain::elsewhere, &Chain::deviceBusy, &Chain::unknown}) {
      (this->*ranks).insert((this->*ranks).end(), (other.*ranks).begin(), (other.*ranks).end());
    }
  }
  bool isEmpty() const {
    return gone.empty() && elsewhere.empty() && deviceBusy.empty() && unknown.empty();
  }
};

// In a CUDA graph, the end of a call that needs all members shows only once the next call starts.
// Until then the GPU may be in the call, or in the work that follows it.
bool mayHaveEndedUnseen(const Meeting& meeting, const Wait& wait) {
  return wait.replayed && wait.started && wait.kind == WaitKind::Collective && !meeting.partial;
}

// Follows a long wait from rank to rank, to the ranks that wait for nobody.
class ChainFollower {
 public:
  explicit ChainFollower(const WaitGraph& graph)
      : graph_(graph), meetingSeen_(graph.meetings.size()), rankSeen_(graph.waitsOf.size()) {}

  // Follows who waits for whom from this call on, skipping calls that an earlier search covered.
  Chain follow(size_t origin) {
    Chain chain;
    // A missing rank whose own wait is younger than this was itself late, so it gets the blame.
    const Millis longEnough = std::min(kSettleTime, graph_.meetings[origin].age() / 2);
    visit(origin, chain);
    for (size_t next = 0; next < chain.meetings.size(); ++next) {
      const Meeting& meeting = graph_.meetings[chain.meetings[next]];
      for (const Rank rank : meeting.missing) {
        followRank(rank, longEnough, chain);
      }
      for (const Rank rank : meeting.absent) {
        if (!graph_.job[rank].snapshot.hasLeft()) {
          followRank(rank, longEnough, chain);
        }
      }
      chain.unknown.insert(chain.unknown.end(), meeting.unknown.begin(), meeting.unknown.end());
      for (const size_t earlier : meeting.behind) {
        visit(earlier, chain);
      }
      if (meeting.previous) {
        visit(*meeting.previous, chain);
      }
      noteDevices(meeting, chain);
      followLaterReplayed(meeting, chain);
    }
    return chain;
  }

 private:
  void visit(size_t meeting, Chain& chain) {
    if (!meetingSeen_[meeting]) {
      meetingSeen_[meeting] = true;
      chain.meetings.push_back(meeting);
    }
  }

  // A call in a CUDA graph may have ended without our seeing it. The GPU may then be stuck in the
  // graph's call on another group, so those calls are followed too.
  void followLaterReplayed(const Meeting& meeting, Chain& chain) {
    for (const Waiter& waiter : meeting.waiters) {
      if (meeting.isUnderWay() && mayHaveEndedUnseen(meeting, *waiter.wait)) {
        for (const Waiter& other : graph_.waitsOf[waiter.rank]) {
          if (other.wait->replayed && other.wait->started) {
            visit(other.meeting, chain);
          }
        }
      }
    }
  }

  void followRank(Rank rank, Millis longEnough, Chain& chain) {
    if (rankSeen_[rank]) {
      return;
    }
    rankSeen_[rank] = true;
    if (!graph_.job[rank].isActive()) {
      chain.gone.push_back(rank);
      return;
    }
    bool waits = false;
    for (const Waiter& waiter : graph_.waitsOf[rank]) {
      if (waiter.wait->hold != Hold::None && waiter.wait->age >= longEnough &&
          !isListener(rank, *waiter.wait)) {
        visit(waiter.meeting, chain);
        waits = true;
      }
    }
    if (!waits) {
      chain.elsewhere.push_back(rank);
    }
  }

  // Says whether this is a side thread's receive, which does not explain why the rank is late.
  bool isListener(Rank rank, const Wait& wait) const {
    const ThreadState* thread = graph_.job[rank].snapshot.thread(wait.call.thread);
    return wait.kind == WaitKind::Transfer && thread != nullptr && !thread->main;
  }

  static void noteDevices(const Meeting& meeting, Chain& chain) {
    chain.deviceError =
        chain.deviceError || (meeting.lacks(Trait::NoticesLostPeer) && meeting.hasError());
    for (const Waiter& waiter : meeting.waiters) {
      const bool isBusy = waiter.wait->started
                              ? mayHaveEndedUnseen(meeting, *waiter.wait) && hasEndedOnSome(meeting)
                              : !waiter.wait->connecting;
      if (isBusy && meeting.behind.empty()) {
        chain.deviceBusy.push_back(waiter.rank);
      }
    }
  }

  static bool hasEndedOnSome(const Meeting& meeting) {
    return meeting.exact && meeting.isUnderWay() &&
           meeting.waiters.size() + meeting.absent.size() < meeting.members().size();
  }

  const WaitGraph& graph_;
  std::vector<bool> meetingSeen_;
  std::vector<bool> rankSeen_;
};

bool isSetUp(const Wait& wait) {
  return wait.kind == WaitKind::Init || wait.kind == WaitKind::NewGroup || wait.connecting;
}

// Returns the ranks that left no dump or log, where nothing else explains a wait for them.
std::vector<Rank> silentAtEnd(const WaitGraph& graph, const Chain& chain) {
  std::vector<Rank> first;
  std::vector<Rank> queued; // These are needed only by a call that is queued behind another.
  for (const size_t at : chain.meetings) {
    const Meeting& meeting = graph.meetings[at];
    const bool isFirst = meeting.behind.empty() && !meeting.previous;
    std::ranges::copy_if(
        meeting.unknown, std::back_inserter(isFirst ? first : queued), [&](Rank rank) {
          return meeting.missing.empty() && graph.job.offlineEvidence->silent.contains(rank);
        });
  }
  return RankSet(first.empty() ? queued : first).list();
}

void blame(const WaitGraph& graph, const Chain& chain, Finding& finding) {
  const Wait& origin = graph.meetings[chain.meetings.front()].wait();
  finding.cause = Cause::Stalled;
  if (!chain.gone.empty() &&
      !(graph.meetings[chain.meetings.front()].isFromAnyRank() && !chain.elsewhere.empty())) {
    finding.cause = causeOfLeaving(graph.job[chain.gone.front()], origin.lane);
    std::ranges::copy_if(chain.gone, std::back_inserter(finding.suspects), [&](Rank rank) {
      return causeOfLeaving(graph.job[rank], origin.lane) == finding.cause;
    });
  } else if (chain.isEmpty() || (chain.deviceError && !origin.connecting)) {
    finding.cause = Cause::Transport;
    finding.tainted = chain.deviceError;
  } else if (!chain.elsewhere.empty()) {
    finding.suspects = chain.elsewhere;
    const auto hasStopped = [&](Rank rank) {
      return graph.job.offlineEvidence && graph.job.offlineEvidence->deviceStopped.contains(rank);
    };
    if (std::ranges::all_of(chain.elsewhere, hasStopped)) {
      finding.variant = Variant::DeviceStopped;
    }
  } else if (!chain.deviceBusy.empty()) {
    finding.variant = Variant::DeviceBusy;
    finding.suspects = RankSet(chain.deviceBusy).list();
  } else if (graph.job.offlineEvidence) {
    finding.suspects = silentAtEnd(graph, chain);
  } else if (origin.kind == WaitKind::Init) {
    finding.suspects = RankSet(chain.unknown).list();
  }
}

// Returns the oldest call that all its members have made. Others may only be queued behind it.
std::optional<size_t> endOf(const WaitGraph& graph, const Chain& chain) {
  std::optional<size_t> end;
  for (const size_t at : chain.meetings) {
    const Meeting& meeting = graph.meetings[at];
    if (meeting.isUnderWay() && (!end || meeting.age() > graph.meetings[*end].age())) {
      end = at;
    }
  }
  return end;
}

// Returns the ranks that passed a list of tensors to the stuck collective, if others passed one
// tensor. The backend may complete such a mix, so it is blamed only once the call hangs.
std::vector<Rank> ranksWithOtherForm(const Finding& finding) {
  std::vector<Rank> withList;
  bool someHaveNone = false;
  for (const Involved& each : finding.involved) {
    if (each.waitsIn(WaitKind::Collective) && each.lane == finding.stuck.lane &&
        each.call->slot == finding.stuck.call->slot) {
      someHaveNone = someHaveNone || !each.wait->runsByRank;
      if (each.wait->runsByRank) {
        withList.push_back(each.rank);
      }
    }
  }
  return someHaveNone ? withList : std::vector<Rank>{};
}

// All members are in matching calls, which looks like a network fault. This blames the program
// instead, if it has made one of the mistakes that look the same.
void blameProgram(const Job& job, Finding& finding) {
  if (auto withList = ranksWithOtherForm(finding); !withList.empty()) {
    finding.cause = Cause::Mismatch;
    finding.variant = Variant::ListForm;
    finding.suspects = std::move(withList);
    finding.tainted = true;
  } else if (droppedOtherEnd(job, finding.stuck) != nullptr) {
    const Rank peer = finding.stuck.call->signature.peer;
    finding.cause = Cause::Stalled;
    finding.variant = Variant::DroppedHandle;
    finding.suspects = {peer};
    finding.involve({peer}, Role::Bystander);
  } else if (!findConflictingLists(job, finding).empty()) {
    finding.cause = Cause::Rendezvous;
    finding.variant = Variant::GroupMembers;
  }
}

Finding describeChain(const WaitGraph& graph, const Chain& chain) {
  Finding finding;
  blame(graph, chain, finding);
  graph.involve(graph.upstream(finding.suspects, chain.meetings), finding);
  finding.involve(finding.suspects, Role::Missing);
  // A rank that waits in an unrelated communicator stays a suspect only if all suspects do.
  const auto waitsOutside = [&](Rank rank) {
    return outsideWaitOf(graph.job[rank].snapshot) != nullptr;
  };
  if (finding.cause == Cause::Stalled && !std::ranges::all_of(finding.suspects, waitsOutside)) {
    std::erase_if(finding.suspects, waitsOutside);
  }
  if (finding.suspects.empty()) {
    finding.involve(RankSet(chain.unknown).list(), Role::Bystander);
    const bool blamesTransport = finding.cause == Cause::Transport;
    const auto end = blamesTransport ? endOf(graph, chain) : std::nullopt;
    const Waiter& lowest = graph.meetings[end.value_or(chain.meetings.back())].waiters.front();
    finding.stuck = *std::ranges::find(finding.involved, lowest.wait, &Involved::wait);
  } else {
    chooseStuckCall(finding);
  }
  if (finding.cause == Cause::Transport && !finding.tainted) {
    blameProgram(graph.job, finding);
  }
  if (isSetUp(*finding.stuck.wait) && !isDeparture(finding.cause)) {
    finding.cause = Cause::Rendezvous;
  }
  return finding;
}

// Diagnoses a section, a DataLoader fetch or a store wait that has lasted too long. Other ranks
// that have been in the same kind of wait for at least half as long are suspects too.
Finding describeRegion(const WaitGraph& graph, const Alarm& alarm) {
  Finding finding{.cause = Cause::Stalled};
  for (Rank rank = 0; rank < graph.job.size(); ++rank) {
    const Wait* like = findFirst(graph.job[rank].snapshot.waits, [&](const Wait& each) {
      return each.kind == alarm.wait->kind &&
             (each.kind == WaitKind::Store || each.name == alarm.wait->name) &&
             each.counted >= alarm.wait->counted / 2;
    });
    const auto holds = [](const Waiter& each) { return each.wait->hold != Hold::None; };
    const bool waitsForOthers = std::ranges::any_of(graph.waitsOf[rank], holds);
    if (like != nullptr && graph.job[rank].isActive() && (rank == alarm.rank || !waitsForOthers)) {
      finding.suspects.push_back(rank);
      finding.involved.push_back({.rank = rank, .role = Role::Missing, .wait = like});
    }
  }
  graph.involve(graph.upstream(finding.suspects, {}), finding);
  chooseStuckCall(finding);
  return finding;
}

// Says whether the call that all others wait behind is itself old, so the network may be at fault.
// If it is young, its ranks are just busy with short calls of their own.
bool endsInStuckCall(const WaitGraph& graph, const Chain& chain, Urgency urgency) {
  const auto end = endOf(graph, chain);
  const Meeting& origin = graph.meetings[chain.meetings.front()];
  const Millis enough =
      std::min(origin.age() / 2, urgency == Urgency::Due ? kLongSettleTime : kNever);
  return end && (graph.meetings[*end].age() >= enough || origin.hasError());
}

// Notes which overdue wait the finding explains, because that decides which ranks raise.
Finding triggeredBy(const Alarm& alarm, Finding finding) {
  finding.trigger = {.rank = alarm.rank, .wait = alarm.wait};
  return finding;
}

std::optional<Finding> explainAlarms(const WaitGraph& graph, const std::vector<Alarm>& alarms) {
  ChainFollower follower(graph);
  std::optional<Chain> endless; // These waits lead to no missing rank: a cycle or a network fault.
  for (const Alarm& alarm : alarms) {
    if (!alarm.meeting) {
      return triggeredBy(alarm, describeRegion(graph, alarm));
    }
    Chain chain = follower.follow(*alarm.meeting);
    if (!chain.isEmpty()) {
      // Dumps and logs are diagnosed only once, so the other overdue waits join this finding.
      for (const Alarm& other : graph.job.offlineEvidence ? alarms : std::vector<Alarm>{}) {
        chain.append(other.meeting ? follower.follow(*other.meeting) : Chain{});
      }
      return triggeredBy(alarm, describeChain(graph, chain));
    }
    if (!endless) {
      endless = std::move(chain);
    }
  }
  std::optional<Finding> cycle = endless->deviceError ? std::nullopt : findUnprovenCycle(graph);
  if (cycle) {
    return triggeredBy(alarms.front(), std::move(*cycle));
  }
  if (!endless->deviceError && !endsInStuckCall(graph, *endless, alarms.front().urgency)) {
    return std::nullopt; // The cycle is too young to be sure of, or the call may only be slow.
  }
  return triggeredBy(alarms.front(), describeChain(graph, *endless));
}

// Background threads may wait in receives from each other all day, while the main threads work.
bool passesABusyRank(const Job& job, const Finding& finding) {
  const auto isBusy = [](const ThreadState& thread) {
    return thread.main && thread.mayCall && thread.activity != Activity::OnLock;
  };
  return std::ranges::any_of(finding.cycle, [&](const Involved& link) {
    return std::ranges::any_of(job[link.rank].snapshot.threads, isBusy);
  });
}

std::optional<Finding> findOverdue(const WaitGraph& graph) {
  std::vector<Alarm> alarms = findAlarms(graph).raised;
  if (alarms.empty()) {
    return std::nullopt;
  }
  std::ranges::stable_sort(alarms, [](const Alarm& one, const Alarm& other) {
    return std::tie(one.urgency, one.wait->age) > std::tie(other.urgency, other.wait->age);
  });
  const Alarm first = alarms.front();
  std::erase_if(alarms, [&](const Alarm& each) { return each.urgency != first.urgency; });
  std::optional<Finding> finding = explainAlarms(graph, alarms);
  if (finding) {
    finding->urgency = first.urgency;
    // The key must stay the same while the hang lasts. It is not taken from the oldest wait,
    // because which wait seems oldest changes with the order of the heartbeats.
    const Involved& anchor =
        finding->stuck.wait != nullptr ? finding->stuck : finding->involved.front();
    finding->key = mix(mix(static_cast<uint64_t>(finding->cause), anchor.rank), anchor.wait->id);
  }
  return finding;
}

} // namespace

std::optional<Finding> followWait(const WaitGraph& graph, const Waiter& waiter) {
  const Chain chain = ChainFollower(graph).follow(waiter.meeting);
  std::optional<Finding> finding = chain.isEmpty() ? findUnprovenCycle(graph) : std::nullopt;
  if (!finding && (!chain.isEmpty() || endsInStuckCall(graph, chain, Urgency::Due))) {
    finding = describeChain(graph, chain);
  }
  return finding;
}

std::optional<Finding> findLongWait(const WaitGraph& graph) {
  std::optional<Finding> overdue = findOverdue(graph);
  if (auto unchecked =
          !overdue || overdue->urgency < Urgency::Due ? findUncheckedCall(graph) : std::nullopt) {
    return unchecked;
  }
  if (overdue) {
    return overdue;
  }
  std::optional<Finding> cycle = findUnprovenCycle(graph);
  return cycle && !passesABusyRank(graph.job, *cycle) ? std::move(cycle) : std::nullopt;
}

} // namespace watchdog

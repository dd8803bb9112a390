#include <algorithm>
#include <functional>

#include "core/base/hash.h"
#include "core/causes/rules.h"

namespace watchdog {
namespace {

using EdgeIndex = uint32_t;
constexpr EdgeIndex kNoEdge = UINT32_MAX;

// An edge says that one node needs another. Each links to the previous edges of its two nodes,
// because two vectors for each node would take most of the search's time in a large job.
struct Edge {
  uint32_t from = 0;
  uint32_t to = 0;
  EdgeIndex previousNeed = kNoEdge;
  EdgeIndex previousNeededBy = kNoEdge;
};

// A node stands for a call, a thread or a rank. All start out stuck, and a node is freed once what
// it needs is free. Whatever stays stuck is in a cycle, or waits for one.
struct Node {
  EdgeIndex lastNeed = kNoEdge;
  EdgeIndex lastNeededBy = kNoEdge;
  uint32_t stuckNeeds = 0;
  bool freedByOne = false; // One free node among those that it needs is enough to free this one.
  bool stuck = true;
  // This is set if the node links a thread to a call that blocks it.
  const Waiter* waiter = nullptr;
};

// Returns the time that the wait had left until its timeout when the coordinator asked. Ranks take
// unequally long to answer, so that time is added back.
Millis timeLeftOf(const Snapshot& own, const Wait& wait) {
  return wait.groupTimeout - wait.counted + own.answerTime;
}

// Horizon holds the longest timeout, and the most time left, among the waits of a deadlock. A wait
// that times out sooner may be caught, which would break the cycle.
struct Horizon {
  Millis timeout = 0;
  Millis timeLeft = 0;

  void extendTo(const Job& job, const Waiter& waiter) {
    timeout = std::max(timeout, waiter.wait->groupTimeout);
    timeLeft = std::max(timeLeft, timeLeftOf(job[waiter.rank].snapshot, *waiter.wait));
  }
  // Says whether the waiter may time out before the deadlock's other waits. `isHandled` means that
  // a `try` or a callback is known to handle its timeout.
  bool outlasts(const Job& job, const Waiter& waiter, bool isHandled) const {
    const Wait& wait = *waiter.wait;
    const Millis headStart = timeLeft - timeLeftOf(job[waiter.rank].snapshot, wait);
    return wait.groupTimeout < timeout || (isHandled && wait.torchLimit && headStart > kAgeError);
  }
  bool operator==(const Horizon&) const = default;
};

// Finds the waits that only other stuck waits could end.
class CycleSearch {
 public:
  // With `proof`, only waits that are sure to stay blocked count as stuck. That rules out one whose
  // timeout can be caught, and comes before the latest of the deadlock, which `horizon` holds.
  CycleSearch(const WaitGraph& graph, bool proof, Horizon horizon)
      : graph_(graph), proof_(proof), horizon_(horizon) {
    nodes_.resize(graph.meetings.size() + graph.waitsOf.size());
    for (size_t at = 0; at < graph.meetings.size(); ++at) {
      addMeeting(at);
    }
    for (Rank rank = 0; rank < graph.job.size(); ++rank) {
      addRank(rank);
    }
    spreadFreedom();
  }

  // Returns the waits of one cycle in order, or nothing.
  std::vector<Waiter> cycle() const {
    size_t at = 0;
    while (at < graph_.meetings.size() && !nodes_[at].stuck) {
      ++at;
    }
    if (at == graph_.meetings.size()) {
      return {};
    }
    std::vector<size_t> path;
    std::vector<bool> onPath(nodes_.size());
    for (; !onPath[at]; at = firstStuckNeed(at)) {
      onPath[at] = true;
      path.push_back(at);
    }
    path.erase(path.begin(), std::find(path.begin(), path.end(), at));
    std::vector<Waiter> waits;
    for (size_t step = 0; step < path.size(); ++step) {
      const size_t next = path[(step + 1) % path.size()];
      if (const Waiter* waiter = nodes_[path[step]].waiter) {
        waits.push_back(*waiter);
      } else if (path[step] < graph_.meetings.size() && next < graph_.meetings.size()) {
        waits.push_back(queuedBehind(path[step], next));
      }
    }
    return waits;
  }

 private:
  size_t nodeOf(Rank rank) const {
    return graph_.meetings.size() + rank;
  }

  void addEdge(size_t from, size_t to) {
    edges_.push_back(
        {static_cast<uint32_t>(from), static_cast<uint32_t>(to), nodes_[from].lastNeed,
         nodes_[to].lastNeededBy});
    nodes_[from].lastNeed = nodes_[to].lastNeededBy = static_cast<EdgeIndex>(edges_.size() - 1);
    ++nodes_[from].stuckNeeds;
  }

  // Returns the first stuck node that `node` needs. Every stuck node needs one.
  size_t firstStuckNeed(size_t node) const {
    size_t first = node;
    for (EdgeIndex at = nodes_[node].lastNeed; at != kNoEdge; at = edges_[at].previousNeed) {
      first = nodes_[edges_[at].to].stuck ? edges_[at].to : first;
    }
    return first;
  }

  size_t addNode(size_t neededBy) {
    nodes_.emplace_back();
    addEdge(neededBy, nodes_.size() - 1);
    return nodes_.size() - 1;
  }

  void addMeeting(size_t at) {
    const Meeting& meeting = graph_.meetings[at];
    nodes_[at].freedByOne = meeting.isFromAnyRank() || (meeting.partial && proof_);
    if ((proof_ && !meeting.firm) || (nodes_[at].freedByOne && !meeting.unknown.empty())) {
      return;
    }
    for (const Rank rank : meeting.missing) {
      addEdge(at, nodeOf(rank));
    }
    for (const size_t earlier : meeting.behind) {
      addEdge(at, earlier);
    }
  }

  // A rank is free once any of its threads is, and a thread once all the calls it waits for are.
  void addRank(Rank rank) {
    nodes_[nodeOf(rank)].freedByOne = true;
    if (const Snapshot& own = graph_.job[rank].snapshot;
        proof_ && (own.othersMayCall || own.waitsOutside())) {
      return;
    }
    std::map<uint32_t, size_t> threads;
    for (const Waiter& waiter : graph_.waitsOf[rank]) {
      const Wait& wait = *waiter.wait;
      if (wait.hold == Hold::None) {
        continue;
      }
      const auto [thread, isNew] = threads.try_emplace(wait.call.thread);
      if (isNew) {
        thread->second = addNode(nodeOf(rank));
      }
      const bool givesUp =
          wait.timed || (wait.catchable && horizon_.outlasts(graph_.job, waiter, wait.hasHandler));
      if (!proof_ || (wait.hold == Hold::Certain && !givesUp)) {
        const size_t link = addNode(thread->second);
        nodes_[link].waiter = &waiter;
        addEdge(link, waiter.meeting);
      }
    }
    // A future's callback counts as a thread that may make a call once its call ends or times out.
    for (const Waiter& waiter : graph_.waitsOf[rank]) {
      if (proof_ && !threads.empty() && waiter.wait->hasFuture) {
        const size_t callback = addNode(nodeOf(rank));
        if (!horizon_.outlasts(graph_.job, waiter, true)) {
          addEdge(callback, waiter.meeting);
        }
      }
    }
  }

  void spreadFreedom() {
    std::vector<size_t> freed;
    const auto setFree = [&](size_t at) {
      nodes_[at].stuck = false;
      freed.push_back(at);
    };
    for (size_t at = 0; at < nodes_.size(); ++at) {
      if (nodes_[at].lastNeed == kNoEdge) {
        setFree(at);
      }
    }
    while (!freed.empty()) {
      const size_t at = freed.back();
      freed.pop_back();
      for (EdgeIndex edge = nodes_[at].lastNeededBy; edge != kNoEdge;
           edge = edges_[edge].previousNeededBy) {
        const size_t other = edges_[edge].from;
        Node& node = nodes_[other];
        if (node.stuck && (node.freedByOne || --node.stuckNeeds == 0)) {
          setFree(other);
        }
      }
    }
  }

  // Returns the rank's wait in the call `earlier`, behind which its call `later` is queued.
  Waiter queuedBehind(size_t later, size_t earlier) const {
    for (const Waiter& queued : graph_.meetings[later].waiters) {
      for (const Waiter& other : graph_.waitsOf[queued.rank]) {
        if (other.wait->id == queued.wait->behind && other.meeting == earlier) {
          return other;
        }
      }
    }
    return graph_.meetings[earlier].waiters.front();
  }

  const WaitGraph& graph_;
  bool proof_;
  Horizon horizon_;
  std::vector<Node> nodes_;
  std::vector<Edge> edges_;
};

std::vector<size_t> meetingsHeldUpBy(const WaitGraph& graph, const std::vector<Waiter>& cycle) {
  std::vector<size_t> meetings(cycle.size());
  std::ranges::transform(cycle, meetings.begin(), std::mem_fn(&Waiter::meeting));
  return graph.upstream({}, meetings);
}

std::vector<Waiter> searchForCycle(const WaitGraph& graph, bool proof) {
  for (Horizon horizon; !graph.meetings.empty();) {
    std::vector<Waiter> cycle = CycleSearch(graph, proof, horizon).cycle();
    if (!proof || cycle.empty()) {
      return cycle;
    }
    const Horizon before = horizon;
    for (const size_t meeting : meetingsHeldUpBy(graph, cycle)) {
      for (const Waiter& waiter : graph.meetings[meeting].waiters) {
        horizon.extendTo(graph.job, waiter);
      }
    }
    if (horizon == before) {
      return cycle;
    }
  }
  return {};
}

std::optional<Finding> findCycle(const WaitGraph& graph, bool proof) {
  std::vector<Waiter> cycle = searchForCycle(graph, proof);
  if (cycle.empty()) {
    return std::nullopt;
  }
  std::ranges::rotate(cycle, std::ranges::min_element(cycle, {}, &Waiter::rank));
  Finding finding{.cause = Cause::Deadlock, .urgency = Urgency::Proof};
  for (size_t step = 0; step < cycle.size(); ++step) {
    const auto& [rank, wait, meeting] = cycle[step];
    const auto next =
        std::make_shared<const RankSet>(std::vector{cycle[(step + 1) % cycle.size()].rank});
    finding.cycle.push_back({rank, Role::Waiter, wait, &wait->call, wait->lane, next});
    finding.key = mix(mix(finding.key, rank), wait->id);
  }
  graph.involve(meetingsHeldUpBy(graph, cycle), finding);
  finding.stuck = finding.cycle.front();
  return finding;
}

// new_group may return even though the ranks gave it different members. Each rank then waits in
// what it takes for the same group, and the order of their calls is not to blame.
void blameGroupMembers(const Job& job, Finding& finding) {
  for (const Involved& each : finding.involved) {
    const LaneState* lane = job[each.rank].snapshot.lane(each.lane);
    if (lane == nullptr || lane->met || !each.waitsFor || each.waitsFor->empty()) {
      continue;
    }
    const auto& formed = job[each.waitsFor->lowest()].snapshot.formed;
    const auto differs = [&](const FormedGroup& group) {
      return group.name == lane->group && !(group.members == lane->members);
    };
    const bool isLowest = finding.cause == Cause::Deadlock || each.rank < finding.stuck.rank;
    if (isLowest && std::ranges::any_of(formed, differs)) {
      finding.cause = Cause::Rendezvous;
      finding.variant = Variant::GroupMembers;
      finding.stuck = each;
    }
  }
}

} // namespace

std::optional<Finding> findDeadlock(const WaitGraph& graph) {
  std::optional<Finding> finding = findCycle(graph, true);
  if (finding) {
    blameGroupMembers(graph.job, *finding);
  }
  return finding;
}

std::optional<Finding> findUnprovenCycle(const WaitGraph& graph) {
  std::optional<Finding> finding = findCycle(graph, false);
  if (!finding) {
    return std::nullopt;
  }
  if (std::ranges::any_of(
          finding->cycle, [](auto& link) { return link.wait->age < kSettleTime; })) {
    return std::nullopt; // Healthy threads often wait for each other for a moment.
  }
  // Until the ranks have sent their stacks, a host may seem blocked while only ahead of its GPU.
  const bool inspected = !graph.job[finding->stuck.rank].snapshot.threads.empty();
  finding->urgency = inspected ? Urgency::Warning : Urgency::Suspicion;
  finding->variant = Variant::Unproven;
  return finding;
}

} // namespace watchdog

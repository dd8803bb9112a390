#include <algorithm>

#include "core/base/hash.h"
#include "core/causes/rules.h"

namespace watchdog {
namespace {

Finding contradiction(const WaitGraph& graph, size_t meeting, Variant variant) {
  Finding finding{
      .cause = Cause::Rendezvous,
      .variant = variant,
      .urgency = Urgency::Proof,
      .key = mixText(static_cast<uint64_t>(variant), graph.meetings[meeting].wait().name)};
  graph.involve(meeting, finding);
  chooseStuckCall(finding);
  return finding;
}

std::optional<Finding> atInit(const WaitGraph& graph, size_t meeting) {
  std::vector<Rank> twins;
  std::map<Rank, std::vector<Rank>> byWorldSize;
  for (Rank rank = 0; rank < graph.job.size(); ++rank) {
    const Member& member = graph.job[rank];
    if (member.isActive()) {
      byWorldSize[member.identity.worldSize].push_back(rank);
      if (member.twin) {
        twins.push_back(rank);
      }
    }
  }
  if (!twins.empty()) {
    Finding finding = contradiction(graph, meeting, Variant::TwinRanks);
    finding.suspects = std::move(twins);
    return finding;
  }
  if (byWorldSize.size() < 2) {
    return std::nullopt;
  }
  Finding finding = contradiction(graph, meeting, Variant::WorldSize);
  size_t largest = 0;
  size_t joined = 0;
  for (const auto& [size, ranks] : byWorldSize) {
    largest = std::max(largest, ranks.size());
    joined += ranks.size();
  }
  for (const auto& [size, ranks] : byWorldSize) {
    if (ranks.size() < largest) {
      finding.suspects.insert(finding.suspects.end(), ranks.begin(), ranks.end());
    }
  }
  if (finding.suspects.size() + largest != joined) {
    finding.suspects.clear(); // a tie
  }
  finding.awaitsMembers = static_cast<Rank>(joined) < byWorldSize.rbegin()->first;
  return finding;
}

// Torch names groups by counting new_group calls. A member that has spent this name on other
// members will never join.
std::optional<Finding> atNewGroup(const WaitGraph& graph, size_t meeting) {
  const Meeting& met = graph.meetings[meeting];
  const auto sameName = [&](const auto& each) {
    return each.name == met.wait().name && !each.members.empty();
  };
  std::vector<Involved> others;
  for (const Rank rank : met.missing) {
    const Snapshot& theirs = graph.job[rank].snapshot;
    const auto wait = std::find_if(theirs.waits.begin(), theirs.waits.end(), sameName);
    if (wait != theirs.waits.end()) {
      others.push_back({.rank = rank, .wait = &*wait, .call = &wait->call});
    } else if (std::any_of(theirs.formed.begin(), theirs.formed.end(), sameName)) {
      others.push_back({.rank = rank, .role = Role::Missing});
    }
  }
  if (others.empty() || !met.firm) {
    return std::nullopt;
  }
  Finding finding = contradiction(graph, meeting, Variant::GroupMembers);
  if (others.size() != met.waiters.size()) {
    for (const Involved& each : others.size() < met.waiters.size() ? others : finding.involved) {
      finding.suspects.push_back(each.rank);
    }
  }
  finding.involved.insert(finding.involved.end(), others.begin(), others.end());
  return finding;
}

// Sharing a GPU proves nothing until NCCL has failed, whose words for it change between versions.
std::optional<Finding> withSharedGpu(const WaitGraph& graph, size_t meeting) {
  const Meeting& met = graph.meetings[meeting];
  const auto hasFailedInSetUp = [](const Waiter& each) {
    return !each.wait->error.empty() && (each.wait->connecting || !each.wait->isCall());
  };
  if (std::none_of(met.waiters.begin(), met.waiters.end(), hasFailedInSetUp)) {
    return std::nullopt;
  }
  const Wait& wait = met.wait();
  const RankSet pair({met.waiters.front().rank, std::max(wait.call.signature.peer, 0)});
  const RankSet& group = met.lane != nullptr ? met.lane->members : wait.members;
  std::map<std::pair<std::string, uint64_t>, std::vector<Rank>> byGpu;
  for (const Rank rank : (wait.tag == kUnbatchedTag ? pair : group).list()) {
    if (const Member& member = graph.job[rank]; member.snapshot.gpuClaim != 0) {
      byGpu[{member.identity.host, member.snapshot.gpuClaim}].push_back(rank);
    }
  }
  Finding finding = contradiction(graph, meeting, Variant::SharedDevice);
  for (const auto& [gpu, ranks] : byGpu) {
    if (ranks.size() > 1) {
      finding.suspects.insert(finding.suspects.end(), ranks.begin(), ranks.end());
    }
  }
  return finding.suspects.empty() ? std::nullopt : std::optional(std::move(finding));
}

// nccl2 refuses such a call. The older backend sets up another communicator, which is legal if all
// members do so, and never ends if one has used the communicator that it had.
std::optional<Finding> withOtherGpu(const WaitGraph& graph, size_t meeting) {
  const Meeting& met = graph.meetings[meeting];
  const Waiter* moved = nullptr;
  std::vector<Rank> suspects;
  bool someStayed = false;
  for (const Waiter& each : met.waiters) {
    someStayed = someStayed || (!each.wait->connecting && !each.wait->onOtherGpu);
    if (each.wait->onOtherGpu && (each.wait->connecting || !each.wait->error.empty())) {
      suspects.push_back(each.rank);
      moved = moved == nullptr || moved->wait->error.empty() ? &each : moved;
    }
  }
  const bool refused = moved != nullptr && !moved->wait->error.empty();
  if (moved == nullptr || !(refused || (someStayed && met.exact))) {
    return std::nullopt;
  }
  Finding finding = contradiction(graph, meeting, Variant::OtherDevice);
  finding.key = mix(finding.key, moved->wait->id);
  finding.refused = refused;
  finding.suspects = std::move(suspects);
  finding.stuck = *std::find_if(
      finding.involved.begin(), finding.involved.end(),
      [&](const Involved& each) { return each.wait == moved->wait; });
  return finding;
}

} // namespace

std::optional<Finding> findContradiction(const WaitGraph& graph) {
  for (size_t at = 0; at < graph.meetings.size(); ++at) {
    const Meeting& meeting = graph.meetings[at];
    std::optional<Finding> finding;
    if (meeting.wait().kind == WaitKind::Init) {
      finding = atInit(graph, at);
    } else if (meeting.wait().kind == WaitKind::NewGroup) {
      finding = atNewGroup(graph, at);
    } else if (meeting.has(Trait::OrderedByStream)) {
      finding = withOtherGpu(graph, at);
    }
    if (!finding && (meeting.has(Trait::OrderedByStream) || meeting.lane == nullptr)) {
      finding = withSharedGpu(graph, at);
    }
    if (finding) {
      return finding;
    }
  }
  return std::nullopt;
}

} // namespace watchdog

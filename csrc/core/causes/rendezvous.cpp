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
  graph.involve({meeting}, finding);
  chooseStuckCall(finding);
  return finding;
}

std::optional<Finding> atInit(const WaitGraph& graph, size_t meeting) {
  auto twins =
      graph.job.ranksWhere([](const Member& each) { return each.isActive() && each.twin.isSet(); });
  if (!twins.empty()) {
    Finding finding = contradiction(graph, meeting, Variant::TwinRanks);
    finding.suspects = std::move(twins);
    return finding;
  }
  const auto byWorldSize = ranksByWorldSize(graph.job);
  if (byWorldSize.size() < 2) {
    return std::nullopt;
  }
  Finding finding = contradiction(graph, meeting, Variant::WorldSize);
  std::vector<MismatchSide> sides;
  sides.reserve(byWorldSize.size());
  for (const auto& [size, ranks] : byWorldSize) {
    sides.push_back({.ranks = ranks});
  }
  finding.suspects = minorityOf(sides);
  finding.awaitsMembers =
      std::ranges::count_if(graph.job.members, &Member::isActive) < byWorldSize.rbegin()->first;
  return finding;
}

// Torch names groups by counting, so a member that gave this name to another group never joins.
std::optional<Finding> atNewGroup(const WaitGraph& graph, size_t meeting) {
  const Meeting& met = graph.meetings[meeting];
  const auto sameName = [&](const auto& each) {
    return each.name == met.wait().name && !each.members.empty();
  };
  std::vector<Involved> others;
  for (const Rank rank : met.missing) {
    const Snapshot& theirs = graph.job[rank].snapshot;
    if (const Wait* wait = findFirst(theirs.waits, sameName)) {
      others.push_back({.rank = rank, .wait = wait, .call = &wait->call});
    } else if (std::ranges::any_of(theirs.formed, sameName)) {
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

// Blames ranks that share a GPU, but only once NCCL's set-up has failed. The ranks' GPUs are
// compared, because the text of NCCL's error changes between versions.
std::optional<Finding> withSharedGpu(const WaitGraph& graph, size_t meeting) {
  const Meeting& met = graph.meetings[meeting];
  const auto hasFailedInSetUp = [](const Waiter& each) {
    return !each.wait->error.empty() && (each.wait->connecting || !each.wait->isCall());
  };
  if (std::ranges::none_of(met.waiters, hasFailedInSetUp)) {
    return std::nullopt;
  }
  const Wait& wait = met.wait();
  const RankSet pair({met.waiters.front().rank, std::max(wait.call.signature.peer, 0)});
  std::map<std::pair<std::string, uint64_t>, std::vector<Rank>> byGpu;
  for (const Rank rank : (wait.tag == kUnbatchedTag ? pair : met.members()).list()) {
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

// Finds a call on another GPU than that of its group's communicator. nccl2 refuses such a call. The
// older backend sets up a second communicator, which hangs unless all members do so.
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
  finding.stuck = *std::ranges::find(finding.involved, moved->wait, &Involved::wait);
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

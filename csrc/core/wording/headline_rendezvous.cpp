#include "core/diagnose/follow_up.h"
#include "core/wording/headlines.h"

namespace watchdog {
namespace {

std::string worldSizes(const HeadlineParts& parts) {
  const auto bySize = ranksByWorldSize(parts.job);
  std::vector<std::string> sides;
  for (auto side = bySize.begin(); side != bySize.end() && sides.size() < 3; ++side) {
    sides.push_back(cat(RankSet(side->second).describe(), " gave ", side->first));
  }
  return cat("the ranks disagree on the world size in init_process_group: ", join(sides, ", "));
}

std::string groupMembers(const HeadlineParts& parts) {
  const std::vector<GroupList> lists = findConflictingLists(parts.job, parts.finding);
  if (lists.empty()) {
    return cat("the ranks called new_group for different members, and ", parts.waiting());
  }
  return cat(
      lists[0].callers.describe(), " called new_group for ", lists[0].members.describe(), " where ",
      lists[1].callers.describe(), " called it for ", lists[1].members.describe());
}

std::vector<Rank> ranksOnGpu(const Job& job, const std::string& host, const std::string& gpu) {
  return job.ranksWhere(
      [&](auto& each) { return each.identity.host == host && each.snapshot.gpu == gpu; });
}

std::string sharedGpu(const HeadlineParts& parts) {
  const Member& first = parts.firstSuspect();
  std::vector<Rank> sharers = ranksOnGpu(parts.job, first.identity.host, first.snapshot.gpu);
  std::erase_if(sharers, [&](Rank rank) { return !parts.suspects.contains(rank); });
  const size_t more = parts.suspects.size() - sharers.size();
  return cat(
      RankSet(sharers).describe(), " use the same GPU (", first.snapshot.gpu, " on ",
      first.identity.host, "), which NCCL refuses",
      more > 0 ? cat("; ", more, " more ranks share one too") : "");
}

std::string otherGpu(const HeadlineParts& parts) {
  const Involved& stuck = parts.finding.stuck;
  const Member& moved = parts.job[stuck.rank];
  const RankSet owners(ranksOnGpu(parts.job, moved.identity.host, moved.snapshot.otherGpu));
  return cat(
      "rank ", stuck.rank, " called ", nameOf(parts.job, stuck), " on GPU ",
      moved.snapshot.otherGpu, owners.empty() ? "" : cat(", the same GPU as ", owners.describe()),
      ", but its communicator is on ", moved.snapshot.gpu, parts.number());
}

} // namespace

std::string wordRendezvous(const HeadlineParts& parts) {
  const Wait& wait = *parts.finding.stuck.wait;
  const Member& first = parts.firstSuspect();
  switch (parts.finding.variant) {
    case Variant::WorldSize:
      return worldSizes(parts);
    case Variant::GroupMembers:
      return groupMembers(parts);
    case Variant::TwinRanks: {
      const Identity& twin = *first.twin;
      return cat(
          "two processes called init_process_group as rank ", first.identity.rank, ": pid ",
          first.identity.pid, " on ", first.identity.host, " and pid ", twin.pid, " on ",
          twin.host);
    }
    case Variant::SharedDevice:
      return sharedGpu(parts);
    case Variant::OtherDevice:
      return otherGpu(parts);
    default:
      break;
  }
  if (wait.kind == WaitKind::Init && !wait.name.empty()) {
    return cat("nobody answers at ", wait.name, ", and ", parts.waited());
  }
  if (wait.kind == WaitKind::Init && !parts.suspects.empty()) {
    return cat(
        parts.finding.urgency >= Urgency::Due
            ? parts.suspects.describe() + " never joined"
            : withVerb(parts.suspects, " has not joined yet", " have not joined yet"),
        ", and ", parts.waited());
  }
  if (parts.suspects.empty() && parts.awaited().empty()) {
    return cat("all members arrived but cannot connect: ", parts.waited());
  }
  return wordStall(parts);
}

} // namespace watchdog

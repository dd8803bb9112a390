#include <algorithm>
#include <map>

#include "base/text.h"
#include "explain/phrases.h"
#include "explain/wording.h"

namespace watchdog {
namespace {

struct Scene {
  const Job& job;
  const Finding& finding;
  RankSet suspects;
  RankSet waiters; // those in the stuck call

  std::string number() const {
    const std::string text = numberOf(job, finding.stuck);
    return text.empty() ? "" : cat(" (", text, ')');
  }
  // "ranks 0-1 wait in all_reduce (collective #4, default group)"
  std::string waiting() const {
    return cat(
        waiters.describe(), agree(waiters, " waits in ", " wait in "), nameOf(job, finding.stuck),
        number());
  }
  std::string waited() const {
    return cat(
        waiters.describe(), agree(waiters, " has", " have"), " waited ",
        duration(finding.stuck.wait->age), " in ", nameOf(job, finding.stuck), number());
  }
  const Member& firstSuspect() const {
    return job[suspects.lowest()];
  }
};

std::string mismatchOfSplits(const Scene& scene) {
  std::vector<const Involved*> callers;
  for (const Involved& each : scene.finding.involved) {
    if (each.role == Role::Caller) {
      callers.push_back(&each);
    }
  }
  for (size_t from = 0; from < callers.size(); ++from) {
    for (size_t to = 0; to < callers[from]->call->sendBytes.size() && to < callers.size(); ++to) {
      const auto& expected = callers[to]->call->recvBytes;
      const int64_t sent = callers[from]->call->sendBytes[to];
      if (from < expected.size() && expected[from] != sent) {
        return cat(
            "rank ", callers[from]->rank, " sends ", sent, " bytes to rank ", callers[to]->rank,
            ", which expects ", expected[from], ", in all_to_all", scene.number());
      }
    }
  }
  return cat("the ranks' all_to_all splits do not fit together", scene.number());
}

std::string mismatch(const Scene& scene) {
  const Finding& finding = scene.finding;
  if (finding.variant == Variant::Splits) {
    return mismatchOfSplits(scene);
  }
  if (finding.variant == Variant::ShortBuffer) {
    const Involved& sender = finding.involved[0];
    const Involved& receiver = finding.involved[1];
    return cat(
        "rank ", sender.rank, " sends ", sender.call->signature.bytes, " bytes to rank ",
        receiver.rank, ", whose recv has room for ", receiver.call->signature.bytes,
        scene.number());
  }
  struct Side {
    const Involved* first = nullptr;
    std::vector<Rank> ranks;
  };
  std::map<uint64_t, Side> byKey;
  bool sameOp = true;
  for (const Involved& each : finding.involved) {
    if (each.role == Role::Caller) {
      byKey.try_emplace(each.call->signature.matchKey(), Side{&each, {}})
          .first->second.ranks.push_back(each.rank);
      sameOp = sameOp && each.call->signature.op == finding.stuck.call->signature.op;
    }
  }
  std::vector<Side> sides;
  sides.reserve(byKey.size());
  for (auto& [key, side] : byKey) {
    sides.push_back(std::move(side));
  }
  std::sort(sides.begin(), sides.end(), [](const Side& one, const Side& other) {
    return std::pair(one.ranks.size(), one.ranks[0]) <
           std::pair(other.ranks.size(), other.ranks[0]);
  });
  const bool readAlike = sides.front().first->call->signature.describe() ==
                         sides.back().first->call->signature.describe();
  const auto called = [&](const Side& side) {
    const Signature& call = side.first->call->signature;
    const std::string name = nameOf(scene.job, *side.first);
    const bool namesDiffer =
        nameOf(scene.job, *sides.front().first) != nameOf(scene.job, *sides.back().first);
    const bool byName = !sameOp || (namesDiffer && name != opName(call.op));
    return cat(
        RankSet(side.ranks).describe(), " called ", byName ? name : call.describe(),
        readAlike ? cat(" on ", call.bytes, " bytes") : "");
  };
  const std::string odd = called(sides.front());
  const std::string more =
      sides.size() > 2 ? cat(", among ", sides.size(), " different calls") : "";
  return cat(
      odd, contains(odd, ", in ") ? ", where " : " where ", called(sides.back()), more,
      scene.number());
}

std::string deadlock(const Scene& scene) {
  constexpr size_t kMostLinks = 3;
  const auto& cycle = scene.finding.cycle;
  std::vector<Rank> ranks;
  std::vector<std::string> links;
  const bool crossesGroups = std::any_of(cycle.begin(), cycle.end(), [&](const Involved& each) {
    return each.lane != 0 && cycle[0].lane != 0 && each.lane != cycle[0].lane;
  });
  for (const Involved& link : cycle) {
    ranks.push_back(link.rank);
    if (links.size() < kMostLinks) {
      const LaneState* lane = crossesGroups ? laneOf(scene.job, link) : nullptr;
      links.push_back(
          cat("rank ", link.rank, links.empty() ? " waits in " : " in ", opOf(link),
              lane != nullptr ? cat(" (", groupName(*lane), ')') : "", " for ",
              link.waitsFor->describe()));
    }
  }
  const RankSet all(ranks);
  const std::string_view what =
      scene.finding.urgency >= Urgency::Due
          ? agree(all, " waits for itself: ", " wait for each other: ")
          : agree(all, " seems to wait for itself: ", " seem to wait for each other: ");
  return cat(
      all.describe(), what, join(links, ", "), cycle.size() > kMostLinks ? ", and so on" : "");
}

std::string departure(const Scene& scene) {
  const Member& first = scene.firstSuspect();
  std::string how;
  if (scene.finding.cause == Cause::Crashed) {
    const Crash& crash = first.snapshot.crash;
    const std::string place = placeOf(crash.stack);
    how =
        cat(" crashed with ", crash.type, crash.text.empty() ? "" : ": ",
            printable(crash.text, 120), place.empty() ? "" : cat(" at ", place));
  } else if (scene.finding.cause == Cause::Finished) {
    const bool ended =
        first.snapshot.life == Life::Finished || first.snapshot.life == Life::Exiting;
    how = ended ? " finished early" : " destroyed the group";
  } else {
    const bool dead = first.presence == Presence::Dead || scene.finding.urgency == Urgency::Proof;
    how = dead ? " died without a word" : " stopped answering";
    how += cat(" (pid ", first.identity.pid, " on ", first.identity.host, ')');
  }
  return cat(scene.suspects.describe(), how, ", while ", scene.waiting());
}

std::string whereItIs(const Scene& scene, const Snapshot& own) {
  if (own.inDebugger) {
    return "stopped in a debugger";
  }
  const ThreadState* thread = busyThread(own);
  const Wait* section = regionOf(own, WaitKind::Section);
  const std::string place = thread != nullptr ? placeOf(thread->stack) : "";
  std::string text = regionOf(own, WaitKind::Loader) != nullptr ? " in a DataLoader" : "";
  text += section != nullptr ? cat(" in section \"", section->name, '"') : "";
  text += place.empty() ? "" : cat(" at ", place);
  return cat(
      scene.finding.urgency == Urgency::Due ? "stuck" : "still",
      text.empty() ? " elsewhere" : text);
}

RankSet unheard(const Scene& scene) {
  const auto& waitsFor = scene.finding.stuck.waitsFor;
  return waitsFor ? *waitsFor : RankSet();
}

std::string stall(const Scene& scene) {
  const Finding& finding = scene.finding;
  const RankSet& suspects = scene.suspects;
  if (finding.variant == Variant::DeviceBusy) {
    return cat(
        "the GPU of ", suspects.describe(), " is stuck in earlier work and never started ",
        nameOf(scene.job, finding.stuck), scene.number());
  }
  if (suspects.empty()) {
    return cat(scene.waited(), ", and nothing is known of ", unheard(scene).describe());
  }
  const std::string where = whereItIs(scene, scene.firstSuspect().snapshot);
  const bool together = std::all_of(
      finding.suspects.begin(), finding.suspects.end(),
      [&](Rank rank) { return whereItIs(scene, scene.job[rank].snapshot) == where; });
  const std::string who = together
                              ? cat(suspects.describe(), agree(suspects, " is ", " are "), where)
                              : cat(suspects.describe(), " are elsewhere (rank ", suspects.lowest(),
                                    " is ", where, ')');
  return finding.stuck.wait != nullptr ? cat(who, ", and ", scene.waited())
                                       : cat(who, " after ", duration(finding.trigger.wait->age));
}

std::string transport(const Scene& scene) {
  const LaneState* lane = laneOf(scene.job, scene.finding.stuck);
  if (lane != nullptr && lane->members.empty()) {
    return scene.waited();
  }
  for (const Involved& each : scene.finding.involved) {
    if (each.wait != nullptr && !each.wait->error.empty() && scene.finding.tainted) {
      return cat(
          "NCCL failed on rank ", each.rank, " in ", nameOf(scene.job, each), scene.number(), ": ",
          printable(each.wait->error, 160));
    }
  }
  const Involved& stuck = scene.finding.stuck;
  if (stuck.wait->kind == WaitKind::Transfer && stuck.call->signature.peer != kNoRank) {
    const Rank peer = stuck.call->signature.peer;
    const bool sends = stuck.call->signature.op == Op::Send;
    return cat(
        "the message from rank ", sends ? stuck.rank : peer, " to rank ", sends ? peer : stuck.rank,
        " has not arrived in ", duration(stuck.wait->age), ", though both made their calls",
        scene.number());
  }
  return cat("every member made the same call and it does not complete: ", scene.waited());
}

std::string worldSizes(const Scene& scene) {
  std::map<Rank, std::vector<Rank>> bySize;
  for (const Member& member : scene.job.members) {
    if (member.isActive()) {
      bySize[member.identity.worldSize].push_back(member.identity.rank);
    }
  }
  std::vector<std::string> parts;
  for (auto side = bySize.begin(); side != bySize.end() && parts.size() < 3; ++side) {
    parts.push_back(cat(RankSet(side->second).describe(), " gave ", side->first));
  }
  return cat("the ranks disagree on the world size in init_process_group: ", join(parts, ", "));
}

std::string groupMembers(const Scene& scene) {
  Wait wait = *scene.finding.stuck.wait;
  if (const LaneState* lane = laneOf(scene.job, scene.finding.stuck)) {
    wait.name = lane->group;
    wait.members = lane->members;
  }
  const Involved& other = scene.finding.involved.back();
  std::string theirs = "other members";
  for (const Involved& each : scene.finding.involved) {
    const Snapshot& own = scene.job[each.rank].snapshot;
    const auto differs = [&](const auto& group) {
      return group.name == wait.name && !(group.members == wait.members);
    };
    const auto made = std::find_if(own.formed.begin(), own.formed.end(), differs);
    if (made != own.formed.end() || (each.wait != nullptr && differs(*each.wait))) {
      theirs = (made != own.formed.end() ? made->members : each.wait->members).describe();
      return cat(
          scene.waiters.describe(), " called new_group for ", wait.members.describe(),
          " where rank ", each.rank, " called it for ", theirs);
    }
  }
  return cat("rank ", other.rank, " called new_group for ", theirs);
}

std::vector<Rank> ranksOnGpu(const Job& job, const std::string& host, const std::string& gpu) {
  std::vector<Rank> ranks;
  for (Rank rank = 0; rank < job.size(); ++rank) {
    if (job[rank].identity.host == host && job[rank].snapshot.gpu == gpu) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

std::string sharedGpu(const Scene& scene) {
  const Member& first = scene.firstSuspect();
  std::vector<Rank> sharers = ranksOnGpu(scene.job, first.identity.host, first.snapshot.gpu);
  std::erase_if(sharers, [&](Rank rank) { return !scene.suspects.contains(rank); });
  const size_t more = scene.suspects.size() - sharers.size();
  return cat(
      RankSet(sharers).describe(), " use the same GPU (", first.snapshot.gpu, " on ",
      first.identity.host, "), which NCCL refuses",
      more > 0 ? cat("; ", more, " more ranks share one too") : "");
}

std::string otherGpu(const Scene& scene) {
  const Involved& stuck = scene.finding.stuck;
  const Member& moved = scene.job[stuck.rank];
  const RankSet owners(ranksOnGpu(scene.job, moved.identity.host, moved.snapshot.otherGpu));
  return cat(
      "rank ", stuck.rank, " called ", nameOf(scene.job, stuck), " on GPU ",
      moved.snapshot.otherGpu, owners.empty() ? "" : cat(", the same GPU as ", owners.describe()),
      ", but its communicator is on ", moved.snapshot.gpu, scene.number());
}

std::string rendezvous(const Scene& scene) {
  const Wait& wait = *scene.finding.stuck.wait;
  const Member& first = scene.firstSuspect();
  switch (scene.finding.variant) {
    case Variant::WorldSize:
      return worldSizes(scene);
    case Variant::GroupMembers:
      return groupMembers(scene);
    case Variant::TwinRanks: {
      const Identity twin = first.twin.value_or(Identity{});
      return cat(
          "two processes called init_process_group as rank ", first.identity.rank, ": pid ",
          first.identity.pid, " on ", first.identity.host, " and pid ", twin.pid, " on ",
          twin.host);
    }
    case Variant::SharedDevice:
      return sharedGpu(scene);
    case Variant::OtherDevice:
      return otherGpu(scene);
    default:
      break;
  }
  if (wait.kind == WaitKind::Init && !wait.name.empty()) {
    return cat("nobody answers at ", wait.name, ", and ", scene.waited());
  }
  if (wait.kind == WaitKind::Init && !scene.suspects.empty()) {
    const std::string absent = scene.finding.urgency >= Urgency::Due
                                   ? " never joined"
                                   : cat(agree(scene.suspects, " has", " have"), " not joined yet");
    return cat(scene.suspects.describe(), absent, ", and ", scene.waited());
  }
  if (scene.suspects.empty() && unheard(scene).empty()) {
    return cat("all members arrived but cannot connect: ", scene.waited());
  }
  return stall(scene);
}

} // namespace

std::string headline(const Job& job, const Finding& finding) {
  const Involved& stuck = finding.stuck;
  std::vector<Rank> waiters;
  for (const Involved& each : finding.involved) {
    if (each.role == Role::Waiter && each.waitsFor == stuck.waitsFor) {
      waiters.push_back(each.rank);
    }
  }
  const Scene scene{job, finding, RankSet(finding.suspects), RankSet(waiters)};
  switch (finding.cause) {
    case Cause::Mismatch:
      return mismatch(scene);
    case Cause::Deadlock:
      return deadlock(scene);
    case Cause::Stalled:
      return stall(scene);
    case Cause::Transport:
      return transport(scene);
    case Cause::Rendezvous:
      return rendezvous(scene);
    default:
      return departure(scene);
  }
}

} // namespace watchdog

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "base/text.h"
#include "explain/phrases.h"
#include "explain/wording.h"

namespace watchdog {
namespace {

struct Remedy {
  Cause cause;
  Variant variant;
  std::string_view text;
};

constexpr auto kRemedies = std::to_array<Remedy>({
    {Cause::Mismatch, Variant::Plain, "Every rank must make the same calls in the same order."},
    {Cause::Mismatch, Variant::Splits,
     "What rank i sends to rank j must be what j expects from i: exchange the split sizes first."},
    {Cause::Mismatch, Variant::ShortBuffer,
     "The buffer of a recv must be as large as what is sent: send the shape first."},
    {Cause::Deadlock, Variant::Plain, "Every rank must use its groups in the same order."},
    {Cause::Finished, Variant::Plain,
     "Give every rank the same number of batches (DistributedSampler, drop_last) or use DDP's "
     "join(), and look for a return or break that only some ranks take."},
    {Cause::Crashed, Variant::Plain, "Fix that exception: the other ranks were only waiting."},
    {Cause::Lost, Variant::Plain,
     "Look at that host: the out-of-memory killer (dmesg), a segfault, a stop signal, preemption "
     "or its network."},
    {Cause::Stalled, Variant::Plain,
     "If this is only slow, wrap it in watchdog.section(name, timeout=...) to give it longer."},
    {Cause::Stalled, Variant::DeviceBusy,
     "A kernel before this call does not end. Find it with CUDA_LAUNCH_BLOCKING=1, and look for "
     "Xid errors in dmesg."},
    {Cause::Transport, Variant::Plain,
     "The program is not at fault. Run `collective-watchdog doctor` under the same launcher, check "
     "NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME and the firewall, and rerun with NCCL_DEBUG=INFO."},
    {Cause::Rendezvous, Variant::Plain,
     "Every member must get here: check that the launcher started them all and that they can reach "
     "each other."},
    {Cause::Rendezvous, Variant::WorldSize,
     "Take the world size from the launcher (WORLD_SIZE), with the same --nnodes on every node."},
    {Cause::Rendezvous, Variant::TwinRanks,
     "Each process needs its own rank: pass RANK, not LOCAL_RANK, and give each node its own "
     "--node-rank."},
    {Cause::Rendezvous, Variant::GroupMembers,
     "Every rank must make every new_group call, with the same ranks and in the same order."},
    {Cause::Rendezvous, Variant::SharedDevice,
     "Call torch.cuda.set_device(int(os.environ[\"LOCAL_RANK\"])) before the first collective, and "
     "start no "
     "more ranks on a host than it has GPUs."},
    {Cause::Rendezvous, Variant::OtherDevice,
     "Call torch.cuda.set_device(int(os.environ[\"LOCAL_RANK\"])) first: .cuda() and the object "
     "collectives use the current GPU, which is otherwise the same on every rank."},
});

std::string times(uint64_t count) {
  return count == 1 ? "once" : cat(count, " times");
}

void addLastAgreed(const Job& job, const Finding& finding, std::vector<std::string>& lines) {
  const LaneState* lane = laneOf(job, finding.stuck);
  if (lane == nullptr || !finding.focus() || !finding.divergences.empty()) {
    return;
  }
  const auto before = std::find_if(lane->calls.rbegin(), lane->calls.rend(), [&](const Call& each) {
    return each.seq < finding.stuck.call->seq;
  });
  if (before != lane->calls.rend()) {
    const Stack& stack = job[finding.stuck.rank].snapshot.site(before->site);
    const std::string place = placeOf(stack);
    lines.push_back(
        cat("The last call that all ranks agreed on was #", before->seq, ", ",
            idiomOf(before->signature.op, stack).name, place.empty() ? "" : " at ", place, '.'));
  }
}

void addDivergences(const Finding& finding, std::vector<std::string>& lines) {
  for (size_t at = 0; at < std::min<size_t>(finding.divergences.size(), 2); ++at) {
    const Divergence& each = finding.divergences[at];
    const std::string place = placeOf(*each.stack);
    const std::string own = each.count == 0 ? cat("never passed ", place)
                                            : cat("passed ", place, ' ', times(each.count));
    lines.push_back(
        cat(at == 0 ? "First divergence: rank " : "Also, rank ", each.rank, ' ', own,
            ", the others ", each.othersCount == 0 ? "never" : times(each.othersCount),
            each.firstSeq != 0 ? cat(" (first at #", each.firstSeq, ')') : "", '.'));
  }
}

void addHosts(const Job& job, const Finding& finding, std::vector<std::string>& lines) {
  constexpr size_t kMostHosts = 8;
  const LaneState* lane = laneOf(job, finding.stuck);
  std::set<std::string> hosts;
  for (const Rank rank : (lane != nullptr ? lane->members : finding.stuck.wait->members).list()) {
    hosts.insert(job[rank].identity.host);
  }
  hosts.erase("");
  std::vector<std::string> shown(hosts.begin(), hosts.end());
  shown.resize(std::min(shown.size(), kMostHosts));
  if (!hosts.empty()) {
    lines.push_back(cat(
        "Hosts: ", join(shown, ", "),
        hosts.size() > kMostHosts ? cat(" and ", hosts.size() - kMostHosts, " more") : "", '.'));
  }
}

void addGpus(const Job& job, const Finding& finding, std::vector<std::string>& lines) {
  constexpr size_t kMostGpus = 8;
  const LaneState* lane = laneOf(job, finding.stuck);
  const std::string& host = job[finding.suspects.front()].identity.host;
  std::map<std::string, std::vector<Rank>> byGpu;
  for (const Rank rank : (lane != nullptr ? lane->members : finding.stuck.wait->members).list()) {
    if (job[rank].identity.host == host && !job[rank].snapshot.gpu.empty()) {
      byGpu[job[rank].snapshot.gpu].push_back(rank);
    }
  }
  std::vector<std::string> parts;
  for (auto each = byGpu.begin(); each != byGpu.end() && parts.size() < kMostGpus; ++each) {
    parts.push_back(cat(RankSet(each->second).describe(), " on ", each->first));
  }
  lines.push_back(cat("GPUs on ", host, ": ", join(parts, "; "), '.'));
}

// The remedy of whichever library made one of the calls that disagree.
std::string_view idiomRemedy(const Job& job, const Finding& finding) {
  const RankSet suspects(finding.suspects);
  std::string_view remedy;
  std::set<uint64_t> seen;
  for (const Involved& each : finding.involved) {
    if (each.role == Role::Caller && seen.insert(each.call->signature.matchKey()).second) {
      const Stack& stack = job[each.rank].snapshot.site(each.call->site);
      const std::string_view own = idiomOf(each.call->signature.op, stack).remedy;
      if (suspects.contains(each.rank) ? !own.empty() : remedy.empty()) {
        remedy = own;
      }
    }
  }
  return remedy;
}

// Sides that come from one line disagree in their arguments, not in their control flow.
bool comesFromOneLine(const Job& job, const Finding& finding) {
  const auto place = [&](const Involved& each) {
    return placeOf(job[each.rank].snapshot.site(each.call->site));
  };
  const std::string stuck = place(finding.stuck);
  return std::all_of(finding.involved.begin(), finding.involved.end(), [&](const Involved& each) {
    return each.role != Role::Caller ||
           (each.call->signature.op == finding.stuck.call->signature.op && place(each) == stuck);
  });
}

bool usesSeveralThreads(const Job& job, const Finding& finding) {
  return std::any_of(finding.involved.begin(), finding.involved.end(), [&](const Involved& each) {
    const LaneState* lane = laneOf(job, each);
    const auto isOther = [&](const Call& call) { return call.thread != each.call->thread; };
    return each.role == Role::Caller && lane != nullptr &&
           std::any_of(lane->calls.begin(), lane->calls.end(), isOther);
  });
}

std::string generalRemedy(const Finding& finding) {
  for (const Remedy& remedy : kRemedies) {
    if (remedy.cause == finding.cause && remedy.variant == finding.variant) {
      return std::string(remedy.text);
    }
  }
  return "";
}

void addMismatchRemedies(const Job& job, const Finding& finding, std::vector<std::string>& lines) {
  const RankSet suspects(finding.suspects);
  if (usesSeveralThreads(job, finding)) {
    lines.emplace_back(
        "Two threads use this group, so their calls race: give each thread its own group.");
  } else if (comesFromOneLine(job, finding)) {
    lines.emplace_back(
        "Every rank must pass the same size, dtype, operator and root: pad or cast first.");
  } else {
    lines.push_back(
        cat(generalRemedy(finding), " Look for a condition that ",
            suspects.empty()
                ? "only some ranks meet."
                : cat("only ", suspects.describe(), agree(suspects, " meets.", " meet."))));
  }
  if (const std::string_view remedy = idiomRemedy(job, finding); !remedy.empty()) {
    lines.emplace_back(remedy);
  }
}

// The other end of a stuck transfer may be too far ahead to show its size. And a receive with room
// to spare, which Gloo allows, can hang NCCL.
bool maySizesDiffer(const Job& job, const Involved& stuck) {
  if (stuck.wait->kind != WaitKind::Transfer) {
    return false;
  }
  const Call* other = otherEndOf(job[stuck.call->signature.peer], stuck.rank, *stuck.wait);
  return other == nullptr || other->signature.bytes != stuck.call->signature.bytes;
}

std::string remedyForCycle(const Finding& finding) {
  const auto transfers = std::count_if(
      finding.cycle.begin(), finding.cycle.end(),
      [](const Involved& each) { return each.wait->kind == WaitKind::Transfer; });
  if (transfers == 0) {
    return generalRemedy({.cause = Cause::Deadlock});
  }
  const auto unbatched = std::count_if(
      finding.cycle.begin(), finding.cycle.end(),
      [](const Involved& each) { return each.wait->tag == kUnbatchedTag; });
  if (unbatched > 0 && unbatched < transfers) {
    return "A single send or recv never meets one in batch_isend_irecv, which uses another "
           "communicator: use the same form on both ranks.";
  }
  return transfers == std::ssize(finding.cycle)
             ? "One rank must send while the other receives: let even ranks send first, or use "
               "batch_isend_irecv. Also check that peers and tags agree."
             : "Every send needs its recv, and both ranks must make it before the same collective.";
}

std::string remedyForStall(const Snapshot& suspect, const Finding& finding) {
  const Wait* section = regionOf(suspect, WaitKind::Section);
  if (section != nullptr) {
    return cat("If this is only slow, give section \"", section->name, "\" a longer timeout.");
  }
  if (finding.stuck.wait != nullptr && finding.stuck.wait->kind == WaitKind::Destroy) {
    return "Every rank must call destroy_process_group(): put a barrier() before it if some have "
           "more to do.";
  }
  return generalRemedy(finding);
}

std::string remedyFor(const Job& job, const Finding& finding) {
  const Snapshot& suspect = job[finding.suspects.empty() ? kNoRank : finding.suspects[0]].snapshot;
  const LaneState* lane = laneOf(job, finding.stuck);
  const auto makesGroup = [](const Involved& each) {
    return each.wait != nullptr && each.wait->kind == WaitKind::NewGroup;
  };
  if (suspect.inDebugger) {
    return "Nothing times out while a rank is in a debugger.";
  }
  if (lane != nullptr && lane->members.empty()) {
    return "The members of this group are unknown, so the watchdog can only warn.";
  }
  if (finding.cause == Cause::Transport && lane != nullptr && lane->failed && !lane->device) {
    return "The earlier failure on this group may have blocked Gloo's other connections. Keep the "
           "sends and receives that must outlast a peer in a group without collectives.";
  }
  if (finding.cause == Cause::Transport && maySizesDiffer(job, finding.stuck)) {
    return "Check that the sizes of this send and recv agree. If they do, the network is at fault: "
           "run `collective-watchdog doctor` under the same launcher.";
  }
  if (finding.cause == Cause::Stalled && finding.suspects.empty()) {
    return "Call watchdog.enable() on every rank to see where the others are.";
  }
  if (finding.cause == Cause::Stalled && regionOf(suspect, WaitKind::Loader) != nullptr) {
    return "Look at that sample, and for locks or connections made before the workers forked; "
           "num_workers=0 shows whether forking is the cause.";
  }
  const auto makesSameGroup = [&](const Involved& each) {
    return makesGroup(each) && each.wait->members == finding.cycle.front().wait->members;
  };
  const auto splits = [](const Involved& each) {
    return each.wait != nullptr && each.wait->splits;
  };
  if (!finding.suspects.empty() ? splits(finding.stuck) && finding.cause == Cause::Rendezvous
                                : std::any_of(finding.cycle.begin(), finding.cycle.end(), splits)) {
    return "A group is split from its parent's NCCL communicator, so the ranks outside it must "
           "make the call too, in the same order.";
  }
  if (!finding.cycle.empty() &&
      std::all_of(finding.cycle.begin(), finding.cycle.end(), makesSameGroup)) {
    return "These ranks have not made the same groups before, so torch gives this one two names. "
           "Look for an earlier new_group that only some made, as with use_local_synchronization.";
  }
  if (std::any_of(finding.cycle.begin(), finding.cycle.end(), makesGroup) ||
      (finding.cause == Cause::Rendezvous && makesGroup(finding.stuck) &&
       !finding.suspects.empty())) {
    return generalRemedy({.cause = Cause::Rendezvous, .variant = Variant::GroupMembers});
  }
  if (finding.cause == Cause::Finished && finding.stuck.wait->kind == WaitKind::Transfer) {
    return "Every send needs its recv: look for a return or break that only one side takes.";
  }
  if (finding.cause == Cause::Finished && lane != nullptr && lane->label != "default" &&
      suspect.life == Life::Running) {
    return "Destroy a group only when all its members are done with it, as after a barrier() on "
           "it.";
  }
  if (finding.cause == Cause::Deadlock) {
    return remedyForCycle(finding);
  }
  if (finding.cause == Cause::Stalled && finding.variant == Variant::Plain) {
    return remedyForStall(suspect, finding);
  }
  if (finding.cause == Cause::Rendezvous && finding.variant == Variant::Plain &&
      finding.stuck.wait->kind == WaitKind::Init && !finding.stuck.wait->name.empty()) {
    return "Check that rank 0 has started, that MASTER_ADDR and MASTER_PORT name its host, and "
           "that no firewall blocks that port.";
  }
  return generalRemedy(finding);
}

} // namespace

std::vector<std::string> advice(const Job& job, const Finding& finding) {
  std::vector<std::string> lines;
  const Wait* stuck = finding.stuck.wait;
  if (finding.cause == Cause::Mismatch || finding.cause == Cause::Finished) {
    addLastAgreed(job, finding, lines);
  }
  addDivergences(finding, lines);
  if (stuck != nullptr && !stuck->note.empty()) {
    lines.push_back(stuck->note);
  }
  if (finding.cause == Cause::Transport ||
      (finding.cause == Cause::Rendezvous && finding.variant == Variant::Plain &&
       finding.suspects.empty())) {
    addHosts(job, finding, lines);
  }
  if (finding.variant == Variant::SharedDevice || finding.variant == Variant::OtherDevice) {
    addGpus(job, finding, lines);
  }
  if (finding.refused) {
    lines.push_back(cat("Torch refused the call: ", printable(stuck->error, 200)));
  }
  if (finding.abortIsShared && finding.urgency >= Urgency::Due) {
    lines.emplace_back("The NCCL groups share their resources (splitShare), so they all fail.");
  }
  if (finding.variant == Variant::Unproven && finding.urgency < Urgency::Due) {
    lines.emplace_back("Another thread or a timeout may still break this cycle.");
  }
  const LaneState* lane = laneOf(job, finding.stuck);
  if (finding.tainted && finding.cause == Cause::Transport) {
    lines.emplace_back("After an NCCL error, GPU tensors may hold wrong values.");
  } else if (finding.tainted) {
    const auto isDone = [](const Involved& each) {
      return each.call != nullptr && each.call->done;
    };
    const bool completed = !finding.divergences.empty() ||
                           std::any_of(finding.involved.begin(), finding.involved.end(), isDone);
    lines.push_back(
        cat("Calls that did not belong together ", completed ? "have completed" : "can complete",
            ", so tensors may hold wrong values."));
  } else if (
      lane != nullptr && lane->device && finding.urgency >= Urgency::Due && !finding.refused) {
    lines.emplace_back(
        "Once NCCL is aborted, GPU tensors may hold garbage: save them from on_hang, not after.");
  }
  if (finding.cause == Cause::Mismatch && finding.variant == Variant::Plain) {
    addMismatchRemedies(job, finding, lines);
  } else {
    lines.push_back(remedyFor(job, finding));
  }
  return lines;
}

} // namespace watchdog

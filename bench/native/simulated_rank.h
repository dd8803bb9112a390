#pragma once

#include <algorithm>
#include <array>
#include <iostream>
#include <set>

#include "../../tests/core/backend_traits.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/coordinator/messages.h"
#include "core/record/alarm_clock.h"
#include "core/sample/usual_waits.h"

namespace watchdog::simulation {

enum class Fault : uint8_t { Mismatch, Stall };

// Describes a job on GPUs, with tensor, pipeline and data parallelism. Each step makes several
// tensor-parallel calls, a receive from the stage before, and the gradients' all_reduce.
struct Script {
  static constexpr Rank kTensor = 8;
  static constexpr Rank kStages = 8;
  static constexpr Rank kReplica = kTensor * kStages;
  static constexpr Millis kStep = 1000;
  static constexpr Millis kReceiveAt = 600;
  static constexpr Millis kGradientsAt = 800;
  static constexpr Millis kStallTimeout = 3000;
  static constexpr uint64_t kTensorCalls = 200;

  Rank worldSize = 0;
  Fault fault = Fault::Mismatch;

  Rank suspect() const {
    return (worldSize / kReplica / 2 * kReplica) + (3 * kTensor) + 5;
  }
  // Returns how long after the fault a verdict is due. A stall must first reach its timeout.
  Millis dueAfter() const {
    return fault == Fault::Stall ? kStallTimeout : 0;
  }
  Millis timeout() const {
    return fault == Fault::Stall ? kStallTimeout : 600'000;
  }

  // Checks the verdict, and returns its figures as JSON. A stall's time counts from its deadline.
  std::string judge(const Report& report, double cpu, Millis sinceFault, int inquiries) const {
    const Cause expected = fault == Fault::Stall ? Cause::Stalled : Cause::Mismatch;
    if (report.cause != expected || report.suspects != RankSet({suspect()})) {
      throw std::runtime_error(cat("wrong verdict on rank ", suspect(), ": ", report.message));
    }
    std::cerr << report.message << "\n\n";
    return cat(
        R"({"cpu_s": )", std::to_string(cpu), R"(, "wall_s": )",
        std::to_string(static_cast<double>(sinceFault - dueAfter()) / 1000), R"(, "inquiries": )",
        inquiries, R"(, "message_lines": )", split(report.message, '\n').size(), R"(, "cause": ")",
        textsOf(report.cause).name, R"(", "suspect": )", report.suspects.lowest(), '}');
  }
};

inline Identity identityOf(const Script& script, Rank rank, Address address) {
  return {
      .rank = rank,
      .worldSize = script.worldSize,
      .nonce = mix(1, rank),
      .pid = 1000 + rank,
      .pidSpace = mix(2, rank / Script::kTensor),
      .host = cat("node-", rank / Script::kTensor),
      .address = std::move(address)};
}

// Makes the reports that the monitor would make for one rank of the script. Times count from the
// start of the job, and `faultAt` is the start of a step, or kNever.
class SimulatedRank {
 public:
  SimulatedRank(const Script& script, Rank rank)
      : script_(script),
        rank_(rank),
        stage_(stageOf(rank)),
        // The ranks' first reports are spread over one heartbeat.
        due_(static_cast<Millis>(mix(0, rank) >> 1U) % heartbeatOf(script.worldSize)) {
    addLane("default", RankSet::upTo(script.worldSize));
    addLane("mesh_tp", strided(rank - (rank % Script::kTensor), 1, Script::kTensor));
    addLane(
        "mesh_pp", strided(rank - (stage_ * Script::kTensor), Script::kTensor, Script::kStages));
    addLane(
        "mesh_dp",
        strided(rank % Script::kReplica, Script::kReplica, script.worldSize / Script::kReplica));
  }

  // Says whether the rank reports now: at its heartbeat, or when a wait becomes overdue or
  // unusually long. A real rank that is busy has used up its allowance for other early reports.
  bool isDue(Millis now, Millis faultAt) {
    const Place place = now < faultAt ? healthyAt(now) : stuckAfter(faultAt, now);
    const bool waits = place.waitsOn != kWorld && !lanes_[place.waitsOn].failed;
    const Millis seenFor = waits ? place.seenFor() : 0;
    const bool isOverdue = seenFor >= script_.timeout();
    isUnusual_ = usualWaits_.becomesUnusual(seenFor, now);
    isUnusual_ = (!std::exchange(wasOverdue_, isOverdue) && isOverdue) || isUnusual_;
    return now >= due_ || isUnusual_;
  }

  Status report(Millis now, Millis faultAt, const Inquiry* inquiry = nullptr) {
    while (due_ <= now) {
      due_ += heartbeatOf(script_.worldSize);
    }
    const Place place = now < faultAt ? healthyAt(now) : stuckAfter(faultAt, now);
    Status status{.inquiry = inquiry != nullptr ? inquiry->id : 0};
    status.isUnusual = std::exchange(isUnusual_, false);
    Snapshot& snapshot = status.snapshot;
    snapshot.warnAfter = 30'000;
    snapshot.awakeMicros = 1000 * now;
    snapshot.waitedMicros = 400 * now;
    snapshot.lanes = lanes_;
    if (place.waitsOn != kWorld && !snapshot.lanes[place.waitsOn].failed) {
      snapshot.waits.push_back(waitAt(place));
    }
    for (size_t at = 0; at < kGroups; ++at) {
      describe(at, place, inquiry, snapshot.lanes[at]);
      digest(at, place, status.digests);
    }
    if (inquiry != nullptr && inquiry->depth >= Depth::Stacks) {
      addStacks(*inquiry, snapshot);
    }
    return status;
  }

  void onVerdict(const Verdict& verdict) {
    for (LaneState& lane : lanes_) {
      lane.failed = std::count(verdict.lanes.begin(), verdict.lanes.end(), lane.id) > 0;
    }
  }

 private:
  enum Group : uint8_t { kWorld, kTensor, kPipeline, kData, kGroups };
  struct Place {
    uint64_t tensorCalls = 0;
    uint64_t receives = 0;
    uint64_t sends = 0;
    uint64_t dataCalls = 0;
    Group waitsOn = kWorld; // kWorld means that the rank is not waiting.
    Rank source = kNoRank; // The rank waits for a receive from this peer.
    Millis age = 0;
    bool isMismatched = false;

    Millis seenFor() const {
      return std::max<Millis>(age - kAlarmAfter, 0);
    }
    uint64_t issued(size_t group) const {
      return std::array<uint64_t, kGroups>{1, tensorCalls, 1, dataCalls}[group];
    }
  };

  static RankSet strided(Rank first, Rank stride, Rank count) {
    std::vector<Rank> members(count);
    for (Rank at = 0; at < count; ++at) {
      members[at] = first + (at * stride);
    }
    return RankSet(members);
  }
  void addLane(const char* label, const RankSet& members) {
    const LaneId id = mixText(members.hash(), label);
    lanes_.push_back(
        {.id = id,
         .group = cat(id % 10'000),
         .label = label,
         .members = members,
         .traits = traitsLike(true),
         .met = true});
  }

  static Rank stageOf(Rank rank) {
    return rank / Script::kTensor % Script::kStages;
  }
  static Place afterSteps(uint64_t steps) {
    return {steps * Script::kTensorCalls, steps, steps, steps};
  }

  Place healthyAt(Millis now) const {
    Place place = afterSteps(1 + (now / Script::kStep));
    const Millis into = now % Script::kStep;
    place.tensorCalls +=
        Script::kTensorCalls * std::min(into, Script::kReceiveAt) / Script::kReceiveAt;
    if (into >= Script::kGradientsAt) {
      ++place.receives;
      ++place.sends;
      ++place.dataCalls;
      place.waitsOn = kData;
      place.age = into - Script::kGradientsAt;
    } else if (into >= Script::kReceiveAt && stage_ > 0) {
      place.waitsOn = kPipeline;
      place.source = rank_ - Script::kTensor;
      place.age = into - Script::kReceiveAt;
    }
    return place;
  }

  // Returns where the fault leaves this rank. Every rank but a stalled one ends up waiting,
  // through a chain of up to three kinds of group.
  Place stuckAfter(Millis faultAt, Millis now) const {
    Place place = afterSteps(1 + (faultAt / Script::kStep));
    place.age = now - faultAt;
    const Rank suspect = script_.suspect();
    const bool stalls = script_.fault == Fault::Stall;
    if (stalls && rank_ == suspect) {
      return place;
    }
    if (stalls ? rank_ / Script::kReplica != suspect / Script::kReplica
               : rank_ % Script::kReplica == suspect % Script::kReplica) {
      ++place.dataCalls;
      place.waitsOn = kData;
      place.isMismatched = rank_ == suspect;
    } else if (stage_ == stageOf(suspect)) {
      ++place.tensorCalls;
      place.waitsOn = kTensor;
    } else {
      place.waitsOn = kPipeline;
      place.source = rank_ + (stage_ < stageOf(suspect) ? Script::kTensor : -Script::kTensor);
    }
    return place;
  }

  static Call callAt(size_t group, uint64_t slot, const Place& place) {
    const bool isOpen = group == place.waitsOn && group != kWorld && slot == place.issued(group);
    const bool isMismatched = isOpen && place.isMismatched;
    const int64_t count = isMismatched ? 1 : int64_t{1} << (20 + group);
    return {
        .slot = slot,
        .seq = slot,
        .signature = {.op = Op::AllReduce, .dtype = 6, .count = count, .bytes = 4 * count},
        .site = static_cast<SiteId>(1 + (isMismatched ? size_t{kGroups} : group)),
        .thread = 1,
        .done = !isOpen};
  }

  static Call transferWith(Op op, Rank peer, const Place& place) {
    const bool isOpen = op == Op::Recv && peer == place.source;
    Call call = callAt(kPipeline, 0, place);
    call.slot = call.seq = (op == Op::Send ? place.sends : place.receives) + (isOpen ? 1 : 0);
    call.signature.op = op;
    call.signature.peer = peer;
    call.done = !isOpen;
    return call;
  }

  Wait waitAt(const Place& place) const {
    const bool receives = place.waitsOn == kPipeline;
    Wait wait{
        .kind = receives ? WaitKind::Transfer : WaitKind::Collective,
        .lane = lanes_[place.waitsOn].id,
        .call = receives ? transferWith(Op::Recv, place.source, place)
                         : callAt(place.waitsOn, place.issued(place.waitsOn), place),
        .hold = Hold::Likely,
        .age = place.seenFor(),
        .counted = place.seenFor(),
        .limit = script_.timeout()};
    wait.id = (uint64_t{place.waitsOn} << 48U) | wait.call.slot;
    return wait;
  }

  void describe(size_t group, const Place& place, const Inquiry* inquiry, LaneState& lane) const {
    lane.issued = place.issued(group);
    const bool waits = group == place.waitsOn && group != kWorld && !lane.failed;
    const auto isShown = [&](uint64_t slot) {
      const auto covers = [&](const Focus& focus) {
        return focus.lane == lane.id && focus.first <= slot && slot <= focus.last;
      };
      return (waits && slot + 2 >= lane.issued) ||
             (inquiry != nullptr &&
              (slot == lane.issued ||
               std::any_of(inquiry->focus.begin(), inquiry->focus.end(), covers)));
    };
    const uint64_t reach = inquiry != nullptr ? digestSpan(script_.worldSize) : 3;
    for (uint64_t slot = lane.issued - std::min(lane.issued, reach) + 1; slot <= lane.issued;
         ++slot) {
      if (isShown(slot)) {
        lane.calls.push_back(callAt(group, slot, place));
      }
    }
    for (const Rank stage : {stage_ - 1, stage_ + 1}) {
      if (group == kPipeline && stage >= 0 && stage < Script::kStages) {
        const Rank peer = rank_ + ((stage - stage_) * Script::kTensor);
        lane.sequences.push_back({.last = transferWith(Op::Send, peer, place)});
        lane.sequences.push_back({.last = transferWith(Op::Recv, peer, place)});
      }
    }
  }

  // Adds a hash for each span of calls completed since the last report, and for the current span.
  void digest(size_t group, const Place& place, std::vector<Digest>& digests) {
    const uint64_t span = digestSpan(script_.worldSize);
    for (uint64_t& done = digested_[group]; done < place.issued(group);) {
      const uint64_t first = (done / span * span) + 1;
      done = std::min(first + span - 1, place.issued(group));
      const uint64_t hash = mix(done, callAt(group, done, place).signature.matchKey());
      digests.push_back({lanes_[group].id, first, done, hash});
    }
  }

  // Makes a stack of 36 frames, of which 6 are the user's. Unless `whole` is set, it keeps only
  // those and the library's innermost 5.
  static Stack stackAt(SiteId site, bool whole) {
    Stack stack;
    for (int32_t depth = 0; depth < 36; ++depth) {
      const auto line = static_cast<int32_t>((100 * site) + depth);
      if (depth % 6 == 5) {
        stack.push_back(
            {"/workspace/project/model/transformer.py", "forward_block", line, true,
             "hidden = self.layers[index](hidden, attention_mask)"});
      } else if (whole || depth < 5) {
        stack.push_back(
            {"/opt/venv/lib/python3.12/site-packages/torch/nn/modules/module.py",
             "_wrapped_call_impl", line});
      }
    }
    return stack;
  }

  void addStacks(const Inquiry& inquiry, Snapshot& snapshot) const {
    const bool isWitness = inquiry.witnesses.contains(rank_);
    const Wait* wait = snapshot.waits.empty() ? nullptr : snapshot.waits.data();
    const SiteId waitSite = wait != nullptr ? wait->call.site : 0;
    std::set<SiteId> sites = {waitSite};
    for (const LaneState& lane : snapshot.lanes) {
      const auto isOnIt = [&](const Focus& focus) { return focus.lane == lane.id; };
      for (const Call& call : lane.calls) {
        if (isWitness || std::any_of(inquiry.focus.begin(), inquiry.focus.end(), isOnIt)) {
          sites.insert(call.site);
        }
      }
    }
    for (const SiteId site : sites) {
      snapshot.sites.push_back({site, stackAt(site, isWitness && site == waitSite)});
    }
    snapshot.threads.push_back({1, "MainThread", true, false, Activity::Running});
    if (isWitness || wait == nullptr || (inquiry.depth == Depth::Activity && wait->age < 1000)) {
      snapshot.threads.edit()[0].stack = stackAt(waitSite, true);
    }
    snapshot.gpu = cat("0000:", 10 + (rank_ % Script::kTensor), ":00.0");
  }

  Script script_;
  Rank rank_;
  Rank stage_;
  Millis due_;
  UsualWaits usualWaits_;
  bool isUnusual_ = false;
  bool wasOverdue_ = false;
  std::vector<LaneState> lanes_;
  std::array<uint64_t, kGroups> digested_{};
};

} // namespace watchdog::simulation

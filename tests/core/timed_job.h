// Plays a job on a clock of its own, and gives the timelines that its ranks would send.
#pragma once

#include "core/base/hash.h"
#include "core/diagnose/slowdowns.h"
#include "core/wording/slowdowns.h"
#include "staged_job.h"

namespace watchdog::staged {

class TimedJob {
 public:
  using Ranks = std::vector<Rank>;

  explicit TimedJob(Rank size, bool isOnGpu = false)
      : all(RankSet::upTo(size).list()), job_(size), isOnGpu_(isOnGpu), ranks_(size) {}

  // The rank spends this long in a function that main() calls.
  void work(Rank rank, Millis time, const std::string& function, Doing doing = Doing::Code) {
    spend(rank, time * kMicrosPerMilli, function, doing, RunState::Asleep);
  }
  void workOnAll(Millis time) {
    for (const Rank rank : all) {
      work(rank, time, "forward");
    }
  }
  // The rank needs a CPU for `time`, and also waits `starved` for one.
  void compute(
      Rank rank,
      Millis time,
      Millis starved,
      const std::string& function = "forward",
      Doing doing = Doing::Code) {
    spend(rank, (time + starved) * kMicrosPerMilli, function, doing, RunState::Runnable);
    ranks_[rank].timeline.ran += time * kMicrosPerMilli;
    ranks_[rank].timeline.starved += starved * kMicrosPerMilli;
  }
  // Queues work on the rank's GPU, and lets its host go on.
  void launch(Rank rank, Millis time) {
    ranks_[rank].gpu = std::max(ranks_[rank].gpu, ranks_[rank].now) + (time * kMicrosPerMilli);
  }
  void synchronize() {
    for (const Rank rank : all) {
      spend(rank, ranks_[rank].gpu - ranks_[rank].now, "item", Doing::Gpu, RunState::Runnable);
    }
  }

  // With `overlaps`, the ranks go on working while the call is in flight.
  void allReduce(const Ranks& members, bool overlaps = false, uint64_t phase = 0) {
    meet(members, {.phase = phase}, overlaps);
  }
  void send(Rank from, Rank to) {
    meet({from, to}, {.signature = {.op = Op::Send}}, false);
  }

  Timelines finish() {
    Timelines timelines;
    for (const Rank rank : all) {
      Timeline& timeline = timelines[rank] = ranks_[rank].timeline;
      timeline.until = ranks_[rank].now;
      timeline.cpus = cpus;
    }
    return timelines;
  }
  std::vector<Slowdown> slowdowns() {
    const Timelines timelines = finish();
    std::vector<Slowdown> found = findSlowdowns(job_, timelines, chargeWaits(timelines));
    for (Slowdown& each : found) {
      each.text = describeSlowdown(job_, each, timelines.size());
    }
    return found;
  }
  std::string warnings() {
    std::vector<std::string> texts;
    for (const Slowdown& each : slowdowns()) {
      texts.push_back(each.text);
    }
    return join(texts, "\n");
  }

  const Ranks all;
  uint32_t cpus = 64;

 private:
  struct Own {
    Micros now = 0;
    Micros gpu = 0;
    Micros turn = 0;
    Timeline timeline{.thread = 1};
  };

  void spend(Rank rank, Micros time, const std::string& function, Doing doing, RunState state) {
    constexpr Micros kGap = kShortestSampleGapMicros;
    Own& own = ranks_[rank];
    own.now += std::max<Micros>(time, 0);
    const auto line = static_cast<int32_t>(function.size());
    const auto moment = [&] {
      return (own.turn * kGap) + static_cast<Micros>(mix(0, own.turn) % kGap);
    };
    for (; moment() < own.now; ++own.turn) {
      const auto place = static_cast<uint32_t>(own.timeline.places.size());
      own.timeline.places.push_back(
          {{"train.py", function, line, true}, {"train.py", "main", 100 + line, true}});
      own.timeline.samples.push_back({moment(), place, doing, state});
    }
  }

  Micros arrivalOf(Rank rank) const {
    return std::max(ranks_[rank].now, isOnGpu_ ? ranks_[rank].gpu : 0);
  }
  // A GPU's progress is seen only at the next poll.
  Micros seen(Micros time) const {
    return isOnGpu_ ? (time + kPollGap - 1) / kPollGap * kPollGap : time;
  }

  void meet(const Ranks& members, TimedCall call, bool overlaps) {
    const bool transfers = isTransfer(call.signature.op);
    Micros end = 0;
    for (const Rank rank : members) {
      end = std::max(end, arrivalOf(rank) + 100);
    }
    call.slot = ++calls_;
    call.thread = 1;
    for (const Rank rank : members) {
      Own& own = ranks_[rank];
      own.timeline.groups.push_back({RankSet(members).hash(), "", isOnGpu_});
      call.group = isOnGpu_ ? 0 : static_cast<uint32_t>(own.timeline.groups.size() - 1);
      if (transfers) {
        const bool sends = rank == members[0];
        call.signature = {.op = sends ? Op::Send : Op::Recv, .peer = members[sends ? 1 : 0]};
      }
      call.issued = own.now;
      call.began = seen(arrivalOf(rank));
      call.ended = seen(end);
      own.timeline.calls.push_back(call);
      if (!overlaps && isOnGpu_) {
        own.gpu = end;
      } else if (!overlaps) {
        spend(rank, end - own.now, "", Doing::Call, RunState::OnLock);
      }
    }
  }

  StagedJob job_;
  const bool isOnGpu_;
  std::vector<Own> ranks_;
  uint64_t calls_ = 0;
};

} // namespace watchdog::staged

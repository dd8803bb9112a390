// Builds by hand what the coordinator knows after an inquiry.
#pragma once

#include "backend_traits.h"
#include "core/base/text.h"
#include "core/model/job.h"

namespace watchdog::staged {

constexpr LaneId kWorld = 1;
constexpr Millis kWarnAfter = 30'000;
constexpr Millis kTimeout = 60'000;
constexpr Millis kSettled = 2000;

inline Signature floats(Op op, int64_t count = 4, Rank peer = kNoRank) {
  return {.op = op, .dtype = 6, .peer = peer, .count = count, .bytes = 4 * count};
}
inline const Signature kAllReduce = floats(Op::AllReduce);
inline const Signature kBarrier{};

inline Stack lineOfScript(int line) {
  return {{"/app/train.py", "main", line, true, "step()"}};
}

// Every rank is alive and in its own code until told otherwise.
struct StagedJob : Job {
  explicit StagedJob(Rank size, bool device = false) {
    members.resize(size);
    for (Rank rank = 0; rank < size; ++rank) {
      members[rank].identity = {rank, size, 1, 100 + rank, 0, cat("node", rank / 8)};
      members[rank].presence = Presence::Live;
      of(rank).warnAfter = kWarnAfter;
      of(rank).othersMayCall = true;
      of(rank).threads = {{1, "MainThread", true, false, Activity::Asleep, lineOfScript(7)}};
    }
    addGroup("default", RankSet::upTo(size).list(), device);
  }

  Snapshot& of(Rank rank) {
    return members[rank].snapshot;
  }

  LaneState& laneOf(Rank rank, LaneId id = kWorld) {
    auto& lanes = of(rank).lanes;
    return *std::find_if(lanes.begin(), lanes.end(), [&](auto& each) { return each.id == id; });
  }

  LaneId addGroup(const std::string& label, const std::vector<Rank>& ranks, bool device = false) {
    const LaneState lane{++lanes_, label, label, RankSet(ranks), traitsLike(device)};
    for (const Rank rank : ranks) {
      of(rank).lanes.push_back(lane);
    }
    return lane.id;
  }

  SiteId addSite(Rank rank, Stack stack) {
    auto& sites = of(rank).sites.edit();
    sites.push_back({static_cast<SiteId>(sites.size() + 1), std::move(stack)});
    return sites.back().id;
  }

  // A collective that has ended.
  Call& complete(Rank rank, const Signature& signature, LaneId id = kWorld) {
    LaneState& lane = laneOf(rank, id);
    const uint64_t slot = ++lane.issued;
    const SiteId site = addSite(rank, lineOfScript(40 + static_cast<int>(signature.op)));
    return lane.calls.edit().emplace_back(Call{slot, slot, signature, site, 0, 1, true});
  }

  // A collective or a transfer in which the rank's only thread is blocked.
  Wait& block(Rank rank, const Signature& signature, Millis age = kSettled, LaneId id = kWorld) {
    const bool transfer = isTransfer(signature.op);
    Wait& wait = enter(rank, transfer ? WaitKind::Transfer : WaitKind::Collective, age);
    wait.lane = id;
    if (transfer) {
      wait.call = {1, 1, signature, wait.call.site, 1};
      laneOf(rank, id).sequences.push_back({0, wait.call});
    } else {
      Call& call = complete(rank, signature, id);
      call.done = false;
      wait.call = call;
    }
    return wait;
  }

  Wait& enter(Rank rank, WaitKind kind, Millis age, std::string name = "") {
    const bool holds = kind != WaitKind::Section && kind != WaitKind::Loader;
    of(rank).othersMayCall = of(rank).othersMayCall && !holds;
    return of(rank).waits.emplace_back(
        Wait{
            .id = of(rank).waits.size() + 1,
            .kind = kind,
            .call = {.site = addSite(rank, lineOfScript(20)), .thread = 1},
            .hold = holds ? Hold::Certain : Hold::None,
            .age = age,
            .counted = age,
            .limit = kTimeout,
            .name = std::move(name)});
  }

  void blockAllBut(Rank absent, const Signature& signature, Millis age = kSettled) {
    for (Rank rank = 0; rank < size(); ++rank) {
      if (rank != absent) {
        block(rank, signature, age);
      }
    }
  }

  // Ranks 0 and 1 each wait for the other's message.
  void receiveFromEachOther(Millis age = kSettled) {
    block(0, floats(Op::Recv, 4, 1), age);
    block(1, floats(Op::Recv, 4, 0), age);
  }

  // The ranks below `joined` are in init_process_group, and the others have not been heard from.
  void initialize(Rank joined, Millis age) {
    for (Rank rank = 0; rank < size(); ++rank) {
      of(rank).lanes.clear();
      enter(rank, WaitKind::Init, age).members = RankSet::upTo(size());
    }
    members.resize(joined);
  }

  void makeGroup(Rank rank, const std::vector<Rank>& ranks, Millis age = kSettled) {
    enter(rank, WaitKind::NewGroup, age, "1").members = RankSet(ranks);
  }

  void leave(Rank rank, Life life, Millis since = 0) {
    of(rank).life = life;
    members[rank].presence = Presence::Dead;
    members[rank].absentFor = since;
  }

  // The rank passed a line `count` times, in the collectives `first` to `last`.
  void pass(Rank rank, int line, uint64_t count, uint64_t first, uint64_t last) {
    laneOf(rank).siteCounts.push_back({addSite(rank, lineOfScript(line)), count, first, last});
    laneOf(rank).issued += count;
  }

 private:
  LaneId lanes_ = 0;
};

} // namespace watchdog::staged

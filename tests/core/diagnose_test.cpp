#include <catch2/catch.hpp>

#include "core/causes/causes.h"
#include "core/diagnose/wait_graph.h"
#include "core/record/splits.h"
#include "core/wording/explain.h"
#include "staged_job.h"

namespace watchdog::staged {
namespace {

// The urgency, the cause and the suspects.
std::string outcome(const Job& job) {
  constexpr std::array kUrgencies{"suspected ", "warned ", "due ", "proven "};
  const auto finding = diagnose(job).finding;
  return finding ? cat(kUrgencies.at(static_cast<size_t>(finding->urgency)),
                       textsOf(finding->cause).name, ": ", RankSet(finding->suspects).describe())
                 : "nothing";
}

Finding findingOf(const Job& job) {
  return diagnose(job).finding.value();
}

std::string scopeOf(const Job& job) {
  return RankSet(findingOf(job).scope).describe();
}

} // namespace

TEST_CASE("A mismatch blames the minority", "[diagnose]") {
  StagedJob job(4);
  job.block(0, kBarrier, 20);
  job.block(1, kAllReduce, 20);
  CHECK(outcome(job) == "proven mismatch: no rank");
  CHECK(findingOf(job).stuck.rank == 0);
  CHECK(findingOf(job).awaitsMembers);

  job.block(2, kAllReduce, 20);
  job.block(3, kAllReduce, 20);
  CHECK(outcome(job) == "proven mismatch: rank 0");
  CHECK(findingOf(job).stuck.rank == 1);
  CHECK_FALSE(findingOf(job).awaitsMembers);
  CHECK_FALSE(findingOf(job).tainted);
}

TEST_CASE("A mismatch waits for a member that has yet to join, not a dead one", "[diagnose]") {
  StagedJob job(3);
  job.block(0, floats(Op::Barrier), 20);
  job.block(1, kAllReduce, 20);
  job.members[2] = {};
  CHECK(findingOf(job).awaitsMembers);
  job.members[2].presence = Presence::Dead;
  CHECK_FALSE(findingOf(job).awaitsMembers);
}

TEST_CASE("A mismatch that completed is found, and taints the job", "[diagnose]") {
  StagedJob job(3);
  job.complete(0, kAllReduce);
  job.complete(1, kAllReduce).signature.dtype = 3;
  SECTION("on the ranks that made it") {
    job.complete(2, kAllReduce);
    CHECK(outcome(job) == "proven mismatch: rank 1");
    CHECK(findingOf(job).tainted);
  }
  SECTION("on the member that is left when they are gone") {
    job.leave(0, Life::Finished);
    job.leave(1, Life::Finished);
    CHECK(scopeOf(job) == "rank 2");
  }
}

TEST_CASE("A mismatch in flight taints the job if the backend can complete it", "[diagnose]") {
  const bool device = GENERATE(false, true);
  const auto taints = [&](const Signature& one, const Signature& other) {
    StagedJob job(2, device);
    job.block(0, one);
    job.block(1, other);
    return findingOf(job).tainted;
  };
  Signature integers = kAllReduce;
  integers.dtype = 3;
  CHECK(taints(kAllReduce, integers));
  CHECK(taints(floats(Op::Broadcast, 2, 0), floats(Op::Broadcast, 4, 0)));
  CHECK(taints(floats(Op::Broadcast, 4, 0), floats(Op::Broadcast, 4, 1)) == device);
  CHECK(taints(kAllReduce, floats(Op::AllReduce, 9)) == device);
}

TEST_CASE("Different calls are no mismatch", "[diagnose]") {
  StagedJob job(2);
  job.block(0, kBarrier);
  job.block(1, kAllReduce);
  SECTION("when the counts began apart and have drifted") {
    job.laneOf(0).base = 5;
    job.laneOf(0).drifted = true;
  }
  SECTION("when a verdict has dealt with them") {
    job.laneOf(1).failed = true;
  }
  SECTION("when one is a monitored barrier with its own timeout") {
    job.laneOf(0).calls.edit()[0].signature = {.op = Op::MonitoredBarrier, .timed = true};
  }
  CHECK(outcome(job) == "nothing");
}

TEST_CASE("A call that one member has gone past gets a closer look", "[diagnose]") {
  StagedJob job(2, true);
  job.block(0, kAllReduce);
  job.complete(1, floats(Op::Broadcast, 4, 1));
  CHECK(outcome(job) == "proven mismatch: no rank");

  job.laneOf(1).calls.clear();
  CHECK(outcome(job) == "suspected transport: no rank");
  CHECK(findingOf(job).focus() == Focus{kWorld, 0, 1});
}

TEST_CASE("Splits that are no transposes blame the rank in every dispute", "[diagnose]") {
  StagedJob job(3);
  for (const Rank rank : {0, 1, 2}) {
    Call& call = job.complete(rank, {.op = Op::AllToAll, .bytes = Signature::kAnySize});
    call.sendBytes = call.recvBytes = {4, 4, 4};
  }
  CHECK(outcome(job) == "nothing");
  job.laneOf(2).calls.edit()[0].sendBytes = {8, 8, 4};
  job.laneOf(2).calls.edit()[0].balance = 1;
  CHECK(outcome(job) == "proven mismatch: rank 2");
  CHECK(findingOf(job).variant == Variant::Splits);
}

TEST_CASE("In a large group, sums stand in for the splits of all but the witnesses", "[diagnose]") {
  constexpr Rank kSize = 200;
  const int wrongSizes = GENERATE(1, 3);
  StagedJob job(kSize);
  const std::vector<Rank> ranks = RankSet::upTo(kSize).list();
  for (const Rank rank : ranks) {
    std::vector<int64_t> send(kSize, 4);
    const std::vector<int64_t> receive = send;
    std::fill_n(send.begin() + 70, rank == 123 ? wrongSizes : 0, 8);
    Splits splits(ranks, rank);
    Call& call = job.complete(rank, {.op = Op::AllToAll, .bytes = Signature::kAnySize});
    call.balance = splits.balance(send, receive);
    splits.remember(call.slot, send, receive);
    splits.fill(call);
    if (rank != 70 && rank != 123) {
      call.sendBytes = call.recvBytes = {};
    }
  }
  CHECK(
      outcome(job) == (wrongSizes == 1 ? "proven mismatch: no rank" : "proven mismatch: rank 123"));
  CHECK(findingOf(job).witnesses == (wrongSizes == 1 ? std::vector{70, 123} : std::vector{123}));
  CHECK_THAT(
      explain(job, findingOf(job)).message, Catch::StartsWith("rank 123 sends 8 bytes to rank 70"));
}

TEST_CASE("Many receives from any rank list each member about once", "[diagnose]") {
  constexpr Rank kSize = 500;
  StagedJob job(kSize);
  job.blockAllBut(77, floats(Op::Recv), kTimeout);
  size_t listed = 0;
  for (const Meeting& meeting : WaitGraph(job).meetings) {
    listed += meeting.missing.size();
  }
  CHECK(listed <= 2 * size_t{kSize});
  CHECK(outcome(job) == "due stalled: rank 77");
  job.block(77, floats(Op::Recv), kTimeout);
  CHECK(outcome(job) == "due deadlock: no rank");
}

TEST_CASE("Calls that do not complete single out what they have in common", "[diagnose]") {
  using Names = std::vector<std::string>;
  StagedJob job(32);
  const auto blockOn = [&](const std::vector<Rank>& ranks) {
    const LaneId lane = job.addGroup("some", ranks);
    for (const Rank rank : ranks) {
      job.block(rank, kAllReduce, kTimeout + kSettled, lane);
    }
  };
  const auto hosts = [&] { return explain(job, findingOf(job)).suspectHosts; };
  SECTION("every host is in the call") {
    blockOn({0, 8, 16, 24});
    CHECK(hosts().empty());
  }
  SECTION("two hosts are") {
    blockOn({8, 16});
    CHECK(hosts() == Names{"node1", "node2"});
  }
  SECTION("two calls share a host") {
    blockOn({0, 8, 16});
    blockOn({17, 24});
    CHECK(hosts() == Names{"node2"});
  }
  CHECK(outcome(job) == "due transport: no rank");
}

TEST_CASE("A receive may be larger than its send, but not smaller", "[diagnose]") {
  const int64_t room = GENERATE(3, 4, 5);
  StagedJob job(2);
  job.block(0, floats(Op::Send, 4, 1));
  job.block(1, floats(Op::Recv, room, 0));
  if (GENERATE(false, true)) { // the sender has gone on to its next message
    job.of(0).waits.clear();
    auto& sequences = job.laneOf(0).sequences;
    sequences.insert(sequences.begin(), {0, {2, 2, floats(Op::Send, 100, 1)}});
  }
  CHECK(outcome(job) == (room < 4 ? "proven mismatch: no rank" : "nothing"));
}

TEST_CASE("A cycle takes in those who wait for it, and nobody else", "[diagnose]") {
  StagedJob job(5);
  job.block(0, kAllReduce, kSettled, job.addGroup("a", {0, 1}));
  job.block(1, kAllReduce, kSettled, job.addGroup("b", {1, 2}));
  CHECK(outcome(job) == "nothing");
  job.block(2, floats(Op::Recv, 4, 0));
  job.block(3, kBarrier, kSettled, job.addGroup("c", {2, 3}));
  CHECK(outcome(job) == "proven deadlock: no rank");
  CHECK(findingOf(job).cycle.size() == 3);
  CHECK(findingOf(job).stuck.rank == 0);
  CHECK(scopeOf(job) == "ranks 0-3");
}

TEST_CASE("A cycle that may yet break warns, and is due at the timeout", "[diagnose]") {
  const Millis age = GENERATE(kSettled, kTimeout);
  StagedJob job(2);
  job.receiveFromEachOther(age);
  SECTION("another thread may call") {
    job.of(1).othersMayCall = true;
  }
  SECTION("a wait has its own timeout") {
    job.of(1).waits[0].timed = true;
  }
  SECTION("a thread is not known to be blocked") {
    job.of(1).waits[0].hold = Hold::Likely;
  }
  SECTION("the transfers cannot be counted") {
    job.laneOf(1).sequencesExact = false;
  }
  CHECK(outcome(job) == (age == kTimeout ? "due deadlock: no rank" : "warned deadlock: no rank"));
}

TEST_CASE("Waits that can still end are no cycle", "[diagnose]") {
  StagedJob job(3);
  job.receiveFromEachOther();
  SECTION("a receive that nobody waits for") {
    job.of(0).waits[0].hold = Hold::None;
  }
  SECTION("a receive from any rank, while a third is free") {
    job.of(0).waits[0].call.signature.peer = kNoRank;
  }
  SECTION("a second thread whose call has all its members") {
    job.block(0, floats(Op::Send, 4, 2)).call.thread = 2;
    job.block(2, floats(Op::Recv, 4, 0));
  }
  CHECK(outcome(job) == "nothing");
}

TEST_CASE("Kernels queued in opposite orders are a cycle", "[diagnose]") {
  StagedJob job(2, true);
  const LaneId other = job.addGroup("other", {0, 1}, true);
  for (const Rank rank : {0, 1}) {
    const WaitId first = job.block(rank, kAllReduce, kSettled, rank == 0 ? kWorld : other).id;
    Wait& second = job.block(rank, kAllReduce, kSettled, rank == 0 ? other : kWorld);
    second.started = false;
    second.behind = first;
    second.hold = job.of(rank).waits[0].hold = Hold::None; // the hosts run ahead
  }
  CHECK(outcome(job) == "proven deadlock: no rank");
  CHECK(findingOf(job).lanes == std::vector{kWorld, other});
}

TEST_CASE("A rank that is needed and has left is blamed at once", "[diagnose]") {
  const auto [life, expected] = GENERATE(
      table<Life, std::string>({
          {Life::Finished, "proven finished: rank 1"},
          {Life::Crashed, "proven crashed: rank 1"},
          {Life::Running, "proven lost: rank 1"},
      }));
  StagedJob job(3);
  job.leave(1, life, kSettled);
  CHECK(outcome(job) == "nothing");
  job.blockAllBut(1, kAllReduce);
  CHECK(outcome(job) == expected);
  CHECK(scopeOf(job) == "ranks 0, 2");
}

TEST_CASE("A rank that destroyed a Gloo group is blamed once its connections close", "[diagnose]") {
  StagedJob job(2);
  job.leave(1, Life::Destroyed, kSettled);
  job.block(0, kAllReduce);
  CHECK(outcome(job) == "nothing");
  job.of(0).waits[0].error = "Connection closed by peer";
  CHECK(outcome(job) == "proven finished: rank 1");
  job.of(1).crash.type = "KeyError";
  CHECK(outcome(job) == "proven crashed: rank 1");
}

TEST_CASE("A rank that left is not blamed", "[diagnose]") {
  StagedJob job(2);
  job.leave(1, Life::Finished, kSettled);
  SECTION("after doing its part") {
    job.complete(1, kAllReduce);
    job.block(0, kAllReduce);
  }
  SECTION("for a receive that nobody waits for") {
    job.block(0, floats(Op::Recv, 4, 1)).hold = Hold::None;
  }
  SECTION("while its exit hooks may still call") {
    job.members[1].presence = Presence::Live;
    job.of(1).life = Life::Exiting;
    job.block(0, kAllReduce);
  }
  CHECK(outcome(job) == "nothing");
}

TEST_CASE("A rank that left during its send is blamed, unless that had ended", "[diagnose]") {
  StagedJob job(2);
  job.block(0, floats(Op::Recv, 4, 1));
  job.block(1, floats(Op::Send, 4, 0));
  job.leave(1, Life::Crashed, kSettled);
  CHECK(outcome(job) == "proven crashed: rank 1");
  job.laneOf(1).sequences[0].last.done = true;
  CHECK(outcome(job) == "nothing");
}

TEST_CASE("A closed channel needs the backend's error or the timeout", "[diagnose]") {
  StagedJob job(2);
  job.members[1].presence = Presence::Closed;
  Wait& wait = job.block(0, kAllReduce);
  CHECK(outcome(job) == "nothing");
  wait.counted = kTimeout;
  CHECK(outcome(job) == "due lost: rank 1");
  wait.error = "Connection closed by peer";
  CHECK(outcome(job) == "proven lost: rank 1");
}

TEST_CASE("Of several departures, the most abrupt is the cause", "[diagnose]") {
  StagedJob job(4);
  job.block(0, kAllReduce);
  job.leave(1, Life::Finished);
  job.leave(2, Life::Crashed);
  CHECK(outcome(job) == "proven crashed: rank 2");
  job.leave(3, Life::Running, kSettled);
  CHECK(outcome(job) == "proven lost: rank 3");
}

TEST_CASE("Time alone warns, and then blames the end of the chain", "[diagnose]") {
  const auto [age, expected] = GENERATE(
      table<Millis, std::string>({
          {kWarnAfter - 1, "nothing"},
          {kWarnAfter, "warned stalled: rank 2"},
          {kTimeout - 1, "warned stalled: rank 2"},
          {kTimeout, "due stalled: rank 2"},
      }));
  StagedJob job(4);
  job.block(0, kAllReduce, age, job.addGroup("a", {0, 1}));
  job.block(1, kAllReduce, kSettled, job.addGroup("b", {1, 2}));
  CHECK(outcome(job) == expected);
  if (age == kTimeout) {
    CHECK(scopeOf(job) == "ranks 0-2");
  }
}

TEST_CASE("Gloo's own timeout goes only to the ranks that torch would give it to", "[diagnose]") {
  StagedJob job(2);
  job.block(0, kAllReduce, kTimeout).torchLimit = true;
  CHECK(scopeOf(job) == "rank 0");
  CHECK(findingOf(job).spared == std::vector<Rank>{1});
}

TEST_CASE("A call that all made is the transport's fault, whoever is behind it", "[diagnose]") {
  StagedJob job(3);
  const LaneId pair = job.addGroup("pair", {1, 2});
  job.block(0, kBarrier, kTimeout + 1);
  job.block(1, kAllReduce, kSettled, pair);
  Wait& last = job.block(2, kAllReduce, kSettled, pair);
  CHECK(outcome(job) == "nothing"); // it may only be slow
  last.age = 5 * kSettled;
  CHECK(outcome(job) == "due transport: no rank");
  CHECK(findingOf(job).stuck.lane == pair);
  CHECK(scopeOf(job) == "ranks 0-2");
}

TEST_CASE("A call that the last member has only just joined gets time", "[diagnose]") {
  StagedJob job(2);
  job.block(0, kAllReduce, kTimeout);
  job.block(1, kAllReduce, 10);
  CHECK(outcome(job) == "nothing");
}

TEST_CASE("A call that all made is logged once the last of them has waited long", "[diagnose]") {
  StagedJob job(2, GENERATE(false, true));
  job.block(0, kAllReduce, kWarnAfter + kSettled).torchLimit = true;
  Wait& last = job.block(1, kAllReduce, kWarnAfter - 1);
  last.torchLimit = true;
  CHECK(outcome(job) == "nothing");
  last.age = last.counted = kWarnAfter;
  CHECK(outcome(job) == "warned transport: no rank");
}

TEST_CASE("A slow message to a receive from any rank is no cycle", "[diagnose]") {
  StagedJob job(2);
  job.block(0, floats(Op::Send, 4, 1));
  Wait& receive = job.block(1, floats(Op::Recv));
  job.laneOf(1).sequencesExact = false;
  CHECK(outcome(job) == "nothing");
  receive.tag = 7;
  CHECK(outcome(job) == "warned deadlock: no rank");
}

TEST_CASE("A device that never reaches a call is blamed", "[diagnose]") {
  StagedJob job(2, true);
  job.block(0, kAllReduce, kTimeout);
  job.block(1, kAllReduce, kTimeout).started = false;
  CHECK(outcome(job) == "due stalled: rank 1");
  CHECK(findingOf(job).variant == Variant::DeviceBusy);
}

TEST_CASE("An abort takes in the peers of the kernels queued behind it", "[diagnose]") {
  const bool device = GENERATE(false, true);
  StagedJob job(3, device);
  job.block(0, kAllReduce, kSettled, job.addGroup("a", {0, 1}, device));
  job.leave(1, Life::Crashed);
  const LaneId other = job.addGroup("b", {0, 2}, device);
  job.block(0, kAllReduce, kSettled, other);
  job.block(2, kAllReduce, kSettled, other);
  CHECK(scopeOf(job) == (device ? "ranks 0, 2" : "rank 0"));
}

TEST_CASE("Waiters honour a longer section until it is overdue itself", "[diagnose]") {
  StagedJob job(2);
  const WaitId waiter = job.block(0, kBarrier, kTimeout).id;
  Wait& section = job.enter(1, WaitKind::Section, kTimeout, "checkpoint");
  section.limit = 10 * kTimeout;
  CHECK(outcome(job) == "nothing");
  CHECK(diagnose(job).extended == std::vector{ExtendedWait{0, waiter, section.limit}});
  section.age = section.counted = section.limit;
  CHECK(outcome(job) == "due stalled: rank 1");
}

TEST_CASE("A short section is blamed, unless a call holds it up", "[diagnose]") {
  StagedJob job(2);
  job.enter(0, WaitKind::Section, kSettled, "step").limit = kSettled;
  CHECK(outcome(job) == "due stalled: rank 0");
  CHECK(scopeOf(job) == "rank 0");
  job.block(0, kAllReduce);
  CHECK(outcome(job) == "due stalled: rank 1");
}

TEST_CASE("DataLoaders with no deadline only warn, even when all ranks hang", "[diagnose]") {
  StagedJob job(2);
  job.enter(0, WaitKind::Loader, 100 * kTimeout).limit = kNever;
  job.enter(1, WaitKind::Loader, 99 * kTimeout).limit = kNever;
  CHECK(outcome(job) == "warned stalled: ranks 0-1");
}

TEST_CASE("A rank in a debugger is reported, and nothing times out", "[diagnose]") {
  StagedJob job(2);
  job.of(1).inDebugger = true;
  job.enter(0, WaitKind::Section, 2 * kTimeout, "step");
  job.block(0, kAllReduce, 2 * kTimeout);
  CHECK(outcome(job) == "warned stalled: rank 1");
  CHECK(diagnose(job).extended.size() == 2);
}

TEST_CASE("A group with unknown members only warns", "[diagnose]") {
  StagedJob job(1);
  job.laneOf(0).members = {};
  job.block(0, kAllReduce, 10 * kTimeout);
  CHECK(outcome(job) == "warned transport: no rank");
}

TEST_CASE("A rank without the watchdog is unknown, not guilty", "[diagnose]") {
  StagedJob job(3);
  job.blockAllBut(2, kAllReduce, kTimeout);
  job.members.resize(2);
  CHECK(outcome(job) == "due stalled: no rank");
  CHECK(scopeOf(job) == "ranks 0-1");
}

TEST_CASE("init_process_group names who is missing or disagrees", "[diagnose]") {
  StagedJob job(4);
  SECTION("missing, at the timeout") {
    job.initialize(3, kTimeout);
    CHECK(outcome(job) == "due rendezvous: rank 3");
  }
  SECTION("disagrees, at once") {
    job.initialize(3, 20);
    CHECK(outcome(job) == "nothing");
    job.members[1].identity.worldSize = 8;
    CHECK(outcome(job) == "proven rendezvous: rank 1");
    job.members[2].twin = job.members[2].identity;
    CHECK(outcome(job) == "proven rendezvous: rank 2");
  }
}

TEST_CASE("A cycle within one new_group call blames its lists of members", "[diagnose]") {
  StagedJob job(3);
  job.block(0, kAllReduce, kSettled, job.addGroup("1", {0, 1}));
  job.of(1).lanes.pop_back();
  job.block(1, kAllReduce, kSettled, job.addGroup("1", {0, 1, 2}));
  job.of(0).lanes.pop_back();
  CHECK(outcome(job) == "proven deadlock: no rank");

  job.of(0).formed.push_back({"1", RankSet({0, 1})});
  job.of(1).formed.push_back({"1", RankSet({0, 1, 2})});
  CHECK(outcome(job) == "proven rendezvous: no rank");
  CHECK(scopeOf(job) == "ranks 0-1");
  CHECK_THAT(
      explain(job, findingOf(job)).message,
      Catch::StartsWith(
          "rank 0 called new_group for ranks 0-1 where rank 1 called it for ranks 0-2"));
}

TEST_CASE("new_group needs its members, with the same list", "[diagnose]") {
  StagedJob job(4);
  job.makeGroup(0, {0, 1, 2});
  job.makeGroup(1, {0, 1, 2});
  CHECK(outcome(job) == "nothing");
  SECTION("a non-member may give another list") {
    job.of(3).formed.push_back({"1", RankSet({3})});
    CHECK(outcome(job) == "nothing");
  }
  SECTION("a member may not") {
    job.makeGroup(2, {2, 3});
    CHECK(outcome(job) == "proven rendezvous: rank 2");
  }
  SECTION("a member that waits for them instead closes a cycle") {
    job.block(2, floats(Op::Recv, 4, 0));
    CHECK(outcome(job) == "proven deadlock: no rank");
  }
  SECTION("a member that is elsewhere is named at the timeout") {
    job.of(0).waits[0].counted = kTimeout;
    CHECK(outcome(job) == "due rendezvous: rank 2");
  }
}

TEST_CASE("Ranks on one GPU are named when NCCL refuses them", "[diagnose]") {
  StagedJob job(3, true);
  job.of(0).gpuClaim = job.of(2).gpuClaim = 1;
  job.of(1).gpuClaim = 2;
  Wait& first = job.block(0, kAllReduce);
  first.connecting = true;
  CHECK(outcome(job) == "nothing");
  first.error = "invalid usage";
  CHECK(outcome(job) == "proven rendezvous: ranks 0, 2");
  job.members[2].identity.host = "another";
  CHECK(outcome(job) != "proven rendezvous: ranks 0, 2");
}

TEST_CASE("A call on another GPU is a fault once a peer stays or torch refuses", "[diagnose]") {
  StagedJob job(2, true);
  Wait& moved = job.block(1, kAllReduce);
  moved.connecting = moved.onOtherGpu = true;
  SECTION("all ranks may move") {
    Wait& other = job.block(0, kAllReduce);
    other.connecting = other.onOtherGpu = true;
    CHECK(outcome(job) == "nothing");
  }
  SECTION("and one of them may have connected already") {
    job.block(0, kAllReduce).onOtherGpu = true;
    CHECK(outcome(job) == "nothing");
  }
  SECTION("a call that is to be refused sets up no communicator") {
    moved.connecting = false;
    job.block(0, kAllReduce);
    CHECK(outcome(job) == "nothing");
  }
  SECTION("a peer uses the communicator that it had") {
    job.block(0, kAllReduce);
    CHECK(outcome(job) == "proven rendezvous: rank 1");
    CHECK(scopeOf(job) == "ranks 0-1");
  }
  SECTION("a refusal can be caught, so it fails nothing else") {
    moved.error = "Expected tensor on cuda:1";
    job.block(0, kAllReduce);
    CHECK(scopeOf(job) == "rank 1");
    CHECK(findingOf(job).lanes.empty());
  }
}

TEST_CASE("Groups that share their abort fail together", "[diagnose]") {
  const bool shares = GENERATE(false, true);
  StagedJob job(3, true);
  const LaneId pair = job.addGroup("pair", {0, 1}, true);
  for (Rank rank = 0; rank < job.size(); ++rank) {
    for (LaneState& lane : job.of(rank).lanes) {
      if (shares) {
        lane.traits.add(Trait::SharesAbort);
      }
    }
  }
  job.block(0, kAllReduce, kSettled, pair);
  job.block(1, kBarrier, kSettled, pair);
  CHECK(findingOf(job).lanes == (shares ? std::vector{kWorld, pair} : std::vector{pair}));
}

TEST_CASE("The first divergence comes from the counts of call sites", "[diagnose]") {
  StagedJob job(2);
  job.pass(0, 55, 5000, 1, 5000);
  SECTION("a line that only one rank passed") {
    job.pass(1, 55, 4999, 1, 5000);
    job.pass(1, 90, 1, 12, 12);
    job.block(0, kAllReduce);
    job.leave(1, Life::Finished);
    const Finding finding = findingOf(job);
    REQUIRE(finding.divergences.size() == 2);
    CHECK(finding.divergences[0].stack->front().line == 90);
    CHECK(finding.divergences[0].firstSeq == 12);
    CHECK(finding.tainted);
  }
  SECTION("but not two branches that always met") {
    job.pass(1, 57, 5000, 1, 5000);
    job.block(0, kAllReduce);
    job.block(1, kBarrier);
    CHECK(findingOf(job).divergences.empty());
    CHECK_FALSE(findingOf(job).tainted);
  }
}

} // namespace watchdog::staged

#include <catch2/catch.hpp>

#include "core/causes/causes.h"
#include "core/wording/explain.h"
#include "staged_job.h"

namespace watchdog::staged {
namespace {

using Catch::Contains;

Report reportOf(const Job& job) {
  return explain(job, diagnose(job).finding.value());
}

std::string messageOf(const Job& job) {
  return reportOf(job).message;
}

std::string firstLineOf(const Job& job) {
  return std::string(split(messageOf(job), '\n').front());
}

Frame libraryFrame(const std::string& file, const std::string& function) {
  return {"/env/site-packages/" + file, function, 1};
}

} // namespace

TEST_CASE(
    "A message gives the verdict and each side's lines, and guesses at no remedy", "[explain]") {
  StagedJob job(8);
  for (Rank rank = 0; rank < job.size(); ++rank) {
    job.complete(rank, floats(Op::AllGather));
    const SiteId site = job.block(rank, rank == 0 ? kAllReduce : kBarrier).call.site;
    job.of(rank).sites.edit()[site - 1].stack = {
        {"/app/train.py", "main", 97, true, "dist.barrier()"}};
  }
  job.of(0).sites.edit().back().stack = {
      libraryFrame("torch/distributed/distributed_c10d.py", "all_reduce"),
      {"/app/train.py", "log_metrics", 12, true, "dist.all_reduce(loss)"},
      {"/app/train.py", "main", 88, true, "log_metrics(loss)"}};
  const Report report = reportOf(job);
  CHECK(
      report.message ==
      R"(rank 0 called all_reduce where ranks 1-7 called barrier (collective #2, default group)

  rank 0     all_reduce(float32[4], SUM)
               train.py:12 in log_metrics   dist.all_reduce(loss)
               train.py:88 in main          log_metrics(loss)
  ranks 1-7  barrier()
               train.py:97 in main   dist.barrier()

The last call that all ranks agreed on was #1, all_gather at train.py:41.)");
  CHECK_THAT(toJson(report), Catch::StartsWith(R"({"schema":1,"cause":"mismatch",)"));
  CHECK_THAT(toJson(report), Catch::Contains(R"("suspects":[0],"suspect_hosts":["node0"],)"));
  CHECK_THAT(toJson(report), Catch::Contains(R"("group":"default","seq":2,"op":"barrier",)"));
}

TEST_CASE("The first line of a mismatch says what differs", "[explain]") {
  StagedJob job(2);
  SECTION("arguments") {
    job.block(0, kAllReduce);
    job.block(1, floats(Op::AllReduce, 5));
    CHECK(
        firstLineOf(job) ==
        "rank 0 called all_reduce(float32[4], SUM) where rank 1 called all_reduce(float32[5], SUM) "
        "(collective #1, default group)");
  }
  SECTION("bytes alone") {
    job.block(0, floats(Op::AllGather));
    job.block(1, {Op::AllGather, 6, 0, false, kNoRank, 4, 32});
    CHECK(
        firstLineOf(job) ==
        "rank 0 called all_gather(float32[4]) on 16 bytes where rank 1 called "
        "all_gather(float32[4]) on 32 bytes (collective #1, default group)");
  }
  SECTION("a buffer") {
    job.block(0, floats(Op::Recv, 2, 1));
    job.block(1, floats(Op::Send, 4, 0));
    CHECK(
        firstLineOf(job) ==
        "rank 1 sends 16 bytes to rank 0, whose recv has room for 8 (recv #1, default group)");
  }
  SECTION("splits") {
    for (const Rank rank : {0, 1}) {
      Call& call = job.complete(rank, floats(Op::AllToAll));
      call.sendBytes = {8, 8};
      call.recvBytes = {8 + (4 * rank), 8};
      call.balance = rank;
    }
    CHECK(
        firstLineOf(job) ==
        "rank 0 sends 8 bytes to rank 1, which expects 12, in all_to_all (collective #1, default "
        "group)");
  }
}

TEST_CASE("The first line of a hang names what is wrong, and the rank", "[explain]") {
  StagedJob job(3);
  SECTION("deadlock") {
    job.receiveFromEachOther();
    CHECK(
        firstLineOf(job) ==
        "ranks 0-1 wait for each other: rank 0 waits in recv for rank 1, rank 1 in recv for rank "
        "0");
  }
  SECTION("deadlock across groups") {
    job.block(0, kAllReduce, kSettled, job.addGroup("tp", {0, 1}));
    job.block(1, kAllReduce, kSettled, job.addGroup("dp", {0, 1}));
    CHECK(
        firstLineOf(job) ==
        "ranks 0-1 wait for each other: rank 0 waits in all_reduce (group tp) for rank 1, rank 1 "
        "in all_reduce (group dp) for rank 0");
  }
  SECTION("a cycle that is not proven") {
    job.receiveFromEachOther();
    job.of(0).othersMayCall = true;
    CHECK(
        firstLineOf(job) ==
        "ranks 0-1 seem to wait for each other: rank 0 waits in recv for rank 1, rank 1 in recv "
        "for rank 0");
  }
  SECTION("finished") {
    job.blockAllBut(2, kAllReduce);
    job.leave(2, Life::Finished);
    CHECK(
        firstLineOf(job) ==
        "rank 2 finished early, while ranks 0-1 wait in all_reduce (collective #1, default group)");
  }
  SECTION("crashed") {
    job.blockAllBut(2, kAllReduce);
    job.leave(2, Life::Crashed);
    job.of(2).crash = {"KeyError", "'label'", lineOfScript(9)};
    CHECK(
        firstLineOf(job) ==
        "rank 2 crashed with KeyError: 'label' at train.py:9, while ranks 0-1 wait in all_reduce "
        "(collective #1, default group)");
  }
  SECTION("lost") {
    job.blockAllBut(2, kAllReduce);
    job.leave(2, Life::Running, kSettled);
    CHECK(
        firstLineOf(job) ==
        "rank 2 died without a word (pid 102 on node0), while ranks 0-1 wait in all_reduce "
        "(collective #1, default group)");
  }
  SECTION("transport") {
    job.blockAllBut(kNoRank, kAllReduce, kTimeout);
    CHECK(
        firstLineOf(job) ==
        "every member made the same call and it does not complete: ranks 0-2 have waited 60 s in "
        "all_reduce (collective #1, default group)");
    CHECK_THAT(messageOf(job), Contains("Hosts: node0.") && Contains("try the network first"));
  }
  SECTION("transport, in a transfer") {
    job.block(0, floats(Op::Recv, 4, 1), kTimeout);
    job.block(1, floats(Op::Send, 4, 0), kTimeout);
    CHECK(
        firstLineOf(job) ==
        "the message from rank 1 to rank 0 has not arrived in 60 s, though both made their calls "
        "(recv #1, default group)");
  }
  SECTION("a group with unknown members") {
    job.laneOf(0).members = {};
    job.block(0, kAllReduce, kTimeout);
    CHECK(
        firstLineOf(job) ==
        "rank 0 has waited 60 s in all_reduce (collective #1, a group made outside "
        "torch.distributed)");
  }
}

TEST_CASE("The first line of a stall says where the rank is", "[explain]") {
  StagedJob job(3);
  job.blockAllBut(2, kAllReduce, kTimeout);
  SECTION("in its own code") {
    CHECK(
        firstLineOf(job) ==
        "rank 2 is stuck at train.py:7, and ranks 0-1 have waited 60 s in all_reduce (collective "
        "#1, default group)");
  }
  SECTION("in a section, with no stack") {
    job.enter(2, WaitKind::Section, kTimeout, "eval");
    job.of(2).threads.clear();
    CHECK(
        firstLineOf(job) ==
        "rank 2 is stuck in section \"eval\", and ranks 0-1 have waited 60 s in all_reduce "
        "(collective #1, default group)");
  }
  SECTION("in a DataLoader") {
    job.enter(2, WaitKind::Loader, kTimeout);
    job.of(2).workers = {{77, 1234, Activity::OnLock, {{"data.py", "__getitem__", 5, true}}}};
    CHECK(
        firstLineOf(job) ==
        "rank 2 is stuck in a DataLoader at train.py:7, and ranks 0-1 have waited 60 s in "
        "all_reduce (collective #1, default group)");
    CHECK_THAT(messageOf(job), Contains("worker pid 77, loading sample 1234, waiting on a lock"));
  }
  SECTION("in a debugger") {
    job.of(2).inDebugger = true;
    CHECK(
        firstLineOf(job) ==
        "rank 2 is stopped in a debugger, and ranks 0-1 have waited 60 s in all_reduce (collective "
        "#1, default group)");
  }
  SECTION("frozen") {
    job.members[2].presence = Presence::Silent;
    CHECK(
        firstLineOf(job) ==
        "rank 2 stopped answering (pid 102 on node0), while ranks 0-1 wait in all_reduce "
        "(collective #1, default group)");
  }
  SECTION("unknown") {
    job.members.resize(2);
    CHECK(
        firstLineOf(job) ==
        "ranks 0-1 have waited 60 s in all_reduce (collective #1, default group), and nothing is "
        "known of rank 2");
  }
  SECTION("behind a kernel") {
    job.block(2, kAllReduce, kTimeout).started = false;
    CHECK(
        firstLineOf(job) ==
        "the GPU of rank 2 is stuck in earlier work and never started all_reduce (collective #1, "
        "default group)");
  }
}

TEST_CASE("The first line of a failed set-up names the rank", "[explain]") {
  StagedJob job(3);
  SECTION("missing") {
    job.initialize(2, kTimeout);
    CHECK(
        firstLineOf(job) ==
        "rank 2 never joined, and ranks 0-1 have waited 60 s in init_process_group");
  }
  SECTION("no master") {
    job.initialize(1, kTimeout);
    job.of(0).waits[0].name = "head:29500";
    CHECK(
        firstLineOf(job) ==
        "nobody answers at head:29500, and rank 0 has waited 60 s in init_process_group");
  }
  SECTION("world size") {
    job.initialize(3, 20);
    job.members[2].identity.worldSize = 4;
    CHECK(
        firstLineOf(job) ==
        "the ranks disagree on the world size in init_process_group: ranks 0-1 gave 3, rank 2 gave "
        "4");
  }
  SECTION("twins") {
    job.initialize(2, 20);
    job.members[1].twin = Identity{.rank = 1, .pid = 7, .host = "node1"};
    CHECK(
        firstLineOf(job) ==
        "two processes called init_process_group as rank 1: pid 101 on node0 and pid 7 on node1");
  }
  SECTION("members") {
    job.makeGroup(0, {0, 1});
    job.makeGroup(1, {1, 2});
    CHECK(
        firstLineOf(job) ==
        "rank 0 called new_group for ranks 0-1 where rank 1 called it for ranks 1-2");
  }
  SECTION("late for new_group") {
    job.makeGroup(0, {0, 1}, kTimeout);
    CHECK(
        firstLineOf(job) ==
        "rank 1 is stuck at train.py:7, and rank 0 has waited 60 s in new_group");
  }
  SECTION("late for destroy_process_group") {
    job.enter(0, WaitKind::Destroy, kTimeout).lane = kWorld;
    CHECK(
        firstLineOf(job) ==
        "ranks 1-2 are stuck at train.py:7, and rank 0 has waited 60 s in destroy_process_group "
        "(default group)");
  }
}

TEST_CASE("A library's call is named in its users' words", "[explain]") {
  const auto [file, function, name] = GENERATE(
      table<std::string, std::string, std::string>({
          {"torch/autograd/graph.py", "_engine_run_backward",
           "DDP gradient all_reduce in backward"},
          {"torch/nn/parallel/distributed.py", "_sync_buffers", "DDP buffer all_reduce in forward"},
          {"torch/distributed/fsdp/_runtime_utils.py", "_unshard", "FSDP all_reduce"},
          {"torchmetrics/metric.py", "sync", "all_reduce, in Metric.compute"},
          {"accelerate/accelerator.py", "reduce", "all_reduce, in accelerate's reduce()"},
      }));
  StagedJob job(3);
  job.blockAllBut(0, kBarrier);
  job.block(0, kAllReduce);
  Stack& stack = job.of(0).sites.edit().back().stack;
  stack.insert(stack.begin(), libraryFrame(file, function));
  CHECK_THAT(firstLineOf(job), Contains("rank 0 called " + name));
}

TEST_CASE("Stacks that part inside torch are compared there", "[explain]") {
  StagedJob job(2);
  for (const Rank rank : {0, 1}) {
    const SiteId site = job.block(rank, rank == 0 ? kAllReduce : kBarrier).call.site;
    Frame inner = libraryFrame("torch/distributed/checkpoint/saver.py", "save");
    inner.line = 11 + rank;
    job.of(rank).sites.edit()[site - 1].stack = {inner, lineOfScript(9)[0]};
    job.of(rank).rankContext.edit().frames = {
        {.place = inner,
         .variables =
             {{"self.plan", rank == 0 ? Measure::Flag : Measure::Other, rank == 0 ? "None" : ""},
              {"began", Measure::Fraction, cat(rank, ".5")},
              {"path", Measure::Text, "", static_cast<uint32_t>(rank)}},
         .source = {{10, "  if self.plan is None:"}, {11, "    plan()"}, {12, "  write(path)"}}}};
  }
  const std::string listing = R"(
The stacks part in save (saver.py):
          10  if self.plan is None:
  rank 0  11    plan()
  rank 1  12  write(path)
)";
  const std::string variables =
      "In save, self.plan is None on rank 0 and not None on rank 1; path differs.";
  CHECK_THAT(messageOf(job), Contains("saver.py:11 in save") && Contains(listing));
  CHECK_THAT(messageOf(job), Contains(variables));

  job.of(1).rankContext.edit().frames.clear(); // This is all that a rank sends while its GIL is
                                               // kept.
  CHECK_THAT(messageOf(job), Contains("saver.py:12 in save") && !Contains("In save"));
}

TEST_CASE("A message names the first divergence", "[explain]") {
  StagedJob job(3);
  for (const Rank rank : {0, 1, 2}) {
    job.pass(rank, 55, rank == 1 ? 101 : 100, 1, 110);
    job.pass(rank, 60, rank == 1 ? 9 : 10, 11, 109);
    job.block(rank, rank == 1 ? kBarrier : kAllReduce);
  }
  CHECK_THAT(
      messageOf(job),
      Contains("First divergence: rank 1 made 9 collectives at train.py:60, the others 10"));
  CHECK_THAT(messageOf(job), Contains("made 101 collectives at train.py:55"));
}

TEST_CASE("Two threads that share a group are named", "[explain]") {
  StagedJob job(2);
  job.complete(0, kBarrier);
  job.complete(1, kBarrier);
  job.complete(0, kBarrier).thread = 2;
  job.of(0).threads.push_back({2, "saver"});
  job.block(1, kAllReduce);
  CHECK_THAT(messageOf(job), Contains("on thread \"saver\"") && Contains("its own group"));
}

TEST_CASE("A transfer stuck on a failed group is not blamed on the network", "[explain]") {
  StagedJob job(2);
  job.block(0, floats(Op::Send, 4, 1), kTimeout);
  job.block(1, floats(Op::Recv, 4, 0), kTimeout);
  CHECK_THAT(messageOf(job), Contains("doctor"));
  job.laneOf(0).failed = job.laneOf(1).failed = true;
  CHECK_THAT(messageOf(job), Contains("earlier failure on this group") && !Contains("doctor"));
}

TEST_CASE("A message stays short at 16,384 ranks that all differ", "[explain]") {
  constexpr Rank kRanks = 16'384;
  const bool cycle = GENERATE(false, true);
  StagedJob job(kRanks);
  for (Rank rank = 0; rank < kRanks; ++rank) {
    job.block(rank, cycle ? floats(Op::Recv, 4, (rank + 1) % kRanks) : floats(Op::AllReduce, rank));
    job.of(rank).sites.edit().back().stack.assign(rank < 100 ? 30 : 1, lineOfScript(rank)[0]);
  }
  const Report report = reportOf(job);
  CHECK(report.cause == (cycle ? Cause::Deadlock : Cause::Mismatch));
  CHECK(split(report.message, '\n').size() <= kMostMessageLines);
  CHECK(report.message.size() < 4000);
  size_t reported = 0;
  for (const RankSummary& summary : report.summaries) {
    reported += summary.ranks.size();
  }
  CHECK(reported == kRanks);
  CHECK(report.summaries.size() < 100);
}

TEST_CASE("A peer's text stays text, in the message and in JSON", "[explain]") {
  StagedJob job(2);
  job.block(0, kAllReduce);
  job.leave(1, Life::Crashed);
  job.of(1).crash = {"Error", "a \"b\" \\ \x1b[2J\n\xff é"};
  const Report report = reportOf(job);
  CHECK_THAT(firstLineOf(job), Contains("a \"b\" \\ ?[2J ? é"));
  const auto isRaw = [](char letter) { return static_cast<uint8_t>(letter + 1) <= ' '; };
  for (const std::string& json :
       {toJson(report), launcherErrorJson(report), statusJson(job, "", {}, {}, false)}) {
    CHECK_THAT(json, Contains(R"(a \"b\" \\ ?[2J)"));
    CHECK(std::none_of(json.begin(), json.end(), isRaw));
  }
}

TEST_CASE("The status shows each rank's share of waiting, and the slowdowns", "[explain]") {
  StagedJob job(2);
  job.of(0).awakeMicros = job.of(1).awakeMicros = 10'000'000;
  job.of(0).waitedMicros = 49'000;
  job.of(1).waitedMicros = 9'999'000;
  const Slowdown slowdown{.cause = SlowCause::Gpu, .ranks = RankSet({0}), .permille = 250};
  CHECK_THAT(
      statusJson(job, "", {slowdown}, {}, false),
      Contains(R"("warning":null,"slowdowns":[{"cause":"gpu","ranks":[0])") &&
          Contains(R"("straggler":{"rank":0,"share":0.250})") &&
          Contains(R"("wait_share":0.005)") && Contains(R"("wait_share":1.000)"));
}

} // namespace watchdog::staged

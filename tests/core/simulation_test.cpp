// Whole jobs of real monitors, on a simulated clock and network.
// WATCHDOG_SIMULATIONS sets how many random jobs run, and prints a table of the outcomes.
// WATCHDOG_FIRST_SIMULATION sets the first seed. A run of one seed prints all that happened.
#include <catch2/catch.hpp>
#include <csignal>

#include "core/base/fault.h"
#include "core/deliver/hold.h"
#include "core/deliver/output.h"
#include "seeds.h"
#include "simulation/scenario.h"

namespace watchdog::simulation {
namespace {

using Catch::Contains;

void mismatch(Node& node, int group = 0) {
  node.call(group, node.rank == 0 ? Op::Barrier : Op::AllReduce);
}

// Checks that these ranks have raised one and the same report, and returns it.
Report sharedReport(Cluster& job, const std::vector<Rank>& ranks) {
  const Report& first = job[ranks.front()].report();
  for (const Rank rank : ranks) {
    CHECK(job[rank].report().incident == first.incident);
  }
  return first;
}

void checkIsHealthy(const Cluster& job) {
  INFO(job.describe());
  for (const Node& node : job.nodes) {
    CHECK((node.hasFinished && node.errors.empty() && node.signals == 0));
  }
}

} // namespace

TEST_CASE(
    "Random jobs keep the contract, whatever befalls their monitors", "[simulation][seeded]") {
  const Seeds seeds("SIMULATION", 1000);
  seeds.run([&](uint64_t seed) {
    Scenario scenario(seed, seeds.isSingle());
    scenario.run();
    return Seeds::Outcome{scenario.kind(), scenario.objection(), scenario.describe()};
  });
}

TEST_CASE("A seed always gives the same simulation", "[simulation]") {
  const auto fingerprintOf = [](uint64_t seed) {
    Scenario scenario(seed);
    scenario.run();
    return scenario.fingerprint();
  };
  const uint64_t seed = GENERATE(range(0, 12));
  CHECK(fingerprintOf(seed) == fingerprintOf(seed));
  CHECK(fingerprintOf(seed) != fingerprintOf(seed + 1));
}

// ---- Warnings.

TEST_CASE(
    "A long wait is logged once per job, at growing intervals, and so is its end", "[simulation]") {
  Cluster job({.size = 3, .settings = {.warnAfter = 2000}});
  job.run([](Node& node) {
    node.compute(node.rank == 2 ? 12'000 : 0, "prepare_data");
    node.call(0);
    node.compute(1000);
  });

  checkIsHealthy(job);
  const auto warnings = job.logged("warning");
  REQUIRE(warnings.size() == 3);
  for (size_t at = 0; at < warnings.size(); ++at) {
    CHECK(warnings[at].at == Approx(2100 << at).epsilon(0.1));
    CHECK_THAT(warnings[at].text, Contains("rank 2 is still") && Contains("prepare_data"));
  }
  REQUIRE(job.logged("resolved").size() == 1);
  CHECK_THAT(job[0].logged.back().text, Contains("the wait ended"));
  CHECK(job[0].logged.size() == 4);
}

TEST_CASE("Warn mode tells of a mismatch once, and then of a later stall", "[simulation]") {
  Cluster job({.settings = {.warnAfter = 700, .raises = false}});
  const int group = job.addGroup({.members = {0, 1}, .endsMismatches = true});
  job.run([&](Node& node) {
    mismatch(node, group);
    node.compute(1000);
    node.call(group);
    node.compute(node.rank == 1 ? 4000 : 0);
    node.call(group);
    node.compute(2000 * node.rank); // Rank 1 becomes the coordinator.
  });

  checkIsHealthy(job);
  const auto count = [&](std::string_view text) {
    const auto holdsIt = [&](const Node::Logged& each) { return each.text.starts_with(text); };
    return std::ranges::count_if(job[0].logged, holdsIt) +
           std::ranges::count_if(job[1].logged, holdsIt);
  };
  INFO(job.describe());
  CHECK(count("rank 0 called barrier") == 1);
  CHECK(count("rank 1 is st") >= 3);
}

TEST_CASE("A slower rank gets one warning in time, and among equals nobody does", "[simulation]") {
  const Rank slow = GENERATE(2, kNoRank);
  Cluster job({.size = 4});
  Millis began = 0;
  job.run([&](Node& node) {
    began = node.scheduler.now();
    for (int step = 0; step < 90; ++step) {
      node.compute(node.rank == slow ? 100 : 0, "upload");
      node.compute(500 + node.scheduler.dice.between(0, 20));
      node.call(0);
    }
    const std::string status = node.runtime.monitor->status(false).value_or("");
    const std::string_view straggler = afterWord(status, "straggler").at(0).substr(0, 16);
    CHECK_THAT(std::string(straggler), Contains(slow == kNoRank ? "null" : "2,"));
    node.call(0);
  });

  INFO(job.describe());
  const auto warnings = job.logged("slowdown");
  REQUIRE(warnings.size() == (slow == kNoRank ? 0 : 1));
  for (const Node::Logged& warning : warnings) {
    CHECK_THAT(warning.text, Contains("waiting for rank 2, which is in upload"));
    CHECK(warning.at - began <= 2 * kDefaultWarnAfter);
  }
}

TEST_CASE("Healthy traffic gives no verdict and no warning", "[simulation]") {
  Cluster job({.size = 3, .isOnDevice = GENERATE(false, true)});
  job.run([](Node& node) {
    for (int step = 0; step < 240; ++step) {
      node.compute(step % 40 == node.rank ? 300 : 0);
      node.call(0, step % 2 == 0 ? Op::AllGather : Op::AllReduce);
    }
  });
  checkIsHealthy(job);
  CHECK(std::ranges::all_of(job.nodes, [](const Node& each) { return each.logged.empty(); }));
}

// ---- Deadlines.

TEST_CASE("Time in which the whole job was suspended does not count", "[simulation]") {
  Cluster job({.settings = {.timeout = GENERATE(Millis{2000}, kNever)}});
  job.torchTimeout = 2000;
  job.at(500, [&] { job[0].freeze(5000), job[1].freeze(5000); });
  job.run([](Node& node) {
    node.compute(node.rank == 1 ? 6500 : 0);
    node.call(0);
  });
  checkIsHealthy(job);
}

TEST_CASE("The monitor's own long wait is no suspension", "[simulation]") {
  Cluster job({.size = 1});
  job.run([](Node& node) {
    AwakeClock clock;
    clock.advance(node.now());
    os().tickWhileWaiting() = [&] { clock.advance(node.now()); };
    CHECK_FALSE(runBounded("watchdog-look", 2 * kLongestStep, [] { sleepFor(kMinute); }));
    CHECK(clock.advance(node.now()) >= 2 * kLongestStep);
    CHECK(clock.stopped() == 0);
    os().tickWhileWaiting() = nullptr;
  });
}

TEST_CASE(
    "A short timeout does not blame a rank that is only changing coordinator", "[simulation]") {
  Cluster job(
      {.size = 4,
       .settings = {.timeout = 1500},
       .hosts = 4,
       .seed = GENERATE(range<uint64_t>(0, 20))});
  job.at(1000 + job.scheduler.dice.between(0, 500), [&] { job[0].silence(kForever); });
  job.start([](Node& node) {
    node.init();
    node.compute(node.rank == 0 ? kForever : 1500);
    node.call(0);
  });
  job.runToEnd(10'000);
  const Report report = sharedReport(job, {1, 2, 3});
  CHECK(report.cause == Cause::Lost);
  CHECK(report.suspects == RankSet({0}));
}

TEST_CASE("Two groups that time out together each get their own verdict", "[simulation]") {
  Cluster job({.size = 4});
  job.torchTimeout = 3000;
  const int broken = job.addGroup({.members = {0, 1}, .brokenSlot = 1});
  const int stalled = job.addGroup({{2, 3}, true});
  job.run([&](Node& node) {
    node.compute(node.rank == 3 ? kForever : node.rank == 2 ? 20 : 0);
    node.call(node.rank < 2 ? broken : stalled);
  });
  CHECK(sharedReport(job, {0, 1}).cause == Cause::Transport);
  CHECK(sharedReport(job, {2, 3}).suspects == RankSet({3}));
}

TEST_CASE("Late reports end no job", "[simulation]") {
  Cluster job({.size = 3, .hosts = 3});
  job.at(100, [&, delay = GENERATE(600'000, 2'500'000)] {
    job.usualDelay = job.longestDelay = delay;
  });
  job.run([](Node& node) {
    for (int step = 0; step < 50; ++step) {
      node.compute(100 * (1 + ((step + node.rank) % 3)));
      node.call(0);
    }
    node.destroyWorld();
  });
  checkIsHealthy(job);
}

TEST_CASE("A rank that turns the watchdog off is not blamed", "[simulation]") {
  const Rank off = GENERATE(0, 1);
  Cluster job({.size = 3});
  job.run([&](Node& node) {
    node.call(0);
    if (node.rank == off) {
      node.disable();
      CHECK(node.lane(0)->hasStoodDown);
      CHECK_FALSE(node.runtime.recorder->active);
      CHECK_FALSE(node.runtime.monitor->status(false));
      node.compute(10'000);
    }
    node.call(0);
  });
  checkIsHealthy(job);
}

TEST_CASE("A fence gives a member the time to join the channel", "[simulation]") {
  const bool joins = GENERATE(true, false);
  Cluster job({});
  job.group(0).endsMismatches = true;
  job.start([&](Node& node) {
    if (node.rank == 0) {
      node.joinChannel();
    }
    node.makeGroups();
    mismatch(node);
    node.rank == 0 ? node.fence() : node.compute(1000);
    if (node.rank == 1 && joins) {
      node.joinChannel();
    }
    node.compute(node.rank == 1 ? 5000 : 0);
  });
  REQUIRE(job.runToEnd());
  if (joins) {
    CHECK(sharedReport(job, {0, 1}).cause == Cause::Mismatch);
  } else {
    checkIsHealthy(job);
  }
}

// ---- From a verdict to the error.

TEST_CASE("No rank raises until the slowest on_hang is done", "[simulation]") {
  Cluster job({.size = 3, .isOnDevice = GENERATE(false, true), .settings = {.rescueTime = 60'000}});
  job[2].rescueTakes = 20'000;
  SECTION("in peace") {}
  SECTION("although the slow rank's connection is reset") {
    job.at(3000, [&] { job[2].resetConnections(); });
  }
  job.run([](Node& node) { mismatch(node); });

  CHECK(sharedReport(job, {0, 1, 2}).suspects == RankSet({0}));
  for (const Node& node : job.nodes) {
    CHECK(node.rescues == 1);
    CHECK(node.errors[0].at == Approx(20'200).margin(200));
  }
}

TEST_CASE("A verdict survives a coordinator that is killed as it tells the ranks", "[simulation]") {
  Cluster job({.size = 5, .hosts = 5});
  const int group = job.addGroup({{1, 2, 3, 4}, GENERATE(false, true)});
  job.onSend(Verdict{}, GENERATE(1, 2, 3, 4), [](Node& coordinator) { coordinator.kill(SIGKILL); });
  job.run([&](Node& node) {
    node.rank == 0 ? node.compute(kForever)
                   : node.call(group, node.rank == 1 ? Op::Barrier : Op::AllReduce);
  });
  CHECK(sharedReport(job, {1, 2, 3, 4}).suspects == RankSet({1}));
  CHECK(job.now() < 1500);
}

TEST_CASE("NCCL is still aborted if the coordinator freezes as it tells others", "[simulation]") {
  Cluster job({.size = 3, .hosts = 3});
  const int group = job.addGroup({{1, 2}, true});
  job.onSend(VerdictStep{StepKind::Ready}, 1, [&](Node&) { job[0].freeze(20'000); });
  job.run([&](Node& node) {
    node.rank == 0 ? node.compute(1000)
                   : node.call(group, node.rank == 1 ? Op::Barrier : Op::AllReduce);
  });
  CHECK(sharedReport(job, {1, 2}).cause == Cause::Mismatch);
}

TEST_CASE("A mismatch among ranks that have all frozen is one verdict", "[simulation]") {
  Cluster job({.size = 3});
  const int group = job.addGroup({{1, 2}});
  job.onSend(Verdict{}, 1, [&](Node&) { job[1].freeze(8000), job[2].freeze(8000); });
  job.run([&](Node& node) {
    node.rank == 0 ? node.compute(10'000)
                   : node.call(group, node.rank == 1 ? Op::Barrier : Op::AllReduce);
  });
  CHECK(sharedReport(job, {1, 2}).cause == Cause::Mismatch);
  CHECK(job.logged("verdict").size() == 1);
}

TEST_CASE("A launcher kills no rank before it has raised", "[simulation]") {
  Cluster job({.size = 4, .isOnDevice = GENERATE(false, true), .settings = {.timeout = 2000}});
  job.hasLauncher = true;
  job.run([](Node& node) {
    node.rank == 3 ? node.keepGil(3000) : node.call(0), node.compute(kForever);
  });
  for (const Node& node : job.nodes) {
    CHECK((!node.errors.empty() || node.exitCode == kExitCode));
  }
}

TEST_CASE("A rank that is leaving does not abort NCCL while a peer is not ready", "[simulation]") {
  Cluster job({.size = 3, .isOnDevice = true, .settings = {.rescueTime = 20'000}});
  job[2].rescueTakes = 10'000;
  std::function<void(Node&)> leave;
  const auto launchAndAwaitVerdict = [](Node& node) {
    node.launch(0, Op::AllReduce);
    node.await(kMinute, [&] { return node.lane(0)->hasFailed(); });
  };
  SECTION("by disable() on its main thread") {
    leave = [&](Node& node) { launchAndAwaitVerdict(node), node.disable(); };
  }
  SECTION("by disable() while its main thread waits for the GPU") {
    leave = [](Node& node) {
      node.spawn([&] { node.compute(1000), node.disable(); });
      node.call(0);
    };
  }
  SECTION("by exiting while the peer writes a checkpoint") {
    for (Node& node : job.nodes) {
      node.settings.rescueTime = 0;
    }
    job.at(10, [&] { job[2].spawn([&] { job[2].save(10'000); }); });
    leave = launchAndAwaitVerdict;
  }
  job.run([&](Node& node) { node.rank == 1 ? leave(node) : mismatch(node); });

  CHECK(sharedReport(job, {0, 2}).cause == Cause::Mismatch);
  CHECK(job[1].lane(0)->releasedAt >= 10'000);
  CHECK(job[1].quarantine.isOn());
}

TEST_CASE("An error on Gloo does not allow an abort that a rank is not told of", "[simulation]") {
  Cluster job({.size = 5, .isOnDevice = true});
  const int onDevice = job.addGroup({{0, 1, 2}, true});
  const int onHost = job.addGroup({{3, 4}});
  job[2].settings.raises = false;
  job.start([&](Node& node) {
    node.init();
    if (node.rank == 3) {
      node.lane(onHost)->setError(node.launch(onHost, Op::AllReduce).batch.first, "Read error");
    }
    node.compute(node.rank < 3 ? 300 : kForever);
    mismatch(node, onDevice);
  });
  job.runToEnd(5000);
  INFO(job.describe());
  CHECK((job[0].exitCode == kExitCode && job[1].exitCode == kExitCode));
  CHECK_FALSE(job[2].hasFinished);
}

TEST_CASE("A verdict that is left for a frozen rank in warn mode allows no abort", "[simulation]") {
  Cluster job({.isOnDevice = true, .settings = {.timeout = 3000}});
  job[1].settings.raises = false;
  job.at(500, [&] { job[1].freeze(6000); });
  job.start([](Node& node) {
    node.init();
    node.compute(1000);
    node.call(0);
  });
  job.runToEnd(10'000);
  INFO(job.describe());
  CHECK(job[0].exitCode == kExitCode);
  CHECK_FALSE(job[1].hasFinished);
}

TEST_CASE("A rank that wakes after the abort reads nothing until it is guarded", "[simulation]") {
  Cluster job({.isOnDevice = true, .settings = {.timeout = 3000}});
  Node& frozen = job[1];
  job.at(400, [&] {
    frozen.spawn([&] {
      while (!frozen.quarantine.isOn()) {
        frozen.keepGil(10);
      }
      frozen.keepGil(300); // The guards need the GIL.
    });
  });
  job.at(500, [&] { frozen.freeze(6000); });
  bool wasArmed = false;
  job.run([&](Node& node) {
    node.compute(1000);
    if (&node == &frozen) {
      node.await(kMinute, [&] { return node.quarantine.isOn(); });
      node.sleep(100'000);
      awaitMissedVerdict(*node.runtime.recorder);
      wasArmed = node.signals > 0;
    }
    node.call(0);
  });
  CHECK(wasArmed);
  CHECK(frozen.report().cause == Cause::Lost);
}

TEST_CASE("A fault of ours does not abort NCCL while a peer is not ready", "[simulation]") {
  Cluster job({.size = 3, .isOnDevice = true, .settings = {.rescueTime = 20'000}});
  job[2].rescueTakes = 10'000;
  job.at(3000, [&, faulty = GENERATE(0, 1)] { job[faulty].spawn([] { setFaulted(true); }); });
  job.run([](Node& node) { mismatch(node); });

  CHECK(sharedReport(job, {0, 1, 2}).cause == Cause::Mismatch);
  for (const Node& node : job.nodes) {
    CHECK(node.lane(0)->releasedAt >= 10'000);
  }
}

// ---- After the error.

TEST_CASE("Only a rank that stays stuck after the error meets the last resort", "[simulation]") {
  Cluster job({.size = 4, .settings = {.timeout = 1500}});
  job.run([](Node& node) {
    const auto getStuck = [&] {
      node.rank >= 2 ? node.compute(kForever, "prepare_data") : node.call(0);
    };
    while (node.catches(getStuck) && node.rank % 2 == 1) {
      node.sleep(1000);
    }
    node.compute(20'000, "handle_error");
  });

  CHECK(sharedReport(job, {0, 1, 2, 3}).suspects == RankSet({2, 3}));
  for (const Node& node : job.nodes) {
    CHECK(node.exitCode == (node.rank % 2 == 1 ? kExitCode : 0));
    CHECK((node.rank % 2 == 0 || node.endedAt < node.errors[0].at + 10'000));
  }
}

TEST_CASE("A job may go on catching the timeout of one of its groups", "[simulation]") {
  Cluster job({});
  const int group = job.addGroup({.members = {0, 1}, .timeout = 500});
  job.run([&](Node& node) {
    for (int attempt = 0; attempt < 12; ++attempt) {
      CHECK((node.rank == 1 || node.catches([&] { node.call(group); })));
      node.compute(1000);
    }
    node.call(0);
  });
  CHECK(job[0].report().cause == Cause::Stalled);
  CHECK((job[0].hasFinished && job[1].hasFinished && job[1].errors.empty()));
}

} // namespace watchdog::simulation

// Whom waits are charged to, and which causes are found for them.
#include <catch2/catch.hpp>
#include <random>

#include "core/coordinator/clocks.h"
#include "core/coordinator/slowdowns.h"
#include "timed_job.h"

namespace watchdog::staged {
namespace {

void inSteps(int steps, const std::function<void(int)>& step) {
  for (int number = 0; number < steps; ++number) {
    step(number);
  }
}

// Each step has the given work, 40 ms that all ranks share, and an all_reduce.
void trainWith(TimedJob& job, const std::function<void(int)>& own) {
  inSteps(60, [&](int step) {
    own(step);
    job.workOnAll(40);
    job.allReduce(job.all);
  });
}

void runPipeline(TimedJob& job, const std::vector<Millis>& stages, int microbatches) {
  inSteps(20, [&](int) {
    inSteps(microbatches, [&](int) {
      for (const Rank rank : job.all) {
        job.work(rank, stages[rank], std::array{"embed", "blocks", "experts", "head"}.at(rank));
        if (rank != job.all.back()) {
          job.send(rank, rank + 1);
        }
      }
    });
    job.allReduce(job.all);
  });
}

struct Requests : Transport {
  void send(PeerId /*peer*/, const Packet& packet) override {
    latest = std::get<TimelineRequest>(decode(bodyOf(packet)).value());
  }
  void probe(Rank /*rank*/, const Address& /*address*/) override {}

  TimelineRequest latest;
};

} // namespace

TEST_CASE("A pause is named even if it is over before the others begin to wait", "[slowdowns]") {
  TimedJob job(3);
  trainWith(job, [&](int) { job.work(1, 25, "upload"); });
  CHECK(
      job.warnings() ==
      "ranks 0 and 2 lose 38% of their time waiting for rank 1, which is in upload at train.py:6");
}

TEST_CASE("A pause that moves between ranks, or that several have, is one cause", "[slowdowns]") {
  TimedJob job(4);
  SECTION("in turn") {
    trainWith(job, [&](int step) { job.work(step % 4, 60, "collect", Doing::Garbage); });
    CHECK_THAT(
        job.warnings(),
        Catch::Matches(
            "ranks 0-3 lose 4.% of their time waiting for ranks 0-3 in turn, each of "
            "which is collecting garbage at train.py:7"));
  }
  SECTION("together, though one is always the last") {
    trainWith(job, [&](int) {
      job.work(2, 58, "head");
      job.work(3, 60, "head");
    });
    CHECK_THAT(job.warnings(), Catch::EndsWith("ranks 2-3, which are in head at train.py:4"));
  }
}

TEST_CASE("Two causes are told apart, and a small one is not told", "[slowdowns]") {
  TimedJob job(4);
  trainWith(job, [&](int step) {
    job.work(1, step % 2 == 0 ? 80 : 0, "fetch", Doing::Loader);
    job.work(2, step % 4 == 1 ? 100 : 0, "upload");
    job.work(3, step % 4 == 3 ? 15 : 0, "log");
  });
  const std::vector<Slowdown> found = job.slowdowns();
  REQUIRE(found.size() == 2);
  CHECK_THAT(found[0].text, Catch::Contains("rank 1, which is in its DataLoader at train.py:5"));
  CHECK_THAT(found[1].text, Catch::Contains("rank 2, which is in upload"));
  CHECK(isSameCause(found[1], found[1]));
  CHECK_FALSE(isSameCause(found[0], found[1]));
}

TEST_CASE("A rank that is slower at all of its work is one cause", "[slowdowns]") {
  TimedJob job(2);
  inSteps(60, [&](int) {
    for (const Rank rank : job.all) {
      job.compute(rank, rank == 1 ? 60 : 30, 0, "forward");
      job.compute(rank, rank == 1 ? 60 : 30, 0, "backward");
    }
    job.allReduce(job.all);
  });
  CHECK(
      job.warnings() ==
      "rank 0 loses 50% of its time waiting for rank 1, which is slower in main of train.py");
}

TEST_CASE("A wait is followed across groups, to a rank that was late earlier", "[slowdowns]") {
  TimedJob job(4);
  inSteps(60, [&](int) {
    job.work(3, 50, "upload");
    job.allReduce({0, 1});
    job.allReduce({2, 3});
    job.workOnAll(50);
    job.allReduce({0, 2});
    job.allReduce({1, 3});
  });
  const std::vector<Slowdown> found = job.slowdowns();
  REQUIRE(found.size() == 1);
  CHECK(found[0].waitingRanks == RankSet::upTo(3));
  CHECK(found[0].permille == Approx(500).margin(50));
  CHECK_THAT(found[0].text, Catch::EndsWith("rank 3, which is in upload at train.py:6"));
}

TEST_CASE("Calls in flight beside a rank's work are not lost time", "[slowdowns]") {
  TimedJob job(2);
  inSteps(30, [&](int) {
    job.work(1, 8, "upload");
    inSteps(20, [&](int) {
      job.workOnAll(10);
      job.allReduce(job.all, true);
    });
    job.allReduce(job.all);
  });
  CHECK(job.warnings().empty());
}

TEST_CASE("A single long wait is no slowdown", "[slowdowns]") {
  TimedJob job(3);
  trainWith(job, [&](int step) { job.work(0, step == 30 ? 3000 : 0, "save"); });
  CHECK(job.warnings().empty());
}

TEST_CASE("A pipeline's bubbles are no slowdown, and its slow stage is one", "[slowdowns]") {
  TimedJob job(4);
  const int microbatches = GENERATE(1, 4);
  SECTION("even stages") {
    runPipeline(job, {30, 30, 30, 30}, microbatches);
    CHECK(job.warnings().empty());
  }
  SECTION("a slow stage") {
    runPipeline(job, {30, 30, 90, 30}, microbatches);
    CHECK_THAT(job.warnings(), Catch::EndsWith("rank 2, which is in experts at train.py:7"));
  }
}

TEST_CASE("Ranks that all lack CPUs draw no warning, however chance shares those", "[slowdowns]") {
  std::mt19937 random(GENERATE(range(0, 20)));
  const Doing doing = GENERATE(Doing::Code, Doing::Garbage, Doing::Compiler);
  std::exponential_distribution<double> luck(1.0 / 60);
  TimedJob job(3);
  inSteps(30, [&](int) {
    for (const Rank rank : job.all) {
      job.compute(rank, 30, static_cast<Millis>(luck(random)), "forward", doing);
    }
    job.allReduce(job.all);
  });
  CHECK(job.warnings().empty());
}

TEST_CASE("A lack of CPUs is named only where it singles a rank out", "[slowdowns]") {
  TimedJob job(3);
  const auto train = [&](Millis ownWork, Millis ownWait, Millis othersWait) {
    trainWith(job, [&](int) {
      for (const Rank rank : job.all) {
        job.compute(rank, rank == 1 ? ownWork : 30, rank == 1 ? ownWait : othersWait);
      }
    });
    return job.warnings();
  };
  SECTION("one rank shares its CPU") {
    CHECK_THAT(train(30, 30, 0), Catch::EndsWith("rank 1 on node0, which is waiting for a CPU"));
  }
  SECTION("three ranks share two CPUs") {
    job.cpus = 2;
    CHECK(train(30, 30, 0).empty());
  }
  SECTION("one rank has more work on a busy host") {
    CHECK_THAT(train(90, 270, 30), Catch::Contains("rank 1, which is slower in forward"));
  }
}

TEST_CASE("On a GPU, a late kernel is the GPU's fault unless the host was late", "[slowdowns]") {
  TimedJob job(3, true);
  const auto train = [&](Millis onHost, Millis perBucket) {
    inSteps(100, [&](int step) {
      job.work(1, onHost, "fetch", Doing::Loader);
      job.workOnAll(3);
      inSteps(10, [&](int bucket) {
        for (const Rank rank : job.all) {
          job.launch(rank, rank == 1 ? perBucket : 20);
        }
        job.allReduce(job.all, bucket < 9, (2 * step) + 1);
      });
      job.synchronize();
    });
    return job.warnings();
  };
  SECTION("a slow GPU") {
    CHECK_THAT(
        train(0, 30), Catch::Matches("ranks 0 and 2 lose 3[234]% .* on node0: its GPU is slower"));
  }
  SECTION("a late host") {
    CHECK_THAT(train(70, 20), Catch::Contains("rank 1, which is in its DataLoader"));
  }
  SECTION("a small lag, which every bucket shows again") {
    CHECK(train(0, 21).empty());
  }
}

TEST_CASE("The late rank is heard even after others' stacks have filled the limit", "[slowdowns]") {
  constexpr Rank kSize = 24;
  constexpr Rank kLate = kSize - 1;
  TimedJob job(kSize);
  trainWith(job, [&](int) { job.work(kLate, 60, "load"); });
  Requests requests;
  Roster roster(requests, {.worldSize = kSize});
  for (const Rank rank : job.all) {
    roster.admit(rank + 1, {.rank = rank, .worldSize = kSize}, 0);
    Snapshot snapshot;
    snapshot.isHome = true;
    snapshot.awakeMicros = 6'000'000;
    snapshot.waitedMicros = rank == kLate ? 0 : 3'600'000;
    roster.onSnapshot(rank, snapshot);
  }
  Succession succession(roster);
  JobLog log(roster);
  Slowdowns slowdowns(roster, succession, log);
  const Millis now = 30'000;
  slowdowns.tick(now);
  for (const bool samples : {false, true}) {
    const TimelineRequest request = requests.latest;
    REQUIRE((request.sampleGap > 0) == samples);
    for (auto& [rank, timeline] : job.finish()) {
      timeline.request = request.id;
      timeline.places.emplace_back(Stack(samples ? 70'000 : 0));
      slowdowns.onTimeline(rank, std::move(timeline));
      slowdowns.tick(now);
    }
  }
  REQUIRE(slowdowns.current().size() == 1);
  CHECK(slowdowns.current()[0].ranks == RankSet({kLate}));
}

TEST_CASE("A rank's times are aligned despite its clock and slow messages", "[slowdowns]") {
  constexpr Micros kAhead = 7'000'000;
  constexpr Micros kTravel = 20'000;
  ClockOffset offset;
  ClockLags lags;
  Micros now = 0;
  for (const Micros queued : {90'000, 0, 40'000}) {
    now += 500'000;
    offset.onPulse({.sentAt = now}, now + kTravel + queued + kAhead);
    lags.onStatus(1, {.sentAt = now + kAhead + offset.get().value()}, now + kTravel + queued);
  }
  Timeline timeline{.until = now + kAhead};
  timeline.shift(offset.get().value());
  lags.correct(1, timeline);
  CHECK(timeline.until == now);
}

TEST_CASE("A rank on the coordinator's host keeps its times, however late messages are") {
  ClockOffset offset;
  offset.onPulse({.sentAt = 500'000, .clock = steadyClockId()}, 590'000);
  CHECK(offset.get() == 0);
  CHECK(offset.isExact());
}

} // namespace watchdog::staged

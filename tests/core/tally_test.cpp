#include "core/coordinator/tally.h"

#include <catch2/catch.hpp>

using namespace watchdog;

namespace {

// A coordinator's tally for three connected ranks, whose rulings are only recorded.
struct Count : Transport {
  static constexpr Rank kRanks = 3;
  using Kinds = std::vector<Ruling::Kind>;

  explicit Count(Rank connected = kRanks) {
    for (Rank rank = 0; rank < connected; ++rank) {
      roster.admit(rank, {.rank = rank, .worldSize = kRanks}, 0);
      roster.onSnapshot(rank, {});
    }
  }
  void send(PeerId peer, const Packet& packet) override {
    const Message message = decode(bodyOf(packet)).value();
    if (const auto* ruling = std::get_if<Ruling>(&message)) {
      heard.at(peer).push_back(ruling->kind);
      last = *ruling;
    }
    notices += std::holds_alternative<Notice>(message) ? 1 : 0;
  }
  void probe(Rank /*rank*/, const Address& /*address*/) override {}

  void vote(Rank rank, Stance stance, std::vector<Fingerprint> fingerprints = {}) {
    tally.onVote(rank, {1, stance, false, {}, std::move(fingerprints)}, 0);
    tally.tick(mayEndRound, 0);
  }
  void object(Rank rank, Stance stance, bool hasStopped) {
    tally.onVote(rank, {1, stance, hasStopped, Report{.message = "a fault"}}, 0);
    tally.tick(mayEndRound, 0);
  }

  Roster roster{*this, {.worldSize = kRanks}};
  Tally tally{roster};
  bool mayEndRound = true;
  std::array<Kinds, kRanks> heard;
  Ruling last;
  int notices = 0;
};

} // namespace

TEST_CASE_METHOD(Count, "A step commits only once every rank is ready", "[tally]") {
  vote(0, Stance::Ready);
  vote(2, Stance::Ready);
  CHECK(heard[0].empty());
  vote(1, Stance::Ready);
  CHECK(heard[0] == Kinds{Ruling::Kind::Commit});
  CHECK((heard[1] == heard[0] && heard[2] == heard[0]));
}

TEST_CASE_METHOD(Count, "Nothing is aborted until all ranks are in the doomed step", "[tally]") {
  using enum Ruling::Kind;
  const Stance lastStance = GENERATE(Stance::Failed, Stance::Abandoned);
  vote(0, Stance::Ready);
  object(1, Stance::Failed, false);
  object(0, Stance::Ready, true);
  object(1, Stance::Failed, true);
  CHECK(heard[2] == Kinds{Doomed});
  object(2, Stance::Working, true);
  object(0, Stance::Failed, true);
  CHECK(heard[2] == Kinds{Doomed, Stop});
  object(2, lastStance, true);
  CHECK(heard[0] == Kinds{Doomed, Stop, lastStance == Stance::Failed ? Skip : Split});
  CHECK(notices == (lastStance == Stance::Failed ? 1 : 0));
}

TEST_CASE_METHOD(Count, "A verdict on its way keeps ready ranks from committing", "[tally]") {
  mayEndRound = false;
  for (Rank rank = 0; rank < kRanks; ++rank) {
    vote(rank, Stance::Ready);
  }
  object(1, Stance::Ready, false);
  tally.tick(true, 0);
  CHECK(heard[0] == Kinds{Ruling::Kind::Doomed});
}

TEST_CASE_METHOD(Count, "A new coordinator repeats a ruling that one rank has had", "[tally]") {
  vote(0, Stance::Ready);
  tally.adopt({1, Ruling::Kind::Commit});
  object(2, Stance::Ready, false);
  CHECK(heard[0] == Kinds{Ruling::Kind::Commit});
  CHECK(heard[2] == heard[0]);
  CHECK(heard[1].empty());
}

TEST_CASE_METHOD(Count, "Calls that differ, or that a member lacks, are to be checked", "[tally]") {
  vote(0, Stance::Ready, {{1, 5, 3}, {2, 5, 3}, {3, 5, 2}, {4, 5, 2, 7}});
  vote(1, Stance::Ready, {{1, 5, 3}, {2, 6, 3}, {4, 5, 2, 1}});
  vote(2, Stance::Ready, {{1, 5, 3}, {2, 5, 3}});
  CHECK(last.kind == Ruling::Kind::Check);
  CHECK(last.unequal == std::vector<uint64_t>{2, 3, 4});
}

TEST_CASE("No call is failed while a rank cannot hear of it", "[tally]") {
  Count count(2);
  count.object(0, Stance::Failed, false);
  count.vote(1, Stance::Ready);
  count.tally.tick(true, kJoiningTime - 1);
  CHECK(count.heard[1].empty());
  count.tally.tick(true, kJoiningTime);
  CHECK(count.heard[1] == Count::Kinds{Ruling::Kind::Split});
  CHECK_THAT(count.last.cause->message, Catch::Contains("reached on rank 2, and a fault"));
}

// The record of calls, and the plain types beneath it.
#include <catch2/catch.hpp>
#include <set>
#include <thread>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/record/sites.h"
#include "core/sample/lane_scanner.h"
#include "core/sample/usual_waits.h"
#include "plain_lane.h"

namespace watchdog {
namespace {

constexpr uint8_t kInt32 = 3;
constexpr uint8_t kFloat32 = 6;

uint64_t keyOf(Op op, uint8_t dtype = kFloat32, uint8_t reduceOp = 0, Rank root = kNoRank) {
  return Signature{op, dtype, reduceOp, false, root, 4, 16}.matchKey();
}

Record transferWith(Op op, Rank peer) {
  return {.signature = {.op = op, .peer = peer}};
}

struct ScannedLane {
  static constexpr uint64_t kSpan = 16;
  std::shared_ptr<PlainLane> lane = std::make_shared<PlainLane>(LaneInfo{
      .id = 1,
      .number = 1,
      .group = "0",
      .label = "default",
      .globalRanks = {0, 1},
      .seq = std::make_shared<std::atomic<uint64_t>>()});
  Sites sites;
  LaneScanner scanner{lane, sites, kSpan};

  Batch call(uint64_t times, Op op = Op::AllReduce, SiteId site = 1, uint16_t marks = kDone) {
    Batch last;
    for (; times > 0; --times) {
      last = lane->call({.signature = {.op = op}, .site = site, .marks = marks});
    }
    return last;
  }

  std::vector<Digest> digests() {
    std::vector<Digest> taken;
    scanner.scan();
    scanner.takeDigests(taken);
    return taken;
  }
};

} // namespace

TEST_CASE("A RankSet holds exactly its ranks", "[model]") {
  constexpr Rank kRanks = 10;
  for (unsigned bits = 0; bits < 1U << kRanks; ++bits) {
    std::vector<Rank> ranks;
    for (Rank rank = 0; rank < kRanks; ++rank) {
      if (((bits >> rank) & 1U) != 0) {
        ranks.push_back(rank);
      }
    }
    std::vector<Rank> jumbled(ranks.rbegin(), ranks.rend());
    jumbled.insert(jumbled.end(), ranks.begin(), ranks.end());
    const RankSet set(jumbled);
    std::vector<Rank> contained = RankSet::upTo(kRanks + 1).list();
    std::erase_if(contained, [&](Rank rank) { return !set.contains(rank); });
    REQUIRE((set.isValid() && set.list() == ranks && contained == ranks));
  }
  CHECK(RankSet({2, 0, 1}) == RankSet::upTo(3));
  CHECK(RankSet({-1, kMaxRanks}).empty());
}

TEST_CASE("A RankSet reads as a few ranges", "[model]") {
  CHECK(RankSet().describe() == "no rank");
  CHECK(RankSet({3}).describe() == "rank 3");
  CHECK(RankSet({0, 1, 2, 5}).describe() == "ranks 0-2, 5");
  CHECK(RankSet({0, 8, 16, 24, 32}).describe() == "ranks 0, 8, ..., 32");
  CHECK(RankSet({0, 2, 5, 9, 14, 20}).describe() == "ranks 0, 2, 5, 9 and 2 more");
}

TEST_CASE("Calls that may legally meet have one match key", "[model]") {
  constexpr uint8_t kPremulSum = 8;
  CHECK(keyOf(Op::AllGather, kInt32) == keyOf(Op::AllGather));
  CHECK(keyOf(Op::AllReduce, kFloat32, kPremulSum) == keyOf(Op::AllReduce));
  const Signature asBytes{.op = Op::AllGather, .timed = true, .count = 16, .bytes = 16};
  CHECK(asBytes.matchKey() == keyOf(Op::AllGather));
}

TEST_CASE("Op, size, root, and a reduction's dtype and operator change the key", "[model]") {
  std::set<uint64_t> keys;
  size_t calls = 0;
  for (uint8_t op = 0; op <= static_cast<uint8_t>(Op::Last); ++op) {
    for (Rank root = kNoRank; root < 16; ++root) {
      for (int64_t bytes = Signature::kAnySize; bytes < 16; ++bytes, ++calls) {
        keys.insert(Signature{.op = static_cast<Op>(op), .peer = root, .bytes = bytes}.matchKey());
      }
    }
  }
  CHECK(keys.size() == calls);
  for (const Op op : {Op::AllReduce, Op::ReduceScatter, Op::Reduce}) {
    CHECK(keyOf(op, kInt32) != keyOf(op));
    CHECK(keyOf(op, kFloat32, 4) != keyOf(op));
  }
}

TEST_CASE("A ring forgets its oldest records, and marks that come too late", "[record]") {
  Ring ring(false);
  CHECK_FALSE(ring.read(0));
  CHECK_FALSE(ring.read(1));
  for (uint64_t slot = 1; slot <= Ring::kCapacity + 1; ++slot) {
    ring.append({.slot = slot, .marks = kEntered});
  }
  ring.mark(1, kDone);
  ring.mark(2, kDone);
  CHECK(ring.oldest() == 2);
  CHECK_FALSE(ring.read(1));
  CHECK(ring.read(2).value().marks == (kEntered | kDone));
  CHECK(ring.read(ring.newest()).value().isPending());
}

TEST_CASE("A ring keeps pending calls past its capacity, until they end", "[record]") {
  Ring ring;
  for (uint64_t slot = 1; slot <= 3 * Ring::kCapacity; ++slot) {
    ring.append({.slot = slot, .marks = slot == 5 || slot == 9 ? kEntered : kDone});
  }
  CHECK(ring.nextPending(0) == 5);
  CHECK(ring.backlogIn(6, 9) == std::vector<uint64_t>{9});
  ring.mark(5, kDone);
  ring.mark(9, kAwaited);
  CHECK(ring.read(ring.nextPending(0)).value().marks == (kEntered | kAwaited));
  ring.mark(9, kDone);
  CHECK(ring.nextPending(0) == 0);
  CHECK_FALSE(ring.hasBacklog());
}

TEST_CASE("A wait is news once, when it outlasts the usual ones", "[record]") {
  UsualWaits waits;
  CHECK(waits.becomesUnusual(1000, 1000));
  CHECK_FALSE(waits.becomesUnusual(2000, 2000));
  CHECK_FALSE(waits.becomesUnusual(0, 2100));
  CHECK_FALSE(waits.becomesUnusual(2900, 5000));
  CHECK(waits.becomesUnusual(3000, 5100));
  CHECK_FALSE(waits.becomesUnusual(0, 5200));
  CHECK(waits.becomesUnusual(300, 3'600'000));
}

TEST_CASE("Characters that change the direction of text are not printable", "[record]") {
  const std::string override{'\xe2', '\x80', '\xae'};
  CHECK(printable("a" + override + "b\u00e9") == "a???b\u00e9");
}

TEST_CASE("A ring never shows half a record while it is written and marked", "[record]") {
  constexpr uint64_t kRecords = 20 * Ring::kCapacity;
  Ring ring;
  std::atomic<uint64_t> whole{0};
  std::atomic<uint64_t> torn{0};
  const auto read = [&](uint64_t index) {
    if (const auto record = ring.read(index)) {
      const bool isWhole = record->slot == index && record->balance == mix(index, 1) &&
                           (!record->has(kDone) || index % 3 == 0);
      ++(isWhole ? whole : torn);
    }
  };
  std::atomic<bool> stop{false};
  std::thread reader([&] {
    while (!stop) {
      read(ring.oldest()); // the next to be overwritten
      read(ring.newest());
    }
  });
  std::thread marker([&] {
    while (!stop) {
      ring.mark(ring.oldest() / 3 * 3, kDone);
      ring.mark(ring.newest() / 3 * 3, kDone);
    }
  });
  for (uint64_t index = 1; index <= kRecords || whole + torn < kRecords; ++index) {
    ring.append({.slot = index, .balance = mix(index, 1)});
  }
  stop = true;
  reader.join();
  marker.join();
  CHECK(torn == 0);
}

TEST_CASE("Transfers are counted by direction, peer and tag, and end in any order", "[record]") {
  Transfers transfers;
  const auto slotOf = [&](Op op, Rank peer, int64_t tag) {
    return transfers.find(transfers.begin(transferWith(op, peer), tag)).value().record.slot;
  };
  CHECK(slotOf(Op::Send, 1, 0) == 1);
  CHECK(slotOf(Op::Send, 1, 0) == 2);
  CHECK(slotOf(Op::Recv, 1, 0) == 1);
  CHECK(slotOf(Op::Send, 2, 0) == 1);
  CHECK(slotOf(Op::Send, 1, 7) == 1);
  transfers.mark(2, kDone);
  CHECK(transfers.open(2).back().index == 3);
  const LaneState lane{.sequences = transfers.sequences(SIZE_MAX)};
  CHECK(lane.sequence(Op::Send, 1, 0)->last.done);
  CHECK_FALSE(lane.sequence(Op::Send, 1, 7)->last.done);
  CHECK(lane.sequence(Op::Send, 1, 0)->last.slot == 2);
  CHECK(lane.sequences.size() == 5); // the first send is still shown, after the four streams
  CHECK(transfers.sequences(1).size() == 1);
  CHECK(transfers.isExact());
}

TEST_CASE("Transfers say when their counts cannot be trusted", "[record]") {
  Transfers transfers;
  SECTION("while a receive from any rank is open") {
    const uint64_t index = transfers.begin(transferWith(Op::Recv, kNoRank), 0);
    CHECK_FALSE(transfers.isExact());
    transfers.countReceive(index, 3);
    transfers.mark(index, kDone);
    CHECK(transfers.isExact());
    CHECK(transfers.find(transfers.begin(transferWith(Op::Recv, 3), 0)).value().record.slot == 2);
  }
  SECTION("after a receive from one rank overtook one from any") {
    const uint64_t index = transfers.begin(transferWith(Op::Recv, kNoRank), 0);
    transfers.begin(transferWith(Op::Recv, 3), 0);
    transfers.countReceive(index, 3);
    transfers.mark(index, kDone);
    CHECK_FALSE(transfers.isExact());
  }
  SECTION("after the backend refused one") {
    transfers.mark(transfers.begin(transferWith(Op::Send, 1), 0), kVoid);
    CHECK_FALSE(transfers.isExact());
  }
  SECTION("after too many tags to keep") {
    for (int64_t tag = 0; tag < 5000; ++tag) {
      transfers.mark(transfers.begin(transferWith(Op::Send, 1), tag), kDone);
    }
    CHECK_FALSE(transfers.isExact());
    CHECK(transfers.sequences(SIZE_MAX).size() <= 2048);
  }
}

TEST_CASE("The balances of splits cancel only if those are transposes", "[record]") {
  const std::vector<Rank> ranks{5, 2, 9};
  using Matrix = std::vector<std::vector<int64_t>>;
  const Matrix sent{{1, 2, 3}, {4, 5, 6}, {7, 0, 9}};
  const auto total = [&](const Matrix& expected) {
    uint64_t sum = 0;
    for (size_t at = 0; at < ranks.size(); ++at) {
      sum += Splits(ranks, ranks[at]).balance(sent[at], expected[at]);
    }
    return sum;
  };
  CHECK(total({{1, 4, 7}, {2, 5, 0}, {3, 6, 9}}) == 0);
  CHECK(total({{1, 7, 4}, {2, 5, 0}, {3, 6, 9}}) != 0);
  CHECK(total(sent) != 0);

  Splits splits(ranks, 5);
  splits.remember(4, {1, 2, 3}, {1, 4, 7});
  Call call{.slot = 4};
  splits.fill(call);
  CHECK(call.sendBytes == std::vector<int64_t>{2, 1, 3}); // by global rank
  CHECK(call.recvBytes == std::vector<int64_t>{4, 1, 7});
}

TEST_CASE("A site is read once, and its table has a bound", "[record]") {
  Sites sites;
  int reads = 0;
  const auto intern = [&](uint64_t place, int32_t line) {
    return sites.intern(mix(place, 0), [&] {
      ++reads;
      return Stack{{"train.py", "main", line}};
    });
  };
  const SiteId site = intern(0, 41);
  CHECK(intern(0, 41) == site);
  CHECK(reads == 1);
  CHECK(intern(1, 41) == site); // the same line, after Python rewrote its bytecode
  CHECK(sites.stack(intern(2, 42)).at(0).line == 42);
  for (uint64_t place = 3; place < Sites::kMostFingerprints; ++place) {
    intern(place, 1);
  }
  CHECK(intern(Sites::kMostFingerprints, 2) == 0);
  CHECK(sites.stack(0).empty());
  CHECK(intern(0, 41) == site);
}

TEST_CASE("Digests depend on the calls and their order, not on when they are read", "[record]") {
  ScannedLane one;
  ScannedLane other;
  one.call(19);
  one.call(1, Op::Barrier);
  const std::vector<Digest> usual = one.digests();
  REQUIRE(usual.size() == 3);
  CHECK(
      (usual[0].last == 16 && usual[1].last == 19 && usual[2].first == 17 && usual[2].last == 20));
  CHECK(one.digests().empty());

  other.call(5, Op::AllReduce, 2);
  CHECK(other.digests().at(1).last == 5);
  other.call(13);
  const bool swapped = GENERATE(false, true);
  other.call(1, swapped ? Op::Barrier : Op::AllReduce);
  other.call(1, swapped ? Op::AllReduce : Op::Barrier);
  const std::vector<Digest> own = other.digests();
  CHECK(own.at(0).hash == usual[0].hash);
  CHECK((own.at(2).hash != usual[2].hash) == swapped);
}

TEST_CASE("A call that the backend refused leaves no trace in the digest", "[record]") {
  ScannedLane one;
  ScannedLane other;
  const Batch refused = one.call(1, Op::Barrier, 1, 0);
  CHECK(one.digests().empty());
  one.lane->withdraw(refused);
  one.call(1);
  other.call(1);
  CHECK(one.digests().at(0).hash == other.digests().at(0).hash);
  CHECK(one.lane->issued() == 1);
}

TEST_CASE("A scanner that was lapped claims only what it saw", "[record]") {
  ScannedLane lapped;
  lapped.call(Ring::kCapacity + 5);
  CHECK(lapped.digests().at(0).first == 6);
  CHECK(lapped.scanner.siteCountsBefore(Ring::kCapacity).empty());
}

TEST_CASE("A scanner finds the oldest open call, and counts the sites before it", "[record]") {
  ScannedLane own;
  own.call(3, Op::AllReduce, 1);
  const Batch open = own.call(1, Op::AllReduce, 1, kEntered);
  own.call(1, Op::Barrier, 2);
  own.scanner.scan();
  CHECK(own.scanner.oldestPending() == 4);
  const std::vector<SiteCount> counts = own.scanner.siteCountsBefore(4);
  REQUIRE(counts.size() == 1);
  CHECK((counts[0].count == 3 && counts[0].firstSeq == 1 && counts[0].lastSeq == 3));
  own.lane->mark(open, kDone);
  own.scanner.scan();
  CHECK(own.scanner.oldestPending() == 0);
}

TEST_CASE("Waited time counts overlaps once, and long waits only if they recur", "[record]") {
  constexpr int64_t kSecond = 1'000'000'000;
  WaitedTime waited;
  const auto totalAfter = [&](int64_t from, int64_t to) {
    waited.add(from * kSecond, to * kSecond);
    return waited.nanos() / kSecond;
  };
  CHECK(totalAfter(1, 4) == 3);
  CHECK(totalAfter(2, 6) == 5);
  CHECK(totalAfter(10, 25) == 5);
  CHECK(totalAfter(100, 115) == 20);
  CHECK(totalAfter(190, 205) == 35);
  CHECK(totalAfter(2000, 2060) == 35);
}

TEST_CASE("The alarm is stopped after each call only while a job pauses", "[record]") {
  AlarmClock clock;
  Micros now = 0;
  uint64_t call = 0;
  const auto changesIn = [&](int calls, Millis gap) {
    const uint64_t before = clock.changes();
    for (int made = 0; made < calls; ++made) {
      clock.onBegin(++call, now += gap * kMicrosPerMilli);
      clock.onEnd(call);
    }
    return clock.changes() - before;
  };
  CHECK(changesIn(100, kAlarmAfter) == 200);
  changesIn(100, 1);
  CHECK(changesIn(100, kAlarmAfter / 2) == 100);
  CHECK(changesIn(120, 1) == 120 * kNanosPerMilli / kAlarmReuseNanos);
  CHECK(changesIn(1, kAlarmAfter) == 2);
  // The end of an earlier call leaves the timer set for the latest.
  clock.onBegin(call + 1, now);
  const uint64_t before = clock.changes();
  clock.onEnd(call);
  CHECK(clock.changes() == before);
}

TEST_CASE("The awake clock leaves out a suspension", "[base]") {
  AwakeClock clock;
  CHECK(clock.advance(5000) == 0);
  CHECK(clock.advance(5035) == 35);
  CHECK(clock.advance(3'600'000) == 36);
  CHECK(clock.advance(3'600'000 + kLongestStep) == 36 + kLongestStep);
}

TEST_CASE("Printable text is one line of valid UTF-8 with no control characters", "[base]") {
  CHECK(printable("größe 数 🙂") == "größe 数 🙂");
  CHECK(printable("a\nb\tc\r\x1b[2J\x7f") == "a b c??[2J?");
  CHECK(printable("\xc2\x9b") == "??"); // a control character of two bytes
  CHECK(printable("\xc0\xaf \xed\xa0\x80 \xff \xe6\x95") == "?? ??? ? ??");
  CHECK(printable("abcdef", 3) == "abc...");
  CHECK(printable("数数", 2) == "数...");
}

TEST_CASE("the lanes of a group never give out the same seq") {
  constexpr uint64_t kCallsEach = 20'000;
  const auto seq = std::make_shared<std::atomic<uint64_t>>();
  PlainLane gloo({.number = 1, .seq = seq});
  PlainLane nccl({.number = 2, .seq = seq});
  const auto callMany = [](PlainLane& lane) {
    for (uint64_t call = 0; call < kCallsEach; ++call) {
      lane.call({.marks = kDone});
    }
  };
  std::thread other(callMany, std::ref(gloo));
  callMany(nccl);
  other.join();
  CHECK(*seq == 2 * kCallsEach);

  const Batch refused = nccl.call({});
  gloo.call({});
  nccl.withdraw(refused);
  CHECK(nccl.read(nccl.call({}).first).value_or(Record{}).seq == (2 * kCallsEach) + 3);
}

} // namespace watchdog

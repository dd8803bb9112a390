#include <catch2/catch.hpp>

#include "../fuzz/conversation.h"

using namespace watchdog;

namespace {

std::string bytesOf(const Message& message) {
  return std::string(bodyOf(encode(message)));
}

Snapshot throughWire(const Snapshot& snapshot, SharedPool& pool) {
  return std::get<Status>(decode(bytesOf(Status{.snapshot = snapshot}), &pool).value()).snapshot;
}

Stack stackAt(int32_t line) {
  return {{"/workspace/train.py", "main", line, true}};
}

} // namespace

TEST_CASE("Every kind of message survives the wire, and no part of one does", "[wire]") {
  fuzz::Samples samples(1);
  for (size_t turn = 0; turn < 8 * std::variant_size_v<Message>; ++turn) {
    const size_t kind = turn % std::variant_size_v<Message>;
    const std::string body = bytesOf(samples.any(kind));
    const Message decoded = decode(body).value();
    REQUIRE(decoded.index() == kind);
    REQUIRE(bytesOf(decoded) == body);
    REQUIRE_FALSE(decode(body + '\0'));
    REQUIRE_FALSE(decode(body.substr(0, samples.below(body.size()))));
  }
}

TEST_CASE("Numbers and text keep their values on the wire", "[wire]") {
  const std::vector<int64_t> edges = {INT64_MIN, -2, -1, 0, 126, 127, INT64_MAX};
  const Wait wait{
      .id = UINT64_MAX,
      .kind = WaitKind::Last,
      .call = {.sendBytes = edges},
      .error = std::string("a\0\xff", 3),
      .members = RankSet({1, 4, 7, 8, kMaxRanks - 1})};
  const Message decoded = decode(bytesOf(Status{.snapshot = {.waits = {wait}}})).value();
  const Wait& got = std::get<Status>(decoded).snapshot.waits.at(0);
  CHECK(got.id == wait.id);
  CHECK(got.kind == wait.kind);
  CHECK(got.call.signature.peer == kNoRank);
  CHECK(got.call.sendBytes == edges);
  CHECK(got.limit == kNever);
  CHECK(got.error == wait.error);
  CHECK(got.members == wait.members);
}

TEST_CASE("A packet begins with the length of its body, lowest byte first", "[wire]") {
  const Packet packet = encode(Answer{.json = std::string(299, 'x')});
  CHECK(packet->size() == kPacketHeader + 303);
  CHECK(packet->substr(0, kPacketHeader) == std::string("\x2f\x01\0\0", kPacketHeader));
}

TEST_CASE("Values that no rank could have sent are refused", "[wire]") {
  CHECK_FALSE(decode(bytesOf(Hello{.identity = {.rank = -1}})));
  CHECK_FALSE(decode(bytesOf(Hello{.identity = {.rank = kMaxRanks}})));
  CHECK_FALSE(decode(bytesOf(Hello{.identity = {.worldSize = 0}})));
  CHECK_FALSE(decode(bytesOf(Inquiry{.witnesses = RankSet::upTo(kMaxRanks + 1)})));
  CHECK_FALSE(decode(bytesOf(Status{.snapshot = {.waits = {{.age = -1}}}})));
  CHECK_FALSE(decode(std::string(1, std::variant_size_v<Message>)));

  std::string outcome = bytesOf(Welcome{.outcome = Welcome::Outcome::Last});
  ++outcome[1];
  CHECK_FALSE(decode(outcome));
  const std::string hugeCount = std::string(8, '\xff') + '\x7f';
  CHECK_FALSE(decode(bytesOf(Pulse{}).substr(0, 1) + hugeCount));
  CHECK_FALSE(decode(bytesOf(Notice{}).substr(0, 1) + hugeCount));
}

TEST_CASE("What ranks send alike is stored once, and an edit changes one copy", "[wire]") {
  SharedPool pool;
  const Snapshot usual{.sites = {{1, stackAt(7)}}, .timeline = Timeline{.places = {stackAt(8)}}};
  Snapshot other = usual;
  other.gpu = "0000:17:00.0";
  other.timeline.edit().request = 2;
  const Snapshot first = throughWire(usual, pool);
  const Snapshot second = throughWire(other, pool);
  CHECK(&first.site(1) == &second.site(1));
  CHECK(&first.timeline->stackAt(0) == &second.timeline->stackAt(0));
  CHECK(first.timeline->request == 0);
  CHECK(second.timeline->request == 2);

  Snapshot odd = throughWire({.sites = {{1, stackAt(9)}}}, pool);
  CHECK(odd.site(1).at(0).line == 9);
  odd.sites.edit().at(0).stack = stackAt(10);
  CHECK(throughWire({.sites = {{1, stackAt(9)}}}, pool).site(1).at(0).line == 9);
}

TEST_CASE("A pool keeps only what is in use, and tells types with equal bytes apart", "[wire]") {
  SharedPool pool;
  const Snapshot kept = throughWire({.sites = {{1, stackAt(0)}}}, pool);
  for (int32_t line = 1; line < 2000; ++line) {
    throughWire({.sites = {{1, stackAt(line)}}}, pool);
  }
  CHECK(pool.size() < 500);
  CHECK(&throughWire(kept, pool).site(1) == &kept.site(1));

  SharedPool fresh;
  throughWire({.sites = std::vector<Site>(), .threads = std::vector<ThreadState>()}, fresh);
  CHECK(fresh.size() == 2);
}

TEST_CASE("The limit on repeated text holds across the shared parts of a message", "[wire]") {
  const Stack large(40, {.file = std::string(size_t{1} << 20U, 'f')});
  SharedPool pool;
  const Snapshot kept = throughWire({.sites = {{1, large}}}, pool);
  const std::string twice =
      bytesOf(Status{.snapshot = {.sites = kept.sites, .threads = {{.stack = large}}}});
  CHECK_FALSE(decode(twice));
  CHECK_FALSE(decode(twice, &pool));
}

TEST_CASE("A set made from impossible ranks still crosses the wire", "[wire]") {
  const Inquiry inquiry{.witnesses = RankSet({INT32_MIN, -1, 3, kMaxRanks, INT32_MAX})};
  CHECK(std::get<Inquiry>(decode(bytesOf(inquiry)).value()).witnesses == RankSet({3}));
}

TEST_CASE("The fuzzer's seeds take a coordinator to verdicts of several causes", "[wire]") {
  std::set<Cause> verdicts;
  for (uint64_t seed = 0; seed < 80; ++seed) {
    fuzz::Listener listener;
    listener.hear(fuzz::sampleConversation(seed));
    verdicts.merge(listener.verdicts);
  }
  CHECK(verdicts.size() >= 3);
}

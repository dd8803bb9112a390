#include <catch2/catch.hpp>

#include "../fuzz/conversation.h"

using namespace watchdog;

namespace {

std::string bytesOf(const Message& message) {
  return std::string(bodyOf(encode(message)));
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

#pragma once

#include <array>
#include <random>

#include "../core/backend_traits.h"
#include "core/coordinator/messages.h"
#include "core/model/members.h"

// Seeded messages. They describe one small job, so that together they often amount to a hang.
namespace watchdog::fuzz {

class Samples {
 public:
  static constexpr Rank kWorldSize = 4;

  explicit Samples(uint64_t seed) : random_(seed) {}

  uint64_t below(uint64_t limit) {
    return random_() % limit;
  }
  bool oneIn(uint64_t times) {
    return below(times) == 0;
  }

  // Any kind of message, with every field set.
  Message any(size_t kind) {
    Message message = ofKind(kind, std::make_index_sequence<std::variant_size_v<Message>>());
    std::visit(*this, message);
    return message;
  }

  // A report that a rank could have sent, but for a field here and there.
  Status status(Rank rank) {
    Status status;
    Snapshot& snapshot = status.snapshot;
    snapshot.life = oneIn(8) ? pick<Life>() : Life::Running;
    snapshot.warnAfter = 1000;
    snapshot.lanes = {laneOf(rank, 1), laneOf(rank, 2)};
    for (uint64_t left = below(3); left > 0; --left) {
      snapshot.waits.push_back(waitOn(snapshot.lanes[below(2)]));
      snapshot.waits.back().id = left;
    }
    (*this)(snapshot.sites, snapshot.threads, snapshot.workers, snapshot.crash, snapshot.formed);
    status.digests = {{.lane = 1, .first = 1, .last = 1 + below(3), .hash = below(8) / 7}};
    odds_ = oneIn(2) ? 30 : 300;
    (*this)(status);
    odds_ = 1;
    return status;
  }

  template <typename... Values>
  void operator()(Values&... values) {
    (scramble(values), ...);
  }

 private:
  template <size_t... kKinds>
  static Message ofKind(size_t kind, std::index_sequence<kKinds...> /*kinds*/) {
    return std::array{Message(std::in_place_index<kKinds>)...}[kind];
  }

  template <typename Enum>
  Enum pick() {
    return static_cast<Enum>(below(static_cast<uint64_t>(Enum::Last) + 1));
  }

  Call callOf(uint64_t slot, Op op) {
    Call call{.slot = slot, .seq = slot, .signature = {.op = op, .bytes = 4}, .thread = 1};
    call.site = below(3);
    if (isTransfer(op)) {
      call.signature.peer = static_cast<Rank>(below(kWorldSize + 1)) - 1;
      call.signature.bytes += oneIn(4) ? 4 : 0;
    } else if (op == Op::AllToAll) {
      call.balance = oneIn(16) ? 1 : 0;
      call.sendBytes = call.recvBytes = {1, 1, 1, 1 + static_cast<int64_t>(call.balance)};
    }
    return call;
  }

  LaneState laneOf(Rank rank, LaneId id) {
    LaneState lane{.id = id, .label = "default", .traits = traitsLike(id == 2), .met = true};
    lane.members = id == 1 ? RankSet::upTo(kWorldSize) : RankSet({rank % 2, (rank % 2) + 2});
    lane.issued = 1 + below(3);
    for (uint64_t slot = 1; slot <= lane.issued; ++slot) {
      const Op usual = slot == 2 ? Op::AllToAll : Op::AllReduce;
      lane.calls.push_back(callOf(slot, oneIn(40) ? pick<Op>() : usual));
    }
    lane.sequences = {{.last = callOf(1, oneIn(2) ? Op::Send : Op::Recv)}};
    lane.sequences[0].droppedSlot = oneIn(4) ? 1 : 0;
    lane.siteCounts = {{static_cast<SiteId>(below(3)), 2, 1, 2}};
    return lane;
  }

  Wait waitOn(const LaneState& lane) {
    Wait wait{.kind = oneIn(2) ? WaitKind::Collective : pick<WaitKind>()};
    wait.call = wait.kind == WaitKind::Transfer ? lane.sequences[0].last : lane.calls->back();
    if (wait.isCall() || wait.kind == WaitKind::Fence || wait.kind == WaitKind::Destroy) {
      wait.lane = lane.id;
    } else {
      wait.members = lane.members;
    }
    wait.hold = oneIn(2) ? Hold::Certain : pick<Hold>();
    wait.age = wait.counted = static_cast<Millis>(below(4000));
    wait.limit = oneIn(2) ? 2000 : kNever;
    wait.error = oneIn(12) ? "Connection closed by peer" : "";
    return wait;
  }

  uint64_t number() {
    constexpr auto kEdges = std::to_array<uint64_t>(
        {UINT64_MAX, UINT64_MAX - 1, INT64_MAX, uint64_t{1} << 63U, INT32_MAX, uint64_t{1} << 31U,
         kNever, 255, 5000});
    return oneIn(4) ? kEdges[below(kEdges.size())] : below(kWorldSize + 1);
  }

  void scramble(std::string& text) {
    constexpr auto kTexts = std::to_array(
        {"", "main", "train.py", "/site-packages/torch/distributed/c10d.py", "Timed out", "a\nb\n",
         "\x1b[2J\"\\", "\xff\xc3", "MASTER_ADDR=x"});
    if (oneIn(odds_)) {
      text = kTexts[below(kTexts.size())];
    }
  }

  void scramble(RankSet& ranks) {
    if (oneIn(odds_)) {
      std::vector<Rank> some(below(5));
      for (Rank& rank : some) {
        rank = static_cast<Rank>(below(kWorldSize + 2));
      }
      ranks = RankSet(some);
    }
  }

  template <typename Item>
  void scramble(std::vector<Item>& items) {
    if (oneIn(odds_)) {
      items.resize(below(3));
    }
    for (Item& item : items) {
      scramble(item);
    }
  }

  template <typename Value>
  void scramble(Value& value) {
    if constexpr (requires { value.edit(); }) {
      scramble(value.edit());
    } else if constexpr (requires { value.isValid(); }) {
      // What the decoder would refuse is left to the mutation of bytes.
      const Value before = value;
      for (int tries = 0; tries < 32; ++tries, value = before) {
        visitMembers(value, *this);
        if (value.isValid()) {
          return;
        }
      }
    } else if constexpr (std::is_class_v<Value>) {
      visitMembers(value, *this);
    } else if constexpr (std::is_enum_v<Value>) {
      value = oneIn(odds_) ? pick<Value>() : value;
    } else {
      value = oneIn(odds_) ? static_cast<Value>(number()) : value;
    }
  }

  std::mt19937_64 random_;
  uint64_t odds_ = 1; // one field in this many is changed
};

} // namespace watchdog::fuzz

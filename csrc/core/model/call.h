#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/model/rank_set.h"

namespace watchdog {

// Families: every form of an op (list, tensor, coalesced) belongs to one.
enum class Op : uint8_t {
  AllReduce,
  AllGather,
  ReduceScatter,
  AllToAll,
  Broadcast,
  Reduce,
  Gather,
  Scatter,
  Barrier,
  MonitoredBarrier,
  Send,
  Recv,
  Join, // stands in for every call that the other members make before their own join
  Last = Join,
  Unknown, // a log does not always say; never sent
};

std::string_view opName(Op op);
Op opNamed(std::string_view name);
uint8_t dtypeNamed(std::string_view name);
uint8_t reduceOpNamed(std::string_view name);
bool reduces(Op op);
bool isRooted(Op op);
inline bool isTransfer(Op op) {
  return op == Op::Send || op == Op::Recv;
}

// What a call asked for.
struct Signature {
  static constexpr int64_t kAnySize = -1;
  // The size of a coalesced call in torch's record, which may stand for several of another rank's.
  static constexpr int64_t kIncomparable = -2;
  // For a dtype or an operator that the source does not record. A count or a root is then -1.
  static constexpr uint8_t kUnrecorded = UINT8_MAX;

  Op op = Op::Barrier;
  uint8_t dtype = 0; // c10::ScalarType
  uint8_t reduceOp = 0; // c10d::ReduceOp::RedOpType
  bool timed = false; // has a timeout of its own
  Rank peer = kNoRank; // the root, or the other end of a transfer; a global rank
  int64_t count = 0; // elements, as the user thinks of them
  int64_t bytes = 0; // the size on which ranks must agree

  // Equal for calls that may legally meet.
  uint64_t matchKey() const;
  // With what this call leaves unsaid taken from one that it may meet.
  Signature completedBy(const Signature& other) const;
  // "all_reduce(float32[4], SUM)"
  std::string describe() const;
  WATCHDOG_FIELDS(op, dtype, reduceOp, timed, peer, count, bytes)
};

// Names a call site within one rank; 0 is unknown.
using SiteId = uint32_t;
// Names the module that a call is for, alike on every rank; 0 is none.
using SubjectId = uint32_t;

// One rank's part in a collective or a transfer.
struct Call {
  uint64_t slot = 0; // calls of one lane and slot meet each other
  uint64_t seq = 0; // the number that the user is shown
  Signature signature;
  SiteId site = 0;
  SubjectId subject = 0;
  uint32_t thread = 0;
  bool done = false;
  // all_to_all: sums to 0 over the members if and only if their splits are transposes.
  uint64_t balance = 0;
  // The same, with each term multiplied by the sum of its two ranks, and by their product.
  uint64_t balanceBySum = 0;
  uint64_t balanceByProduct = 0;
  std::vector<int64_t>
      sendBytes; // by member in order of global rank; in a large group, a witness's
  std::vector<int64_t> recvBytes;
  WATCHDOG_FIELDS(
      slot,
      seq,
      signature,
      site,
      subject,
      thread,
      done,
      balance,
      balanceBySum,
      balanceByProduct,
      sendBytes,
      recvBytes)
};

// Functions of loaded libraries, told by their code objects. watchdog/_known_code.py lists them.
enum class KnownCode : uint8_t {
  None,
  Debugger, // holds its thread at a prompt
  AwaitsFuture,
  AwaitsDevice, // all of the current one
  AwaitsTask, // the loop of an actor, which an exception would end
  Saves, // writes a checkpoint
};

// A line of source near a frame's own; its number is 0 if there is none.
struct NearbyLine {
  int32_t line = 0;
  std::string text;
  WATCHDOG_FIELDS(line, text)
};

// The control flow around a line, as its indentation suggests.
struct Surroundings {
  NearbyLine guard; // the `if` that it is under
  bool isInElse = false;
  NearbyLine loop; // the innermost that it is in
  NearbyLine loopExit; // the `if` of a `break`, `return` or `continue` in a loop that it is in
  WATCHDOG_FIELDS(guard, isInElse, loop, loopExit)
};

// One frame of a Python stack.
struct Frame {
  std::string file;
  std::string function;
  int32_t line = 0;
  bool user = false; // outside the standard library and installed packages
  std::string text;
  KnownCode known = KnownCode::None; // not sent
  WATCHDOG_FIELDS(file, function, line, user, text)
};

// Of the user's, or of an installed package other than torch and ours, such as a trainer.
bool isProgramFile(std::string_view file, bool isUsers);
inline bool isProgram(const Frame& frame) {
  return isProgramFile(frame.file, frame.user);
}
// The same line, on any rank.
bool isSamePlace(const Frame& one, const Frame& other);

// Innermost frame first.
using Stack = std::vector<Frame>;

// Equal for the same place in the program, on any rank.
uint64_t stackKey(const Stack& stack);
// One step of that.
uint64_t mixPlace(uint64_t key, const Frame& frame);

Stack programFrames(const Stack& stack);
// How many of their outermost frames two stacks share.
size_t sharedDepth(const Stack& one, const Stack& other);

// The innermost frame of the user's, or else outside torch; null if there is none.
const Frame* userFrame(const Stack& stack);

} // namespace watchdog

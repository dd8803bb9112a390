#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/model/find.h"
#include "core/model/rank_set.h"

namespace watchdog {

// Every form of a collective (list, tensor, coalesced) counts as the same op.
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
  Join, // Horovod's join matches every call that the other members make before their own join.
  Last = Join,
  Unknown, // A log does not always name the op. No live rank sends this value.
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

// A Signature holds the arguments of a call, as far as the ranks must agree on them.
struct Signature {
  static constexpr int64_t kAnySize = -1;
  // A coalesced entry of Flight Recorder gets this size: it may stand for several calls.
  static constexpr int64_t kIncomparable = -2;
  // This stands for a dtype or an operator that was not recorded. A count or a root is then -1.
  static constexpr uint8_t kUnrecorded = UINT8_MAX;

  Op op = Op::Barrier;
  uint8_t dtype = 0; // This is a c10::ScalarType.
  uint8_t reduceOp = 0; // This is a c10d::ReduceOp::RedOpType.
  bool timed = false; // The call has a timeout of its own.
  Rank peer = kNoRank; // This global rank is the root, or the other end of a send or a receive.
  int64_t count = 0; // This number of elements is only printed. Ranks compare `bytes`.
  int64_t bytes = 0; // All ranks must agree on this size.

  // Returns a hash that is equal for two ranks' calls if they may legally match.
  uint64_t matchKey() const;
  // Returns a copy whose unrecorded arguments are taken from another rank's call.
  Signature completedBy(const Signature& other) const;
  // Returns "all_reduce(float32[4], SUM)".
  std::string describe() const;
};

// A SiteId names a call site within one rank. 0 means that the site is unknown.
using SiteId = uint32_t;
// A SubjectId names the nn.Module that a call is for, alike on every rank. 0 means none.
using SubjectId = uint32_t;

// Call is one rank's part in a collective or a transfer.
struct Call {
  uint64_t slot = 0; // This is the call's position in its group. Equal positions must match.
  uint64_t seq = 0; // Reports print this sequence number, as in "collective #4".
  Signature signature;
  SiteId site = 0;
  SubjectId subject = 0;
  uint32_t thread = 0;
  bool done = false;
  // This weighted sum of all_to_all bytes sent minus received totals 0 over ranks whose splits fit.
  uint64_t balance = 0;
  // These two are like `balance`, but weigh the bytes between two ranks by the sum, and the
  // product, of those ranks. From them, the coordinator works out whose all_to_all splits are
  // wrong.
  uint64_t balanceBySum = 0;
  uint64_t balanceByProduct = 0;
  // An all_to_all's splits are listed by global rank. In a large group, few ranks report them.
  std::vector<int64_t> sendBytes;
  std::vector<int64_t> recvBytes;
};

// KnownCode says what a thread is doing while it is in certain library functions.
enum class KnownCode : uint8_t {
  None,
  Debugger, // A debugger holds the thread at its prompt.
  AwaitsFuture,
  AwaitsDevice, // The thread waits for all work on the current GPU.
  AwaitsStream, // The thread waits for some work on a GPU, but we cannot tell which.
  AwaitsTask, // The thread is in an actor's idle loop, which an exception would end.
  Saves, // The thread writes a checkpoint.
};

struct Frame {
  std::string file;
  std::string function;
  int32_t line = 0;
  bool user = false; // The file is outside the standard library and installed packages.
  std::string text;
  KnownCode known = KnownCode::None; // This field is not sent to other ranks.
  WATCHDOG_FIELDS(file, line, function, user, text)
};

// Returns the part of a path below site-packages or dist-packages, or "" if it is under neither.
std::string_view pathInPackages(std::string_view file);
// The "program" is the user's code and every installed package but torch and this one.
bool isProgramFile(std::string_view file, bool isUsers);
inline bool isProgram(const Frame& frame) {
  return isProgramFile(frame.file, frame.user);
}
// Says whether the file is in an installed package, and is no mere wrapper that passes calls on.
bool isLibraryFile(std::string_view file);
inline bool isUsersOrLibrarys(const Frame& frame) {
  return frame.user || isLibraryFile(frame.file);
}
// Compares file names without their folders, which may differ between hosts.
bool isSamePlace(const Frame& one, const Frame& other);

// A stack has its innermost frame first.
using Stack = std::vector<Frame>;

// Returns a hash that is equal on every rank for the same lines of code.
uint64_t stackKey(const Stack& stack);
uint64_t mixPlace(uint64_t key, const Frame& frame);

Stack programFrames(const Stack& stack);
size_t sharedDepth(const Stack& one, const Stack& other);

// Returns the user's innermost frame, or else the innermost one outside torch, or null.
const Frame* userFrame(const Stack& stack);

} // namespace watchdog

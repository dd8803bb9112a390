// These bindings serve watchdog/_hooks/replicas.py.
#include <map>

#include "core/base/text.h"
#include "python/bindings.h"

namespace watchdog {
namespace {

// For each lane, this has how many collectives and how many transfers the rank has begun.
using CallCounts = std::map<LaneId, std::pair<uint64_t, uint64_t>>;

CallCounts countCalls(const Runtime& runtime) {
  CallCounts counts;
  for (const auto& lane : runtime.recorder->lanes()) {
    counts[lane->info.id] = {lane->ring.newest(), lane->transfers.begun()};
  }
  return counts;
}

// Returns false only if every call since `before` is known to be smaller than `elements` elements.
bool mayHaveExchanged(const Runtime& runtime, int64_t elements, CallCounts before) {
  for (const auto& lane : runtime.recorder->lanes()) {
    const auto [collectives, transfers] = before[lane->info.id];
    if (lane->transfers.begun() != transfers) {
      return true;
    }
    for (uint64_t index = lane->ring.newest(); index > collectives; --index) {
      const auto record = lane->ring.read(index);
      if (!record || record->signature.bytes < 0 || record->signature.count >= elements) {
        return true;
      }
    }
  }
  return false;
}

void noteChecksum(const Runtime& runtime, ReplicaChecksum replica) {
  constexpr size_t kMostKept = 8; // The limit is low, as every heartbeat carries all checksums.
  replica.model = printable(replica.model, 100);
  const Stack program = programFrames(replica.stack);
  const Frame* users = userFrame(program);
  replica.stack = users != nullptr ? Stack{program.front(), *users} : Stack{};
  runtime.recorder->update([&](auto& processState) {
    if (processState.replicas.size() < kMostKept) {
      processState.replicas.push_back(replica);
    }
  });
}

} // namespace

void bindReplicas(pybind11::module_& module) {
  module.def("count_calls", whileRunning(countCalls));
  module.def("may_have_exchanged", whileRunning(mayHaveExchanged));
  module.def("note_checksum", whileRunning(noteChecksum));
}

} // namespace watchdog

// This file has the methods of NcclLane that notice a C++ extension taking a communicator or a
// graph. The extension may then run collectives that we have no record of.
#include <array>
#include <mutex>

#include "adapters/c10d/common/torch_private.h"
#include "adapters/c10d/nccl/nccl_lane.h"
#include "adapters/portable/imports.h"

namespace watchdog {
namespace {

std::array<Redirection, 5> redirections;

// An extension may call from any thread, also while the watchdog is being turned on or off.
struct LatestRecorder {
  std::mutex mutex;
  std::weak_ptr<Recorder> recorder;
};
LatestRecorder* const watched = new LatestRecorder;

// Replaces a method of torch's that takes no arguments. `Note` is told whose method was called.
template <size_t Index, typename Result, auto Note>
Result replacement(void* self) {
  std::unique_lock lock(watched->mutex);
  const auto recorder = watched->recorder.lock();
  lock.unlock();
  if (recorder) {
    for (const auto& lane : NcclLane::openIn(*recorder)) {
      ((*lane).*Note)(self);
    }
  }
  return reinterpret_cast<Result (*)(void*)>(redirections[Index].original.load())(self);
}

template <size_t Index, typename Result, auto Note>
bool replace(const char* symbol) {
  redirections[Index].symbol = symbol;
  redirections[Index].replacement = reinterpret_cast<void*>(&replacement<Index, Result, Note>);
  return true;
}

} // namespace

// An extension has taken a CUDA graph, and may replay it unseen. We cannot tell which graph, so
// every group that may have a call in any graph stops comparing its calls between ranks.
void NcclLane::noteGraphTaken(const void* /*graph*/) {
  if (wasUsedUnwatched_ || wasCaptured_) {
    loseCount();
  }
}

void NcclLane::noteCommunicatorTaken(const void* backend) {
  if (lockBackend().get() == backend) {
    loseCount();
  }
}

void NcclLane::watchExtensions(const std::shared_ptr<Recorder>& recorder) {
  using namespace torch_private;
  [[maybe_unused]] static const bool isFilled =
      replace<0, void, &NcclLane::noteGraphTaken>(kReplayGraph) &&
      replace<1, void*, &NcclLane::noteGraphTaken>(kGetRawGraph) &&
      replace<2, void*, &NcclLane::noteGraphTaken>(kGetRawGraphExec) &&
      replace<3, int64_t, &NcclLane::noteCommunicatorTaken>(kGetLegacyCommunicator) &&
      replace<4, int64_t, &NcclLane::noteCommunicatorTaken>(kGetNccl2Communicator);
  if (recorder->active) {
    const std::lock_guard lock(watched->mutex);
    watched->recorder = recorder;
  }
  if (redirectImports(redirections)) {
    std::ranges::for_each(openIn(*recorder), &NcclLane::loseCount);
  }
}

} // namespace watchdog

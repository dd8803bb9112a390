#pragma once

#include <c10/cuda/CUDAStream.h>

#include <chrono>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "adapters/c10d/nccl/device.h"
#include "core/base/time.h"

struct ncclComm;

namespace watchdog {

// Hides the differences between torch's two NCCL backends. It does not keep the backend alive: the
// caller does, by being inside one of its calls or by holding a pointer.
class NcclBackend {
 public:
  // Returns null for a backend that is not NCCL, and for one whose members can change.
  static std::unique_ptr<NcclBackend> of(c10d::Backend& backend);
  virtual ~NcclBackend() = default;

  // ---- Only the job's own threads may call the methods below.

  struct Quirks {
    bool blocksInWait = false; // TORCH_NCCL_BLOCKING_WAIT is set, so only wait() times out.
    bool launchesInBlock = false; // Collectives in a coalescing block launch at once.
    // Each pair of ranks has a communicator of its own for unbatched sends and receives.
    bool hasPairCommunicators = false;
    bool flattensLists = false; // A list all_gather or reduce_scatter runs as the tensor form.
    bool isNonBlocking = false; // A thread that waits for NCCL polls it, and can be made to stop.
    bool timesLaunches = false; // A call's timeout also counts the time spent connecting.
    bool refusesOtherGpu = false; // A call on another GPU raises, and sets up no communicator.
    bool shutdownTimesOut = false; // A shutdown gives up on a stuck call, and raises nothing.
    bool sharesWithChildren = false; // Groups split from this one are aborted together with it.
    Millis lingersAfterTimeout = 0; // Torch ends the process this long after a call times out.
  };
  virtual Quirks quirks() const = 0;
  virtual uint64_t collectiveCount() const = 0;
  // Counts collectives and transfers together. The watchdog's own threads call this too.
  virtual uint64_t callCount() const = 0;
  // Returns nothing if the backend does not count its sends and receives.
  virtual std::optional<bool> hasMadeTransfers() const = 0;
  virtual bool isCoalescing() const = 0;
  virtual std::vector<c10::DeviceIndex> devices() const = 0;
  // Returns after how long torch would give up on a call made now, or kNever if it is set not to.
  // `asked` is the call's own timeout, or negative if it has none.
  virtual Millis timeout(Millis asked) const = 0;
  // Returns whether the error comes from NCCL or a peer, and not from bad arguments.
  virtual bool isFailure(const std::exception& error) const = 0;

  // Returns whether torch records an event before each call that we can share.
  virtual bool lendsStarts() const {
    return false;
  }
  // Fills in the events of a launched call, as far as torch has any that we can share.
  // `stream` is set if the Work knows where the call runs. Returns false if the call needs no wait.
  virtual bool borrowEvents(
      c10d::Work& work,
      TorchEvents& events,
      std::optional<c10::cuda::CUDAStream>& stream) const = 0;
  // Fills in the events of the just-launched collective with this number, which returned no Work.
  virtual void borrowEventsOfLast(uint64_t /*number*/, TorchEvents& /*events*/) const {}
  // Returns the stream on which torch runs asynchronous calls, if it has one yet. `peer` is the
  // group rank at the other end of a transfer with a communicator of its own, and else negative.
  virtual std::optional<c10::cuda::CUDAStream> asyncStream(
      c10::DeviceIndex device, int64_t peer) const = 0;
  // Returns the stream that runs a launched call, if its Work tells.
  virtual std::optional<c10::cuda::CUDAStream> streamOf(c10d::Work& /*work*/) const {
    return std::nullopt;
  }
  // Sets a launched call's timeout to `limit`, which torch counts from before the launch. The call
  // gets at least kLease more from now, in case the launch has used up `limit`.
  virtual void resetTimeout(c10d::Work& /*work*/, Millis /*limit*/) const {}

  // ---- Only the watchdog's threads may call the methods below.

  // These two turn torch's own watchdog off and on. It would kill a rank that handles our error.
  virtual void silence() = 0;
  virtual void restore() = 0;
  // Keeps torch from ending the process through this backend because another group has failed.
  virtual void surviveOthersAbort() {}
  // Returns whether an NCCL error on some rank has started torch's countdown to killing this
  // process. The backend's destructor waits for that countdown, which takes minutes.
  virtual bool isCountingDown() const {
    return false;
  }
  // Keeps torch's heartbeat monitor from starting its Flight Recorder dump, unless it has begun.
  virtual void cancelDump() {}
  // Returns the age of the oldest call that torch's watchdog tracks. `renew` postpones the timeouts
  // of all those calls by a few seconds, so they take effect again if we stop renewing.
  virtual std::optional<Millis> visitCalls(bool renew) = 0;
  // Adds `time` to the timeout of a call that is still connecting, to make up for that delay.
  virtual void extendForLaunch(Millis /*time*/) {}
  virtual std::string asyncError() = 0;
  // Returns whether the job has ended the backend. Aborting it then would be a use after free.
  virtual bool hasEnded() const = 0;
  // Stops sharing a lock with related groups, so that a shutdown that blocks does not block them.
  virtual void detachFromOtherGroups() {}
  // Makes non-blocking communicators report an error, which frees the threads that poll them.
  virtual void interruptPolling() = 0;
  // Aborts the communicators, which may block or throw. A second call aborts those made since.
  virtual void abort() = 0;
  // Writes Flight Recorder's dump, if torch would at a timeout. Stacks need the GIL.
  virtual bool dumpAsAtTimeout(bool withStacks) = 0;

 protected:
  static Millis ageOf(std::chrono::steady_clock::time_point start);
  // Raises `timeout`, if needed, so that a call that began `age` ago has at least kLease left.
  static void renewLease(Millis age, std::chrono::milliseconds& timeout);
  static void setAsyncError(ncclComm* nonBlocking);
  // Returns whether splits share NCCL's resources. NCCL's variable overrides the configuration.
  static bool sharesResources(int configured);
};

std::unique_ptr<NcclBackend> asLegacyBackend(c10d::Backend& backend);
std::unique_ptr<NcclBackend> asNccl2Backend(c10d::Backend& backend);

} // namespace watchdog

// This file adapts c10d::nccl2::ProcessGroupNCCL, the default NCCL backend from torch 2.15.
#include <cstddef>
#include <mutex>

#include "adapters/c10d/common/torch_private.h"
#include "adapters/c10d/nccl/nccl_backend.h"
#include "core/base/text.h"

#ifdef WATCHDOG_NCCL2
// These symbols are missing where NCCL has been linked statically into torch.
#pragma weak ncclCommAbort
#pragma weak ncclGetLastError
#endif

namespace watchdog {

#ifdef WATCHDOG_NCCL2

namespace {

namespace nccl2 = torch_private::nccl2;

class Nccl2Backend final : public NcclBackend {
 public:
  explicit Nccl2Backend(nccl2::Backend& backend)
      : backend_(backend), originalHandling_(originalHandlingOf(backend)) {}

  Quirks quirks() const override {
    const ncclConfig_t& config = nccl2::options(backend_).config;
    return {
        .blocksInWait = nccl2::blocksInWait(backend_),
        .launchesInBlock = true,
        .isNonBlocking = config.blocking == 0,
        .timesLaunches = true,
        .refusesOtherGpu = true,
        .shutdownTimesOut = true,
        .sharesWithChildren = sharesResources(config.splitShare),
        .lingersAfterTimeout = kNccl2Linger};
  }
  uint64_t collectiveCount() const override {
    return nccl2::collectiveCount(backend_);
  }
  uint64_t callCount() const override {
    return nccl2::collectiveCount(backend_);
  }
  std::optional<bool> hasMadeTransfers() const override {
    return std::nullopt;
  }
  bool isCoalescing() const override {
    return nccl2::isCoalescing(backend_);
  }
  std::vector<c10::DeviceIndex> devices() const override {
    return nccl2::isSetUp(backend_) ? std::vector{backend_.getDevice().index()}
                                    : std::vector<c10::DeviceIndex>{};
  }

  Millis timeout(Millis asked) const override {
    const bool givesUp = originalHandling_ != c10d::NoHandling || nccl2::blocksInWait(backend_);
    const Millis own = asked >= 0 ? asked : nccl2::options(backend_).timeout.count();
    return givesUp ? std::min(kNever, own + nccl2::extraTimeout(backend_).count()) : kNever;
  }

  bool isFailure(const std::exception& error) const override {
    const bool isNccls = typeid(error).name() == nccl2::kErrorTypeName ||
                         dynamic_cast<const c10::DistError*>(&error) != nullptr;
    return (isNccls && !contains(error.what(), "invalid argument")) ||
           backend_.getError() != c10d::ErrorType::SUCCESS;
  }

  bool lendsStarts() const override {
    return knowsEvents_.load(std::memory_order_relaxed);
  }

  bool borrowEvents(
      c10d::Work& work,
      TorchEvents& events,
      std::optional<c10::cuda::CUDAStream>& stream) const override {
    const nccl2::Work* launched = asLaunched(work);
    stream = launched != nullptr ? nccl2::stream(*launched) : nccl2::ownStream(backend_);
    if (launched == nullptr || !lendsStarts()) {
      return true;
    }
    const nccl2::Events* own = nccl2::eventsOf(backend_, *launched);
    if (own == nullptr) {
      knowsEvents_ = false;
      return true;
    }
    events.start = own->start->event();
    events.end = own->end->event();
    events.isLent = nccl2::isQueued(*launched);
    if (events.isLent) {
      events.lender = nccl2::eventsOwner(*launched);
    } else {
      events.owner = nccl2::eventsOwner(*launched);
    }
    return true;
  }

  std::optional<c10::cuda::CUDAStream> asyncStream(
      c10::DeviceIndex /*device*/, int64_t /*peer*/) const override {
    return nccl2::ownStream(backend_);
  }

  std::optional<c10::cuda::CUDAStream> streamOf(c10d::Work& work) const override {
    const nccl2::Work* launched = asLaunched(work);
    return launched != nullptr ? std::optional(nccl2::stream(*launched)) : std::nullopt;
  }

  // Torch's clock started before the launch, so a wait() would count the time spent connecting.
  void resetTimeout(c10d::Work& work, Millis limit) const override {
    if (const nccl2::Work* launched = asLaunched(work)) {
      nccl2::timeout(*launched) = std::chrono::milliseconds(limit);
      renewLease(ageOf(nccl2::startTime(*launched)), nccl2::timeout(*launched));
    }
  }

  void silence() override {
    nccl2::errorHandling(backend_) = c10d::NoHandling;
  }
  void restore() override {
    nccl2::errorHandling(backend_) = originalHandling_;
  }

  std::optional<Millis> visitCalls(bool renew) override {
    std::optional<Millis> oldest;
    if (const std::unique_lock lock(nccl2::worksMutex(backend_), std::try_to_lock); lock) {
      nccl2::visitQueuedWorks(backend_, [&](auto start, std::chrono::milliseconds& timeout) {
        const Millis age = ageOf(start);
        oldest = std::max(oldest.value_or(0), age);
        if (renew) {
          renewLease(age, timeout);
        }
      });
    }
    return oldest;
  }

  // Returns the error that torch's watchdog found. Asking NCCL could use a freed communicator.
  std::string asyncError() override {
    return backend_.getError() == c10d::ErrorType::COMM_ERROR && !hasEnded()
               ? cat("NCCL error: ", &ncclGetLastError != nullptr ? ncclGetLastError(nullptr) : "")
               : "";
  }

  bool hasEnded() const override {
    return nccl2::hasEnded(backend_);
  }

  // A group and all that are split from it call NCCL through one API object, under its lock, so a
  // blocked shutdown would block them all. We therefore give this group its own object. Torch
  // exports no constructor for it, but it consists only of a vtable pointer and that lock.
  void detachFromOtherGroups() override {
    struct OwnApi {
      const void* vtable = nullptr;
      std::mutex mutex;
      std::shared_ptr<void> shared; // A thread may still be inside the old object.
    };
    auto& api = nccl2::api(backend_);
    const c10d::nccl2::NcclApi* shared = api.get();
    if (sizeof(nccl2::Api) == offsetof(OwnApi, shared) && api.use_count() > 1 &&
        typeid(*shared).name() == nccl2::kApiTypeName) {
      const auto own = std::make_shared<OwnApi>();
      own->vtable = *reinterpret_cast<const void* const*>(shared);
      own->shared = api;
      api = {own, reinterpret_cast<c10d::nccl2::NcclApi*>(own.get())};
    }
  }

  void interruptPolling() override {
    setAsyncError(nccl2::handle(backend_));
  }

  void abort() override {
    // A blocking wait that fails aborts too, and must not free the communicator a second time.
    const std::lock_guard lock(nccl2::failedWaitMutex(backend_));
    // We abort NCCL directly, because torch's abort() first joins its watchdog thread and takes a
    // lock. A stuck call can hold up either.
    if (&ncclCommAbort != nullptr && nccl2::handle(backend_) != nullptr) {
      nccl2::hasEnded(backend_) = true; // This stops torch's watchdog from querying the handle.
      nccl2::withdrawHandle(backend_);
      ncclCommAbort(std::exchange(nccl2::handle(backend_), nullptr));
    }
    backend_.abort();
  }

  bool dumpAsAtTimeout(bool withStacks) override {
    // Torch's abort hooks would dump too, but only once, and mark the process unhealthy for good.
    const bool onlyActive = c10d::getCvarBool({"TORCH_INCLUDE_ONLY_ACTIVE"}, false);
    return c10d::getCvarBool({"TORCH_FR_DUMP_ON_TIMEOUT", "TORCH_NCCL_DUMP_ON_TIMEOUT"}, true) &&
           torch_private::recorder::dump(withStacks, onlyActive, backend_.getBackendName());
  }

 private:
  static const nccl2::Work* asLaunched(c10d::Work& work) {
    static std::atomic<const std::type_info*> known{nullptr}; // This spares comparing the names.
    if (&typeid(work) != known.load(std::memory_order_relaxed)) [[unlikely]] {
      if (typeid(work).name() != nccl2::kWorkTypeName) {
        return nullptr;
      }
      known = &typeid(work);
    }
    return static_cast<nccl2::Work*>(&work);
  }

  // Returns the job's error-handling mode. NoHandling may be left over from our own silence(), so
  // in that case the mode is read from the environment variable.
  static c10d::ErrorHandlingMode originalHandlingOf(const nccl2::Backend& backend) {
    const c10d::ErrorHandlingMode present = nccl2::errorHandling(backend);
    return present != c10d::NoHandling
               ? present
               : static_cast<c10d::ErrorHandlingMode>(
                     c10d::getCvarInt(c10d::TORCH_NCCL_ASYNC_ERROR_HANDLING, c10d::SkipCleanUp));
  }

  nccl2::Backend& backend_;
  const c10d::ErrorHandlingMode originalHandling_;
  mutable std::atomic<bool> knowsEvents_{nccl2::kMayKnowEvents};
};

} // namespace

std::unique_ptr<NcclBackend> asNccl2Backend(c10d::Backend& backend) {
  if (typeid(backend) != typeid(nccl2::Backend) || !isAvailable(Feature::Nccl2)) {
    return nullptr;
  }
  auto& own = static_cast<nccl2::Backend&>(backend);
  return nccl2::options(own).enable_reconfigure ? nullptr : std::make_unique<Nccl2Backend>(own);
}

#else

std::unique_ptr<NcclBackend> asNccl2Backend(c10d::Backend& /*backend*/) {
  return nullptr;
}

#endif

} // namespace watchdog

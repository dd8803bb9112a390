// This file adapts c10d::ProcessGroupNCCL, the default NCCL backend up to torch 2.14.
#include <charconv>
#include <map>

#include "adapters/c10d/common/errors.h"
#include "adapters/c10d/common/torch_private.h"
#include "adapters/c10d/nccl/nccl_backend.h"
#include "core/base/text.h"

namespace watchdog {

#ifdef WATCHDOG_LEGACY_NCCL

namespace {

namespace legacy = torch_private::legacy;

class LegacyBackend final : public NcclBackend {
 public:
  explicit LegacyBackend(legacy::Backend& backend)
      : backend_(backend), original_(originalOf(backend)) {}

  Quirks quirks() const override {
    const ncclConfig_t& config = legacy::options(backend_).config;
    return {
        .blocksInWait = legacy::blocksInWait(backend_),
        .hasPairCommunicators = !legacy::isEager(backend_),
        .flattensLists = true,
        .isNonBlocking = config.blocking != NCCL_CONFIG_UNDEF_INT
                             ? config.blocking == 0
                             : c10d::getCvarBool({"TORCH_NCCL_USE_COMM_NONBLOCKING"}, false),
        .sharesWithChildren = sharesResources(config.splitShare),
        .lingersAfterTimeout = Millis{4} * original_.dumpTime};
  }
  uint64_t collectiveCount() const override {
    return legacy::collectiveCount(backend_);
  }
  uint64_t callCount() const override {
    return legacy::collectiveCount(backend_) + legacy::transferCount(backend_);
  }
  std::optional<bool> hasMadeTransfers() const override {
    return legacy::transferCount(backend_) > 0;
  }
  bool isCoalescing() const override {
    return legacy::isCoalescing(backend_);
  }

  std::vector<c10::DeviceIndex> devices() const override {
    std::vector<c10::DeviceIndex> devices;
    const std::lock_guard lock(legacy::communicatorsMutex(backend_));
    // The key is a device's index, or for a pair "rank:rank".
    for (const auto& [key, communicator] : legacy::communicators(backend_)) {
      int device = 0;
      const char* end = key.data() + key.size();
      if (std::from_chars(key.data(), end, device).ptr == end) {
        devices.push_back(static_cast<c10::DeviceIndex>(device));
      }
    }
    return devices;
  }

  Millis timeout(Millis /*asked*/) const override {
    const bool givesUp = original_.handling != c10d::NoHandling || legacy::blocksInWait(backend_);
    return givesUp ? legacy::options(backend_).timeout.count() + jobsExtraTimeout() : kNever;
  }

  bool isFailure(const std::exception& error) const override {
    return dynamic_cast<const c10::DistError*>(&error) != nullptr &&
           !contains(error.what(), "ncclInvalidArgument");
  }

  bool borrowEvents(
      c10d::Work& work,
      TorchEvents& events,
      std::optional<c10::cuda::CUDAStream>& /*stream*/) const override {
    const auto* launched = dynamic_cast<legacy::Work*>(&work);
    if (launched != nullptr) {
      borrowEnd(*launched, events);
    }
    return launched != nullptr;
  }

  // Torch gives its own watchdog a copy of each Work. That thread holds the lock while it queries
  // CUDA, which can block, so we do not wait for it.
  void borrowEventsOfLast(uint64_t number, TorchEvents& events) const override {
    const std::unique_lock lock(legacy::worksMutex(backend_), std::try_to_lock);
    if (legacy::isTransferExists<> && lock && !legacy::works(backend_).empty()) {
      const legacy::Work& last = legacy::works(backend_).back();
      if (!legacy::isTransfer(last) && last.getSequencenumber() == number) {
        borrowEnd(last, events);
      }
    }
  }

  // Torch keeps a stream for each communicator, under the same key.
  std::optional<c10::cuda::CUDAStream> asyncStream(
      c10::DeviceIndex device, int64_t peer) const override {
    const int64_t self = backend_.getRank();
    const std::string key =
        peer < 0 ? cat(int{device}) : cat(std::min(self, peer), ':', std::max(self, peer));
    const std::lock_guard lock(legacy::communicatorsMutex(backend_));
    const auto found = legacy::streams(backend_).find(key);
    return found != legacy::streams(backend_).end() ? std::optional(found->second) : std::nullopt;
  }

  void silence() override {
    legacy::errorHandling(backend_) = c10d::NoHandling;
    // After an error, torch sleeps four times this long with a lock that every call needs.
    legacy::dumpTime(backend_) = 1;
  }

  void restore() override {
    legacy::errorHandling(backend_) = original_.handling;
    legacy::dumpTime(backend_) = original_.dumpTime;
    if (!legacy::dumpIsSignalled(backend_)) {
      legacy::monitorKills(backend_) = original_.monitorKills;
    }
  }

  // After an NCCL error in any group, the heartbeat monitor of the process's first group would kill
  // the process some minutes later.
  void surviveOthersAbort() override {
    if (legacy::number(backend_) == 0) {
      legacy::monitorKills(backend_) = false;
    }
  }

  bool isCountingDown() const override {
    return legacy::number(backend_) == 0 && legacy::dumpIsSignalled(backend_);
  }

  void cancelDump() override {
    if (isAvailable(Feature::TimeoutDump)) {
      legacy::stopMonitor(backend_);
    }
  }

  std::optional<Millis> visitCalls(bool renew) override {
    // Torch drops the time that extendForLaunch() added once the call that used it ends.
    extended_ = std::min<Millis>(extended_, legacy::extraTimeout(backend_).count());
    const std::unique_lock lock(legacy::worksMutex(backend_), std::try_to_lock);
    if (!lock || legacy::works(backend_).empty()) {
      return std::nullopt;
    }
    if (renew) {
      for (const legacy::Work& work : legacy::works(backend_)) {
        renewLease(ageOf(legacy::startTime(work)), legacy::timeout(work));
      }
    }
    return ageOf(legacy::startTime(legacy::works(backend_).front()));
  }

  // Torch starts a call's clock before the launch, but reads its timeout only afterwards. Time that
  // is added during the launch therefore still applies to that call.
  void extendForLaunch(Millis time) override {
    extended_ += time;
    backend_.addEphemeralTimeout(std::chrono::milliseconds(time));
  }

  std::string asyncError() override {
    for (auto& [key, communicator] : communicatorsIfFree()) {
      // The lock keeps the communicator alive. One that the job has aborted has no error to report.
      const std::unique_lock alive(legacy::communicatorMutex(*communicator), std::try_to_lock);
      if (alive && !legacy::isAborted(*communicator)) {
        if (const auto error = legacy::errorCheck(backend_)(communicator)) {
          return textOf(error);
        }
      }
    }
    return "";
  }

  bool hasEnded() const override {
    return legacy::hasEnded(backend_);
  }

  void interruptPolling() override {
    const std::lock_guard lock(legacy::communicatorsMutex(backend_));
    for (const auto* all :
         {&legacy::communicators(backend_), &legacy::newCommunicators(backend_)}) {
      // We skip each communicator's own lock, because the thread that polls it holds that lock.
      for (const auto& [key, communicator] : *all) {
        setAsyncError(legacy::isAborted(*communicator) ? nullptr : legacy::handle(*communicator));
      }
    }
  }

  void abort() override {
    legacy::monitorKills(backend_) = false;
    backend_.abort();
  }

  bool dumpAsAtTimeout(bool withStacks) override {
    // Under a blocking wait, torch does not start the thread that dumps.
    if (!isAvailable(Feature::TimeoutDump) || !legacy::dumpsOnTimeout(backend_) ||
        legacy::blocksInWait(backend_)) {
      return false;
    }
    return withStacks ? legacy::dumpWithStacks(backend_) : legacy::dumpWithoutStacks(backend_);
  }

 private:
  static void borrowEnd(const legacy::Work& work, TorchEvents& events) {
    const auto& event = legacy::endEvent(work);
    events.end = event ? event->event() : nullptr;
    events.owner = event;
  }

  Millis jobsExtraTimeout() const {
    return std::max<Millis>(0, legacy::extraTimeout(backend_).count() - extended_);
  }

  struct Settings {
    c10d::ErrorHandlingMode handling;
    int dumpTime;
    bool monitorKills;
  };

  // Returns the backend's settings as we first saw them. After disable() and enable(), the backend
  // may still hold the values that we wrote.
  static Settings originalOf(const legacy::Backend& backend) {
    // The lock that is held while a group is added also guards this map.
    static auto* const known = new std::map<size_t, Settings>;
    const Settings present{
        legacy::errorHandling(backend), legacy::dumpTime(backend), legacy::monitorKills(backend)};
    return known->try_emplace(legacy::number(backend), present).first->second;
  }

  legacy::Communicators communicatorsIfFree() const {
    const std::unique_lock lock(legacy::communicatorsMutex(backend_), std::try_to_lock);
    return lock ? legacy::communicators(backend_) : legacy::Communicators{};
  }

  legacy::Backend& backend_;
  // We have added this much to torch's ephemeral timeout. Only the poller's thread writes it.
  std::atomic<Millis> extended_{0};
  const Settings original_;
};

} // namespace

std::unique_ptr<NcclBackend> asLegacyBackend(c10d::Backend& backend) {
  return typeid(backend) == typeid(legacy::Backend) && isAvailable(Feature::LegacyNccl)
             ? std::make_unique<LegacyBackend>(static_cast<legacy::Backend&>(backend))
             : nullptr;
}

#else

std::unique_ptr<NcclBackend> asLegacyBackend(c10d::Backend& /*backend*/) {
  return nullptr;
}

#endif

} // namespace watchdog

#include "core/sample/sampler.h"

#include <algorithm>

#include "core/base/detached.h"

namespace watchdog {
namespace {

constexpr size_t kMostTransfers = 64;

// Returns the first unfinished call from `index` on that is not in a CUDA graph, or else `index`.
uint64_t pastReplays(const Ring& ring, uint64_t index) {
  for (uint64_t at = index; at <= ring.newest(); ++at) {
    if (const auto record = ring.read(at);
        record && record->isPending() && !record->has(kReplayed)) {
      return at;
    }
  }
  return index;
}

} // namespace

void Sampler::refresh() {
  revision_ = recorder_.revision();
  processState_ = recorder_.processState();
  threads_ = recorder_.threads();
  std::vector<std::unique_ptr<LaneScanner>> scanners;
  // The recorder keeps its lanes in order, so each search starts where the last one succeeded.
  auto next = scanners_.begin();
  for (auto& lane : recorder_.lanes()) {
    const auto known =
        std::find_if(next, scanners_.end(), [&](const auto& each) { return each->lane == lane; });
    if (known != scanners_.end()) {
      scanners.push_back(std::move(*known));
      next = known + 1;
    } else {
      scanners.push_back(
          std::make_unique<LaneScanner>(lane, recorder_.sites, digestSpan(sizeOf(*lane))));
    }
  }
  scanners_ = std::move(scanners);
}

Rank Sampler::sizeOf(const Lane& lane) const {
  return lane.info.world == kDefaultWorld ? defaultSize
                                          : static_cast<Rank>(lane.info.globalRanks.size());
}

const Wait* Sampler::wait(WaitId id) const {
  return findFirst(waits_, [&](const Wait& each) { return each.id == id; });
}

bool Sampler::mayHaveEnded(const Wait& wait) const {
  return wait.isCall() && wait.hold == Hold::None &&
         scannerOf({wait.id})->lane->has(Trait::HidesEnds);
}

LaneScanner* Sampler::scannerOf(Ticket ticket) const {
  const auto* found =
      findFirst(scanners_, [&](auto& each) { return each->lane->info.number == ticket.lane(); });
  return found != nullptr ? found->get() : nullptr;
}

Lane* Sampler::laneWithId(LaneId id) const {
  const auto* found = findFirst(scanners_, [&](auto& each) { return each->lane->info.id == id; });
  return found != nullptr ? (*found)->lane.get() : nullptr;
}

// Returns the wait that stands for the call `ticket`, or 0 if that call has ended. Only a group's
// oldest unfinished collective is listed as a wait, so it stands for the later ones.
WaitId Sampler::waitBehind(Ticket ticket) const {
  const LaneScanner* scanner = ticket ? scannerOf(ticket) : nullptr;
  if (scanner == nullptr || !scanner->lane->isPending(ticket)) {
    return 0;
  }
  return ticket.isTransfer() ? ticket.bits
                             : Ticket::of(ticket.lane(), false, scanner->oldestPending()).bits;
}

Wait* Sampler::addCall(const LaneScanner& scanner, Ticket ticket, bool evenIfEnded) {
  const auto known = std::ranges::find(waits_, ticket.bits, &Wait::id);
  if (known != waits_.end()) {
    return &*known;
  }
  const Lane& lane = *scanner.lane;
  const auto record = lane.read(ticket);
  if (!record || !(record->isPending() || evenIfEnded) || lane.failureOf(record->signature)) {
    return nullptr;
  }
  Wait& wait = waits_.emplace_back();
  wait.id = ticket.bits;
  wait.world = lane.info.world;
  wait.lane = lane.info.id;
  wait.call = record->call();
  if (ticket.isTransfer()) {
    wait.kind = isTransfer(record->signature.op) ? WaitKind::Transfer : WaitKind::Named;
    wait.tag = lane.transfers.find(ticket.index()).value_or(Transfers::Open{}).tag;
  }
  wait.hold = record->has(kAwaited) ? Hold::Likely : Hold::None;
  wait.started = !lane.has(Trait::OrderedByStream) || record->has(kStarted) || cudaIsSilent_;
  wait.unconfirmed = cudaIsSilent_ && lane.has(Trait::OrderedByStream) && record->has(kEntered) &&
                     recorder_.queryingSince != kNever;
  wait.replayed = record->has(kReplayed);
  wait.launching = lane.has(Trait::OrderedByStream) ? !record->has(kEntered)
                                                    : !ticket.isTransfer() && lane.isHeldUp();
  wait.hasFuture = lane.openFutures > 0 && !ticket.isTransfer();
  wait.catchable = lane.has(Trait::DeadlineCanBeCaught) || record->has(kTimedOnlyInWait);
  wait.connecting = record->has(kConnecting) && wait.launching;
  wait.runsByRank = record->has(kRunsByRank);
  wait.onOtherGpu = record->has(kOnOtherGpu);
  wait.behind = wait.started ? 0 : waitBehind(record->behind);
  // A receive that nobody waits for is not late, though NCCL's own deadline still holds for it.
  const bool unawaited = ticket.isTransfer() && !record->has(kAwaited) &&
                         lane.has(Trait::OrderedByStream) && record->has(kEntered);
  const Millis given = recorder_.givenTimeout(lane);
  wait.torchLimit = given == kNever || unawaited;
  // Torch has no timeout for a graph replay, for set-up or for a launch that blocks, as NCCL's does
  // when it first connects to a peer. A call with its own timeout is left to torch.
  const bool awaitsWait = record->has(kTimedOnlyInWait) && !record->has(kWaitedForOnHost);
  const bool torchIsOurs =
      !wait.replayed && !wait.launching && !awaitsWait && !record->signature.timed;
  wait.groupTimeout = wait.torchLimit ? lane.torchTimeoutOf(ticket.isTransfer()) : given;
  wait.limit = wait.torchLimit && !torchIsOurs ? kNever : wait.groupTimeout;
  // Under action="warn", torch ends the process at its timeout, so our report must come earlier.
  if (!processState_.settings.raises && wait.torchLimit && wait.limit != kNever &&
      !wait.catchable) {
    wait.limit -= std::min<Millis>(wait.limit / 4, kAheadOfTorch);
  }
  return &wait;
}

void Sampler::collectCalls(LaneScanner& scanner) {
  const Lane& lane = *scanner.lane;
  if (const uint64_t index = lane.has(Trait::EndsOnlyInWait) ? 0 : scanner.oldestPending()) {
    addCall(scanner, Ticket::of(lane.info.number, false, index));
    // Torch does not time a CUDA graph's replay, so we also time the first ordinary call behind it.
    if (lane.has(Trait::OrderedByStream)) {
      addCall(scanner, Ticket::of(lane.info.number, false, pastReplays(lane.ring, index)));
    }
    // If CUDA does not answer, the oldest call may have ended, so the newest is reported as well.
    if (lane.has(Trait::OrderedByStream) && cudaIsSilent_) {
      addCall(scanner, Ticket::of(lane.info.number, false, lane.ring.newest()));
    }
  }
  // Only transfers on a GPU are listed here. Gloo's have no timeout until a thread waits for them.
  if (lane.has(Trait::OrderedByStream) && lane.transfers.isUsed()) {
    for (const Transfers::Open& open : lane.transfers.open(kMostTransfers)) {
      addCall(scanner, Ticket::of(lane.info.number, true, open.index));
    }
  }
  for (const auto& [ticket, text] : lane.errors()) {
    if (Wait* wait = addCall(scanner, Ticket{ticket}, true)) {
      wait->error = text;
      // A call that a library outside torch reports as failed has ended, so it gets no timeout.
      wait->limit = lane.has(Trait::Declared) ? kNever : wait->limit;
    }
  }
}

void Sampler::collectBlocked(const ThreadRecord& thread) {
  const Ticket ticket{thread.blockedOn.load(std::memory_order_acquire)};
  const LaneScanner* scanner = ticket ? scannerOf(ticket) : nullptr;
  if (Wait* wait = scanner != nullptr ? addCall(*scanner, ticket) : nullptr) {
    wait->hold = Hold::Certain;
    wait->timed = thread.waitIsTimed.load(std::memory_order_relaxed);
    // A send or a receive on Gloo has no timeout but the one that was given to its wait().
    if (wait->timed && wait->torchLimit && ticket.isTransfer() &&
        !scanner->lane->has(Trait::OrderedByStream)) {
      wait->limit = kNever;
    }
    wait->call.thread = thread.actsAs != 0 ? thread.actsAs.load() : thread.id;
  }
}

void Sampler::collectRegions(const ThreadRecord& thread) {
  const std::lock_guard lock(thread.regionMutex);
  for (const Region& region : thread.regions) {
    Wait& wait = waits_.emplace_back(region);
    const bool isSection = region.kind == WaitKind::Section;
    wait.call.thread = thread.id;
    wait.hold = wait.isOwnAffair() ? Hold::None : Hold::Certain;
    const Lane* lane = laneWithId(region.lane);
    wait.world = lane != nullptr ? lane->info.world : region.world.value;
    // Jobs idle on purpose in the store, and in a set-up whose other side has yet to start.
    const bool mayIdle = (region.kind == WaitKind::Store || region.world != kDefaultWorld) &&
                         !processState_.settings.timesIdleWaits;
    const Millis given =
        lane != nullptr ? recorder_.givenTimeout(*lane) : processState_.settings.timeout;
    wait.limit = isSection ? region.limit : mayIdle ? kNever : given;
    wait.torchLimit = !isSection && wait.limit == kNever;
    wait.groupTimeout = wait.torchLimit && lane != nullptr ? lane->torchTimeout.load()
                                                           : std::min(wait.limit, region.limit);
    wait.catchable = region.kind == WaitKind::NewGroup && !region.splits; // A split has no timeout.
  }
}

bool Sampler::isWorthReporting(const Wait& wait) const {
  const Millis youngest = wait.kind == WaitKind::Loader || wait.kind == WaitKind::Store
                              ? std::min(kYoungestFetch, processState_.settings.warnAfter)
                              : kYoungestReported;
  return wait.age >= youngest || wait.isOverdue() || !wait.error.empty() ||
         wait.kind == WaitKind::Fence || wait.kind == WaitKind::Section;
}

void Sampler::sample(Millis now) {
  if (recorder_.revision() != revision_) {
    refresh();
  }
  now_ = now;
  cudaIsSilent_ =
      steadyMillis() - std::min<Millis>(recorder_.queryingSince, recorder_.tendingSince) >=
      kBlindAfter;
  ++turn_;
  waits_.clear();
  progress_ = 0;
  for (const auto& scanner : scanners_) {
    scanner->scan();
    const uint64_t issued = scanner->count();
    scanner->seenAt = std::exchange(scanner->seenSlot, issued) == issued ? scanner->seenAt : now;
    progress_ += scanner->lane->ring.newest() + scanner->lane->transfers.begun();
  }
  for (const auto& scanner : scanners_) {
    collectCalls(*scanner);
  }
  for (const auto& thread : threads_) {
    collectBlocked(*thread);
  }
  for (const auto& thread : threads_) {
    if (thread->regionCount > 0) {
      collectRegions(*thread);
    }
  }
  runClocks(now);
  publishGrants();
}

void Sampler::catchUpWithDevices() const {
  auto lanes = recorder_.lanes();
  // Even an idle NCCL group is refreshed, because it may have made a call that we did not see.
  std::erase_if(lanes, [](const auto& lane) {
    const bool isOpenOnGpu = lane->has(Trait::OrderedByStream) && !lane->closed;
    return !isOpenOnGpu && !lane->isBusyOnStream() && !lane->has(Trait::Polled);
  });
  if (!lanes.empty() && !cudaIsSilent_) {
    runBounded("watchdog-look", kBlindAfter, [lanes] {
      for (const auto& lane : lanes) {
        pollUntil(kBlindAfter, [&] { return lane->refresh(); });
      }
    });
  }
}

// If there are more open futures than unfinished calls, a finished call is running its callbacks.
bool Sampler::mayBeInCallback() const {
  return std::ranges::any_of(scanners_, [](const auto& scanner) {
    const Lane& lane = *scanner->lane;
    int pending = 0;
    for (uint64_t index = scanner->oldestPending(); index != 0 && index <= lane.ring.newest();
         ++index) {
      const auto record = lane.ring.read(index);
      pending += record && record->isPending() && record->has(kAwaited) ? 1 : 0;
    }
    return lane.openFutures > pending;
  });
}

bool Sampler::hasWaitForPeers() const {
  return std::ranges::any_of(waits_, [&](const Wait& wait) {
    return wait.isCall() ? wait.age > 0 && !mayHaveEnded(wait) : !wait.isOwnAffair();
  });
}

Millis Sampler::oldestWait() const {
  Millis oldest = 0;
  for (const Wait& wait : waits_) {
    oldest = std::max(oldest, wait.isOwnAffair() || mayHaveEnded(wait) ? 0 : wait.age);
  }
  return oldest;
}

bool Sampler::hasNewCall() const {
  return std::ranges::any_of(waits_, [&](const Wait& wait) {
    return wait.isCall() && wait.age < kYoungestReported && !mayHaveEnded(wait);
  });
}

size_t Sampler::digestsReady(WorldId world) const {
  size_t most = 0;
  for (const auto& scanner : scanners_) {
    most = std::max(most, scanner->lane->info.world == world ? scanner->digestsReady() : 0);
  }
  return most;
}

std::vector<Digest> Sampler::takeDigests(WorldId world) {
  std::vector<Digest> digests;
  for (const auto& scanner : scanners_) {
    if (scanner->lane->info.world == world) {
      scanner->takeDigests(digests);
    }
  }
  return digests;
}

} // namespace watchdog

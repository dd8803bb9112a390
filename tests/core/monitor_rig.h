#pragma once

#include <pthread.h>

#include <algorithm>
#include <deque>
#include <numeric>

#include "backend_traits.h"
#include "core/base/detached.h"
#include "core/base/text.h"
#include "core/monitor/monitor.h"

// Real monitors on real threads, which talk over loopback. The test's thread plays every rank.
// These tests let the thread sanitizer see the monitor. Tests of order and time use simulation/.
namespace watchdog::monitor_rig {

// Only a failing test waits this long.
constexpr Millis kPatience = 20'000;

inline bool eventually(const std::function<bool()>& done) {
  return pollUntil(kPatience, done);
}

inline Stack stackIn(const std::string& function) {
  return {{.file = "train.py", .function = function, .line = 7, .user = true}};
}

class FakeHost : public Host {
 public:
  // Never freed: detached threads may outlive their monitor.
  static FakeHost& make() {
    static auto* const all = new std::deque<FakeHost>;
    return all->emplace_back();
  }

  SiteId currentSite(Sites& /*sites*/) override {
    return 0;
  }
  void* releaseGil() override {
    return nullptr;
  }
  void retakeGil(void* /*released*/) override {}
  std::vector<ThreadStack> stacks(const std::vector<uint64_t>& /*inFull*/) override {
    return {{main_, stackIn("prepare_data")}};
  }
  std::optional<WorkerState> workerAt(int /*pid*/) override {
    return std::nullopt;
  }
  uint64_t mainThread() override {
    return main_;
  }
  bool isFinalizing() override {
    return false;
  }
  // Raises as Python would. Otherwise the last resort would end the test program.
  void signalMainThread() override {
    interrupts += delivery->armedError.take(0) ? 1 : 0;
  }
  bool canSignalMainThread() override {
    return true;
  }
  std::optional<std::vector<NamedThread>> threads() override {
    return std::vector<NamedThread>{{.ident = main_, .name = "MainThread"}};
  }
  RankContext rankContext(bool /*withActivity*/) override {
    return {};
  }
  std::vector<std::string> cachedLines(const Stack& /*frames*/) override {
    return {};
  }
  void log(const LogEntry& entry, std::atomic<bool>& taken) override {
    if (entry.isPrinted) {
      return;
    }
    const std::string& text = entry.text;
    taken = true;
    const std::lock_guard lock(mutex_);
    logged_ += text + '\n';
  }
  void rescue(const std::string& /*reportJson*/) override {
    rescuing = true;
    eventually([&] { return mayEndRescue.load(); });
  }
  void raiseIn(
      uint64_t /*ident*/,
      std::string_view /*errorClass*/,
      const std::atomic<bool>* /*isOver*/) override {}

  std::string logged() {
    const std::lock_guard lock(mutex_);
    return logged_;
  }

  Delivery* delivery = nullptr;
  std::atomic<int> interrupts{0};
  std::atomic<bool> rescuing{false};
  std::atomic<bool> mayEndRescue{true};

 private:
  const uint64_t main_ = pthread_self();
  std::mutex mutex_;
  std::string logged_;
};

class FakeLane : public Lane {
 public:
  using Lane::Lane;
  void release() override {
    released = true;
  }
  void retire() override {}
  void standDown() override {
    stoodDown = true;
  }
  bool refresh() override {
    if (const Ticket ended{endedUnseen.load()}) {
      mark({ended, 1}, kDone);
    }
    return true;
  }

  std::atomic<uint64_t> endedUnseen{0}; // a Ticket
  std::atomic<bool> released{false};
  std::atomic<bool> stoodDown{false};
};

struct FakeRank {
  FakeRank(Rank number, const Settings& settings)
      : rank(number),
        recorder(std::make_shared<Recorder>(settings)),
        thread(recorder->thread()),
        monitor(std::make_shared<Monitor>(recorder, host, number, Network::real())) {
    host.delivery = &monitor->delivery();
    monitor->start();
  }
  ~FakeRank() {
    monitor->stop(Life::Disabled);
  }
  FakeRank(const FakeRank&) = delete;
  FakeRank& operator=(const FakeRank&) = delete;

  // It becomes the `lane` of later calls.
  void makeGroup(const std::string& name, Rank worldSize, bool onDevice = false) {
    LaneInfo info{
        .group = name,
        .label = name == "0" ? "default" : name,
        .self = rank,
        .traits = traitsLike(onDevice),
        .seq = std::make_shared<std::atomic<uint64_t>>(0)};
    info.globalRanks.resize(worldSize);
    std::iota(info.globalRanks.begin(), info.globalRanks.end(), 0);
    recorder->identify(info);
    lane = std::make_shared<FakeLane>(info);
    recorder->add(lane);
    thread.blockedOn = 0;
  }

  Batch call(Op op, uint16_t marks) {
    const SiteId site = recorder->sites.intern(
        (static_cast<uint64_t>(op) + 1) << 32U, [&] { return stackIn(cat("do_", opName(op))); });
    thread.hasCalled = true;
    const Signature signature{.op = op, .count = 4, .bytes = 16};
    return lane->beginCollective(
        0, Record{.signature = signature, .site = site, .thread = thread.id, .marks = marks});
  }
  void complete(Op op) {
    call(op, kEntered | kDone);
  }
  void blockIn(Op op) {
    thread.blockedOn = call(op, kEntered).first.bits;
  }
  void unblock() {
    lane->mark({Ticket{thread.blockedOn.exchange(0)}, 1}, kDone);
  }
  WaitId enterFence() {
    const WaitId fence = recorder->enter(
        {.kind = WaitKind::Fence, .lane = lane->info.id, .call = {.slot = lane->issued()}});
    recorder->wakeMonitor();
    return fence;
  }
  // The test's thread gets a new record whenever it turns to another rank.
  bool hasLeft(WaitId region) const {
    return std::ranges::none_of(recorder->threads(), [&](const auto& record) {
      const std::lock_guard lock(record->regionMutex);
      return std::ranges::count(record->regions, region, &Region::id) > 0;
    });
  }
  std::shared_ptr<Incident> incident() const {
    return lane->failureOf({});
  }

  const Rank rank;
  FakeHost& host = FakeHost::make();
  const std::shared_ptr<Recorder> recorder;
  ThreadRecord& thread;
  const std::shared_ptr<Monitor> monitor;
  std::shared_ptr<FakeLane> lane;
};

class FakeJob {
 public:
  explicit FakeJob(Rank size, const Settings& settings = {}) {
    for (Rank rank = 0; rank < size; ++rank) {
      ranks.emplace_back(rank, settings);
    }
    openWorld();
  }

  void openWorld() {
    const auto size = static_cast<Rank>(ranks.size());
    std::optional<Monitor::Invitation> first;
    for (FakeRank& each : ranks) {
      const auto own = each.monitor->openWorld(
          {.self = {.rank = each.rank, .worldSize = size, .address = {.host = "127.0.0.1"}}});
      if (!own || (first && !each.monitor->follow(*first))) {
        throw std::runtime_error(cat("rank ", each.rank, " could not join"));
      }
      first = first ? first : own;
    }
    for (FakeRank& each : ranks) {
      each.makeGroup("0", size);
      each.monitor->flush();
    }
  }

  void complete(Op op, int times) {
    for (int time = 0; time < times; ++time) {
      for (FakeRank& each : ranks) {
        each.complete(op);
      }
    }
  }

  // The verdict, once every rank from `first` on holds it and has been let go.
  Verdict awaitVerdict(Rank first = 0) {
    const auto isReleased = [](FakeRank& each) { return each.lane->released.load(); };
    if (!eventually([&] { return std::all_of(ranks.begin() + first, ranks.end(), isReleased); })) {
      throw std::runtime_error(
          cat("no verdict: ", ranks.back().monitor->status(true).value_or("")));
    }
    const Verdict& verdict = ranks.back().incident()->verdict;
    for (auto each = ranks.begin() + first; each != ranks.end(); ++each) {
      if (each->incident()->verdict.id != verdict.id || !each->incident()->released) {
        throw std::runtime_error(cat("rank ", each->rank, " holds another verdict"));
      }
    }
    return verdict;
  }

  // A status makes the coordinator ask every rank, and diagnose their answers.
  bool isUnharmed() {
    const auto hasFailed = [](FakeRank& each) { return each.lane->hasFailed(); };
    return ranks.back().monitor->status(false) && ranks.back().monitor->status(false) &&
           std::none_of(ranks.begin(), ranks.end(), hasFailed);
  }

  std::string logged() {
    std::string all;
    for (FakeRank& each : ranks) {
      all += each.host.logged();
    }
    return all;
  }

  FakeRank& operator[](Rank rank) {
    return ranks[rank];
  }

  std::deque<FakeRank> ranks;
};

} // namespace watchdog::monitor_rig

#include "core/record/recorder.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/base/hash.h"
#include "core/base/process.h"
#include "core/base/text.h"

namespace watchdog {
namespace {

thread_local OwnRecord recordOfThread;
// This pointer takes one lookup to reach, and a thread-local object with a destructor takes two.
constinit thread_local OwnRecord* shortcutToRecord = nullptr;

bool isAutogradThread() {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  return std::string_view(name.data()).starts_with("pt_autograd");
}

// Returns the next number after `last` that none of `users` has. It is never 0, which means none.
template <typename Users, typename Number>
uint16_t nextFree(uint16_t& last, const Users& users, const Number& number) {
  const auto taken = [&](const auto& user) { return number(*user) == last; };
  while (++last == 0 || std::any_of(users.begin(), users.end(), taken)) {
  }
  return last;
}

} // namespace

Recorder::Recorder(const Settings& settings)
    : raises(settings.raises),
      monitorSeenAt(steadyMillis()),
      serial_(randomNumber()),
      givenTimeout_(settings.timeout),
      timesIdleWaits_(settings.timesIdleWaits) {
  processState_.settings = settings;
}

OwnRecord& Recorder::ownRecord() {
  shortcutToRecord = &recordOfThread;
  return recordOfThread;
}

ThreadRecord& Recorder::thread() {
  const auto enrol = [this]() __attribute__((noinline)) {
    auto record = std::make_shared<ThreadRecord>();
    record->tid = gettid();
    record->ident = pthread_self();
    record->isAutograd = isAutogradThread();
    const std::lock_guard lock(mutex_);
    std::erase_if(threads_, [](const auto& each) { return !each->alive; });
    record->id = nextFree(lastThread_, threads_, [](const ThreadRecord& each) { return each.id; });
    threads_.push_back(record);
    ++revision_;
    OwnRecord& own = ownRecord();
    own.recorder = serial_;
    own.record = std::move(record);
    return &own;
  };
  const OwnRecord* own = shortcutToRecord;
  return *(own != nullptr && own->recorder == serial_ ? own : enrol())->record;
}

std::vector<std::shared_ptr<ThreadRecord>> Recorder::threads() {
  const std::lock_guard lock(mutex_);
  return threads_;
}

void Recorder::identify(LaneInfo& info) {
  const std::lock_guard lock(mutex_);
  info.number = nextFree(lastLane_, lanes_, [](const Lane& each) { return each.info.number; });
  if (info.globalRanks.empty()) {
    info.id = randomNumber();
    return;
  }
  // Torch's hashed group names cannot identify a group: a later group with the same members may get
  // the same name, and torch 2.11 gives the members of a split different names.
  constexpr size_t kHashedNameLength = 40;
  const bool onStream = info.traits.has(Trait::OrderedByStream);
  if (info.world != kDefaultWorld) {
    // A lane outside the default world includes its WorldId in its id. That part differs between
    // processes, so it is removed again before sending.
    info.id = mix(1, int{onStream}) ^ info.world;
    return;
  }
  info.numbered = info.group.size() == kHashedNameLength;
  // The basic adapter knows less of each call, so its groups get other ids and are never compared.
  const int kind = int{onStream} + (2 * int{info.traits.has(Trait::Polled)});
  const LaneId name =
      mixText(RankSet(info.globalRanks).hash() + kind, info.numbered && onStream ? "" : info.group);
  info.id = mix(name, incarnations_[name]++);
}

void Recorder::add(std::shared_ptr<Lane> lane) {
  lane->alarmClock = alarmClock;
  const std::lock_guard lock(mutex_);
  auto closed = static_cast<size_t>(
      std::ranges::count_if(lanes_, [](const auto& each) { return each->closed.load(); }));
  std::erase_if(lanes_, [&](const auto& each) {
    const bool surplus = each->closed && closed > kMostClosedLanes;
    closed -= surplus ? 1 : 0;
    if (surplus && each->info.world == kDefaultWorld) {
      processState_.forgotten.add(each->info.id);
      processState_.closedNumbered = processState_.closedNumbered || each->info.numbered;
    }
    return surplus;
  });
  lanes_.push_back(std::move(lane));
  ++revision_;
}

std::vector<std::shared_ptr<Lane>> Recorder::lanes() const {
  const std::lock_guard lock(mutex_);
  return lanes_;
}

uint64_t Recorder::callsMade() const {
  const std::lock_guard lock(mutex_);
  uint64_t calls = 0;
  for (const auto& lane : lanes_) {
    calls += lane->ring.newest() + lane->transfers.begun();
  }
  return calls;
}

void Recorder::noteFormed(FormedGroup group) {
  // Only this many new_group calls are kept, because every snapshot carries the list.
  constexpr size_t kMostKept = 16;
  update([&](ProcessState& own) {
    own.formed.push_back(std::move(group));
    if (own.formed.size() > kMostKept) {
      // Only groups that this rank belongs to need remembering, since no other can wait for it.
      if (const FormedGroup& oldest = own.formed.front(); oldest.members.contains(own.rank)) {
        own.forgotten.add(FormedGroup::keyOf(oldest.name, oldest.members));
      }
      own.formed.erase(own.formed.begin());
    }
  });
}

void Recorder::clearWorld() {
  const std::lock_guard lock(mutex_);
  std::erase_if(lanes_, [](const auto& each) {
    return each->info.world == kDefaultWorld && (each->closed || !each->members.empty());
  });
  incarnations_.clear();
  processState_.formed.clear();
  processState_.replicas.clear();
  processState_.forgotten = {};
  processState_.closedNumbered = false;
  processState_.life = Life::Running;
  processState_.crash = {};
  processState_.gpuFault.clear();
  processState_.late = false;
  processState_.countsSplits = true;
  hasHadVerdict = false;
  raises = processState_.settings.raises;
  ++revision_;
}

void Recorder::dropLanesOf(WorldId world) {
  const std::lock_guard lock(mutex_);
  std::erase_if(lanes_, [&](const auto& each) { return each->info.world == world; });
  ++revision_;
}

void Recorder::dropLanes() {
  const std::lock_guard lock(mutex_);
  lanes_.clear();
  ++revision_;
}

WaitId Recorder::enter(Region region) {
  ThreadRecord& own = thread();
  region.id = Ticket::of(0, false, ++lastRegion_).bits;
  if (region.lane != 0 || !region.members.empty()) { // This wait needs other ranks.
    alarmClock->onBegin(region.id, steadyMicros());
  }
  const std::lock_guard lock(own.regionMutex);
  own.regions.push_back(std::move(region));
  own.regionCount = own.regions.size();
  return own.regions.back().id;
}

template <typename Change>
void Recorder::changeRegion(WaitId region, const Change& change) {
  const auto changeIn = [&](ThreadRecord& thread) {
    const std::lock_guard lock(thread.regionMutex);
    const auto found = std::ranges::find(thread.regions, region, &Region::id);
    if (found == thread.regions.end()) {
      return false;
    }
    change(thread.regions, found);
    thread.regionCount = thread.regions.size();
    return true;
  };
  // This avoids thread(), which would register the monitor as a thread of the job when it calls.
  if (recordOfThread.recorder != serial_ || !changeIn(*recordOfThread.record)) {
    for (const auto& other : threads()) {
      changeIn(*other);
    }
  }
}

void Recorder::leave(WaitId region) {
  changeRegion(region, [](auto& regions, auto found) { regions.erase(found); });
}

bool Recorder::isIn(WaitId region) {
  const ThreadRecord& own = thread();
  const std::lock_guard lock(own.regionMutex);
  return std::ranges::count(own.regions, region, &Region::id) > 0;
}

void Recorder::setError(WaitId region, const std::string& text) {
  changeRegion(region, [&](auto&, auto found) { found->error = printable(text, 600); });
  wakeMonitor();
}

Recorder::ProcessState Recorder::processState() const {
  const std::lock_guard lock(mutex_);
  return processState_;
}

std::shared_ptr<Incident> Recorder::incidentInScope() const {
  const std::lock_guard lock(mutex_);
  return incidentInScope_;
}

void Recorder::setIncidentInScope(std::shared_ptr<Incident> incident) {
  const std::lock_guard lock(mutex_);
  incidentInScope_.swap(incident);
}

Millis Recorder::lastGrant(const Lane& lane, bool isTransfer) const {
  const Millis given = givenTimeout(lane);
  return std::max(lane.granted.load(), given != kNever ? given : lane.torchTimeoutOf(isTransfer));
}

void Recorder::wakeMonitor() const {
  wakeTimer->set(1);
}

} // namespace watchdog

#include "node.h"

#include "../backend_traits.h"
#include "cluster.h"
#include "core/base/fault.h"
#include "core/base/text.h"
#include "core/deliver/fence.h"
#include "core/deliver/hold.h"
#include "core/deliver/retire.h"
#include "core/monitor/closing.h"

namespace watchdog::simulation {
namespace {

constexpr uint64_t kMainThread = 1;

} // namespace

void BackendLane::release() {
  if (releasedAt == kNever && !owner_.isDead) {
    releasedAt = owner_.now();
    owner_.cluster.onRelease(*this);
  }
}

void BackendLane::retire() {
  hasFailed() ? release() : standDown();
}

bool BackendLane::refresh() {
  for (const Work& work : owner_.works) {
    if (work.lane.get() == this && group_.isOnDevice && work.state != Work::State::Pending) {
      mark(work.batch, kDone);
    }
  }
  return true;
}

Node::Node(Cluster& itsCluster, Rank itsRank, int itsHost)
    : Process(itsCluster, itsHost), cluster(itsCluster), rank(itsRank) {}

void Node::swapGlobals() {
  isRunning_ = !isRunning_;
  setOs(isRunning_ ? this : nullptr);
  setProcessHost(*this);
  std::swap(global_, Runtime::ofProcess());
  setFaulted(std::exchange(isFaulted_, hasFaulted()));
}

void Node::onGone() {
  cluster.updateBackend();
}

// ---- The life of the process.

void Node::start(const std::function<void(Node&)>& program) {
  scheduler.start(*this, [this, program] {
    Runtime::start(settings, rank, *this);
    runtime = Runtime::current();
    becomePythonThread();
    std::optional<Raised> uncaught;
    try {
      program(*this);
    } catch (const Raised& raised) {
      uncaught = raised;
    }
    hasFinished = !uncaught;
    runExitHooks(uncaught);
    exit(uncaught ? 1 : 0);
  });
}

// These are the steps of csrc/python/exits.cpp.
void Node::runExitHooks(const std::optional<Raised>& uncaught) {
  enterFunction("exit_hooks");
  if (const Runtime own = Runtime::current()) {
    own.monitor->flush([&](Recorder::ProcessState& state) {
      state.life = uncaught ? Life::Crashed : Life::Exiting;
      if (uncaught && uncaught->incident) {
        state.crash = {
            .type = "HangError", .incident = uncaught->incident->verdict.report.incident};
      } else if (uncaught) {
        state.crash = {.type = "ValueError", .text = "bad sample"};
      }
    });
    own.monitor->awaitRescues(uncaught ? kTimeToBeMissed : 0);
    retire(own.recorder->lanes());
  }
  isFinalizing_ = true;
  sleep(scheduler.dice.anyScaleUpTo(200'000));
  Runtime::finish();
}

void Node::joinChannel() {
  leaveDestroyedWorld(runtime);
  runtime.recorder->update([&](auto& state) { state.rank = rank; });
  const auto own = runtime.monitor->openWorld(
      {{.rank = rank,
        .worldSize = cluster.size(),
        .nonce = randomNumber(),
        .address = {hostName()}}});
  const auto [first, isFirst] = cluster.store.try_emplace(generation_, own.value());
  if (!isFirst) {
    runtime.monitor->follow(first->second);
  }
}

void Node::makeGroups() {
  for (int index = 0; index < cluster.groupCount(); ++index) {
    Group& group = cluster.group(index, generation_);
    if (std::ranges::count(group.members, rank) == 0) {
      continue;
    }
    LaneInfo info{
        .group = cat(index),
        .label = index == 0 ? "default" : cat("group", index),
        .globalRanks = group.members,
        .self = rank,
        .traits = traitsLike(group.isOnDevice),
        .seq = std::make_shared<std::atomic<uint64_t>>(0)};
    runtime.recorder->identify(info);
    const auto made = lanes_[index] = group.lanes[rank] =
        std::make_shared<BackendLane>(info, *this, group);
    made->torchTimeout = group.timeout.value_or(cluster.torchTimeout);
    runtime.recorder->add(made);
    quarantine.noteNewLanes({made});
  }
}

void Node::init() {
  enterFunction("init_process_group");
  const auto isOpen = [&] { return cluster.store.contains(generation_); };
  while (generation_ == 0 && rank != cluster.firstToArrive && !isOpen()) {
    sleep(1000);
  }
  joinChannel();
  for (++cluster.arrivals[generation_]; cluster.arrivals[generation_] < cluster.size();) {
    sleep(5000);
  }
  makeGroups();
}

void Node::destroyWorld() {
  enterFunction("destroy_process_group");
  Lanes lanes;
  for (const auto& [index, own] : lanes_) {
    lanes.push_back(own);
  }
  for (const WaitId region : announceShutdown(lanes, true)) {
    runtime.recorder->leave(region);
  }
  closeWorld(true);
  for (const auto& [index, own] : lanes_) {
    own->releasedAt = std::min(own->releasedAt, now());
  }
  cluster.updateBackend();
  ++generation_;
}

void Node::disable() {
  Runtime::stop();
  takesSignals = false;
}

// ---- Python.

ThreadRecord& Node::thread() const {
  return runtime.recorder->thread();
}

void Node::becomePythonThread() {
  thread().ident = ++lastIdent_;
  thread().tid = pid();
  enterFunction("main");
}

void Node::enterFunction(const std::string& function, KnownCode known) {
  const auto line = static_cast<int>(mixText(0, function) % 100) + 1;
  stacks_[thread().ident] = {{script, function, line, true, function + "()", known}};
}

void Node::spawn(std::function<void()> body) {
  scheduler.start(*this, [this, body = std::move(body)] {
    becomePythonThread();
    catches(body);
    stacks_.erase(thread().ident);
  });
}

bool Node::catches(const std::function<void()>& body) {
  try {
    body();
    return false;
  } catch (const Raised&) {
    return true;
  }
}

void Node::raise(const std::shared_ptr<Incident>& incident) {
  if (!isDead) {
    errors.push_back({now(), incident});
    cluster.onRaise(*this, incident);
  }
  throw Raised{incident};
}

void Node::raiseInCall(const std::shared_ptr<Incident>& incident, SiteId site) {
  if (incident) {
    beginRaise(*runtime.recorder, *incident, site);
  }
  raise(incident);
}

// These are the steps of the handler of SIGURG in the Python package.
void Node::handleSignal() {
  while (thread().ident == kMainThread && std::exchange(isSignalPending_, false) && takesSignals) {
    const Runtime own = Runtime::current();
    if (own && own.monitor->delivery().saves().lookNow()) {
      own.monitor->delivery().armedError.defer();
      continue;
    }
    Runtime::holdInterrupt();
    if (const auto incident = Runtime::takeInterrupt()) {
      raise(incident);
    }
  }
}

void Node::runPython(Millis time) {
  const bool isMain = thread().ident == kMainThread;
  const Millis end = now() + time;
  do {
    await(end - now(), [&] { return isMain && isSignalPending_ && takesSignals; });
    handleSignal();
  } while (now() < end);
}

void Node::compute(Millis time, const std::string& function) {
  enterFunction(function);
  runPython(time);
}

void Node::keepGil(Millis time) {
  enterFunction("native_call");
  isGilKept_ = true;
  sleep(1000 * time);
  isGilKept_ = false;
  handleSignal();
}

void Node::save(Millis time) {
  awaitMissedVerdict(*runtime.recorder);
  handleSignal();
  if (const auto incident = quarantine.incident()) {
    raiseInCall(incident, currentSite(runtime.recorder->sites));
  }
  enterFunction("save", KnownCode::Saves);
  isSaving = true;
  for (const Millis end = now() + time; now() < end;) {
    saveProgressedAt = now();
    runPython(std::min<Millis>(end - now(), 200));
  }
  isSaving = false;
  ++saves;
  enterFunction("main");
}

// ---- Torch, with the adapters.

Work& Node::launch(int group, Op op, uint16_t marks) {
  handleSignal();
  enterFunction(cat("do_", opName(op)));
  Recorder& recorder = *runtime.recorder;
  const int64_t count = op == Op::Barrier ? 0 : 4;
  Work work{
      .group = &cluster.group(group, generation_),
      .lane = lanes_.at(group),
      .signature = {.op = op, .count = count, .bytes = 4 * count},
      .site = currentSite(recorder.sites)};
  thread().hasCalled = true;
  if (work.group->isOnDevice) {
    marks |= kStarted | kAwaited;
    pollUntil(kNever, [&] { return !recorder.devicesPaused || !recorder.active; });
  }
  const auto refusal = work.group->isOnDevice ? quarantine.incident() : nullptr;
  if (const auto incident = refusal ? refusal : work.lane->failureOf(work.signature)) {
    raiseInCall(incident, work.site);
  }
  work.batch = work.lane->beginCollective(
      work.lane->issued(),
      Record{
          .signature = work.signature, .site = work.site, .thread = thread().id, .marks = marks});
  work.slot = work.lane->issued();
  cluster.arrive(*this, works.emplace_back(work));
  return works.back();
}

void Node::wait(Work& work) {
  const std::shared_ptr<void> end(nullptr, [&](void*) {
    if (work.state == Work::State::Pending) {
      return;
    }
    work.lane->finish(work.batch);
    works.remove_if([&](const Work& each) { return &each == &work; });
  });
  work.group->isOnDevice ? waitForDevice(work) : waitOnHost(work);
}

void Node::waitOnHost(Work& work) {
  const Blocked blocked(thread(), work.batch.first, false);
  await(kForever, [&] { return work.state != Work::State::Pending; });
  if (work.state == Work::State::Failed) {
    ++runtime.recorder->failedWaits;
    raiseInCall(
        awaitCause(
            *runtime.recorder, *work.lane, work.batch.first, work.signature,
            "Connection closed by peer"),
        work.site);
  }
  work.lane->mark(work.batch, kDone);
  if (const auto incident = work.lane->failureOf(work.signature);
      incident && !incident->verdict.survivable) {
    raiseInCall(incident, work.site);
  }
}

void Node::waitForDevice(Work& work) {
  if (const auto incident = quarantine.incident()) {
    raiseInCall(incident, work.site);
  }
  thread().readsBehind = work.batch.first.bits;
  await(kForever, [&] { return work.state != Work::State::Pending; });
  thread().readsBehind = 0;
  work.lane->mark(work.batch, kDone);
  awaitMissedVerdict(*runtime.recorder);
  handleSignal();
  if (work.state == Work::State::Garbage && settings.raises && runtime.recorder->active &&
      !quarantine.isOn()) {
    cluster.objections.insert("a rank read garbage outside a quarantine");
  }
  if (work.state == Work::State::Garbage) {
    cluster.objectUnlessDisturbed(*this, "went on with garbage and no error");
  }
}

void Node::fence() {
  enterFunction("fence");
  const auto pause = [&] { runPython(1); };
  if (const auto incident =
          awaitFence(*runtime.recorder, currentSite(runtime.recorder->sites), pause)) {
    raise(incident);
  }
}

// ---- What happened.

std::shared_ptr<BackendLane> Node::lane(int group) const {
  return lanes_.at(group);
}

const Report& Node::report() const {
  if (errors.empty() || !errors.front().incident) {
    throw std::runtime_error(cat("rank ", rank, " has no report\n", cluster.describe()));
  }
  return errors.front().incident->verdict.report;
}

// ---- The interface through which the core reaches Python.

SiteId Node::currentSite(Sites& sites) {
  const Stack& stack = stacks_.at(thread().ident);
  return sites.intern(stackKey(stack), [&] { return stack; });
}

void* Node::releaseGil() {
  return nullptr;
}

void Node::retakeGil(void* /*released*/) {}

void Node::takeGil() {
  await(kForever, [&] { return !isGilKept_; });
}

std::vector<Host::ThreadStack> Node::stacks(const std::vector<uint64_t>& /*inFull*/) {
  std::vector<ThreadStack> all;
  all.reserve(stacks_.size());
  for (const auto& [ident, stack] : stacks_) {
    all.push_back({ident, stack});
  }
  return all;
}

std::optional<WorkerState> Node::workerAt(int /*pid*/) {
  return std::nullopt;
}

uint64_t Node::mainThread() {
  return kMainThread;
}

bool Node::isFinalizing() {
  return isFinalizing_;
}

void Node::signalMainThread() {
  ++signals;
  isSignalPending_ = true;
}

bool Node::canSignalMainThread() {
  return takesSignals;
}

std::optional<std::vector<Host::NamedThread>> Node::threads() {
  takeGil();
  std::vector<NamedThread> all;
  all.reserve(stacks_.size());
  for (const auto& [ident, stack] : stacks_) {
    all.push_back({.ident = ident, .name = ident == kMainThread ? "MainThread" : "worker"});
  }
  return all;
}

RankContext Node::rankContext(bool /*withActivity*/) {
  takeGil();
  return {};
}

std::vector<std::string> Node::cachedLines(const Stack& /*frames*/) {
  return {};
}

void Node::log(const LogEntry& entry, std::atomic<bool>& taken) {
  takeGil();
  if (!taken.exchange(true)) {
    logged.push_back({now(), entry.event, entry.text});
  }
}

void Node::prepareForAbort() {
  takeGil();
}

void Node::rescue(const std::string& /*reportJson*/) {
  takeGil();
  rescuingSince = now();
  sleep(1000 * rescueTakes);
  rescuingSince = kNever;
  ++rescues;
}

// Python raises an asynchronous exception only in code that a signal interrupts too.
void Node::raiseIn(
    uint64_t /*ident*/, std::string_view /*errorClass*/, const std::atomic<bool>* /*isOver*/) {}

} // namespace watchdog::simulation

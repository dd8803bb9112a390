#include "poll/monitor.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "base/errand.h"
#include "base/fault.h"
#include "base/process.h"

namespace watchdog {
namespace {

constexpr const char* kThreadName = "watchdog";
constexpr uint64_t kWakeTag = 1;
constexpr uint64_t kStatusTag = 2;
// A hang is seen within one tick and a second look, and every tick costs a wake-up.
constexpr Millis kTick = 70;
constexpr Millis kDestructorTime = 2000;
constexpr Millis kBusyTick = 2;
constexpr Millis kTaskTime = 3000;
constexpr Millis kFarewellTime = 600;
constexpr Millis kQueryTime = 10'000;
constexpr size_t kMostAskers = 8;

} // namespace

Monitor::Monitor(std::shared_ptr<Recorder> recorder, Host& host, Rank rank)
    : recorder_(std::move(recorder)),
      host_(host),
      soloRank_(rank),
      sampler_(*recorder_),
      delivery_(recorder_, sampler_, host) {
  loop_.watch(recorder_->wakeDescriptor(), kWakeTag, false);
  openChannel({.rank = soloRank_});
}

void Monitor::start() {
  startErrand("watchdog-start", [self = shared_from_this()] { self->run(); });
}

Millis Monitor::readClock() {
  const Millis steady = steadyMillis();
  recorder_->monitorSeenAt.store(steady, std::memory_order_relaxed);
  return now_ = clock_.advance(steady);
}

void Monitor::openChannel(Identity self) {
  self.nonce = self.nonce != 0 ? self.nonce : randomNumber();
  self.pid = getpid();
  self.pidSpace = pidSpace();
  self.host = hostName();
  channel_.reset();
  channel_ = std::make_unique<Channel>(
      loop_, self, [this](Message message) { onMessage(std::move(message)); });
  reporter_ = std::make_unique<Reporter>(sampler_, host_, self);
  sampler_.setWorldSize(self.worldSize);
  wantsReceipt_ = false;
}

void Monitor::report(Status status) {
  status.snapshot.verdict = delivery_.lastInScope();
  status.wantsReceipt = wantsReceipt_;
  channel_->report(Message(std::move(status)));
}

void Monitor::ask(Asker asker) {
  if (asker.reply && askers_.size() < kMostAskers) {
    asker.deadline = now_ + kQueryTime;
    askers_[++lastQuery_] = asker;
    channel_->report(Query{lastQuery_, asker.withStacks});
  }
}

void Monitor::onMessage(Message message) {
  if (std::holds_alternative<Welcome>(message)) {
    sampler_.sample(now_);
    report(reporter_->routine(now_));
    for (const auto& [id, asker] : askers_) {
      channel_->report(Query{id, asker.withStacks});
    }
  } else if (const auto* inquiry = std::get_if<Inquiry>(&message)) {
    report(reporter_->answer(*inquiry, [this] { return readClock(); }));
  } else if (const auto* excuse = std::get_if<Excuse>(&message)) {
    sampler_.restartClock(excuse->wait, now_);
  } else if (const auto* cleared = std::get_if<FenceCleared>(&message)) {
    sampler_.mute(cleared->wait);
    const std::lock_guard lock(mutex_);
    clearedFences_.insert(cleared->wait);
  } else if (const auto* notice = std::get_if<Notice>(&message)) {
    delivery_.log(notice->text);
  } else if (auto* verdict = std::get_if<Verdict>(&message)) {
    sampler_.catchUpWithDevices();
    sampler_.sample(readClock());
    delivery_.onVerdict(std::move(*verdict), channel_->self().rank, now_);
  } else if (const auto* release = std::get_if<Release>(&message)) {
    delivery_.onRelease(release->verdict, now_);
  } else if (const auto* enforce = std::get_if<Enforce>(&message)) {
    delivery_.onEnforce(enforce->verdict, now_);
  } else if (auto* answer = std::get_if<Answer>(&message)) {
    if (auto asker = askers_.extract(answer->query)) {
      asker.mapped().reply(std::move(answer->json));
    }
  } else if (std::holds_alternative<Receipt>(message)) {
    wantsReceipt_ = false;
  }
}

void Monitor::runTasks() {
  std::unique_lock lock(mutex_);
  const auto tasks = tasks_;
  for (const auto& task : tasks) {
    lock.unlock();
    const bool done = task->step();
    lock.lock();
    if (done) {
      task->done = true;
      tasks_.remove(task);
      taskDone_.notify_all();
    }
  }
  hasTasks_ = !tasks_.empty();
}

// Destructors may still make calls while Python shuts down. But one may also wait for our peers,
// who must then hear that no call will come.
void Monitor::noteSlowExit() {
  const Life life = sampler_.standing().life;
  const bool exits = (life == Life::Running || life == Life::Exiting) && host_.isFinalizing();
  exitingSince_ = exits && !sampler_.isWaiting() ? std::min(exitingSince_, now_) : kNever;
  if (now_ - exitingSince_ >= kDestructorTime) {
    recorder_->update([](auto& standing) {
      standing.life = standing.life == Life::Crashed ? Life::Crashed : Life::Finished;
    });
  }
}

void Monitor::turn() {
  const bool busy = hasTasks_ || channel_->isBusy() || delivery_.isBusy();
  bool woken = false;
  const auto tags = loop_.wait(busy ? kBusyTick : std::max<Millis>(nextSample_ - now_, 1));
  readClock();
  for (const uint64_t tag : tags) {
    if (tag == kWakeTag) {
      eventfd_t count = 0;
      woken = eventfd_read(recorder_->wakeDescriptor(), &count) == 0;
    } else if (tag == kStatusTag) {
      ask({.reply = statusServer_->accept()}); // NOLINT(bugprone-unchecked-optional-access)
    } else {
      channel_->serve(tag, now_);
    }
  }
  noteSlowExit();
  // A little early rather than waking again in a moment.
  if (woken || now_ >= nextSample_ - (secondLook_ ? 0 : kTick / 4)) {
    sampler_.sample(now_);
    secondLook_ = !secondLook_ && sampler_.hasNewCall();
    nextSample_ = now_ + (secondLook_ ? Sampler::kYoungestReported : kTick);
    if (auto status = reporter_->due(now_)) {
      report(std::move(*status));
    }
    std::erase_if(askers_, [&](const auto& each) { return each.second.deadline < now_; });
  }
  if (hasTasks_) {
    runTasks();
  }
  for (const uint64_t verdict : delivery_.tick(now_)) {
    channel_->report(Ready{verdict});
  }
  channel_->tick(now_);
}

// The job goes on without us, so the peers must not take this rank for dead.
void Monitor::standDown() {
  recorder_->active = false;
  if (hasFaulted()) {
    channel_->report(Status{.snapshot = {.life = Life::Disabled}});
    channel_->tick(now_);
  }
  if (hasFaulted() || wantsReceipt_) {
    channel_->leakListener();
  }
}

void Monitor::run() {
  pthread_setname_np(pthread_self(), kThreadName);
  try {
    if (const Descriptor& listener = statusServer_.emplace().listener()) {
      loop_.watch(listener.get(), kStatusTag, false);
    }
    while (!stopping_ && !hasFaulted()) {
      failIfInjected(kThreadName);
      turn();
    }
  } catch (const std::exception& error) {
    reportFault(kThreadName, error.what());
  }
  standDown();
  channel_.reset();
  statusServer_.reset();
  askers_.clear();
  delivery_.standDown();
  const std::lock_guard lock(mutex_);
  ended_ = true;
  taskDone_.notify_all();
}

// `step` must own what it uses: it may be running when the caller gives up.
bool Monitor::runOnMonitor(Millis limit, std::function<bool()> step) {
  const auto task = std::make_shared<Task>(Task{std::move(step)});
  std::unique_lock lock(mutex_);
  tasks_.push_back(task);
  hasTasks_ = true;
  recorder_->wakeMonitor();
  taskDone_.wait_for(lock, std::chrono::milliseconds(limit), [&] { return task->done || ended_; });
  tasks_.remove(task);
  return task->done;
}

void Monitor::awaitRescues(Millis patience) {
  const Settings settings = recorder_->standing().settings;
  if (settings.raises && settings.rescueTime > 0) {
    runOnMonitor(
        patience, [this] { return delivery_.hasVerdict() || channel_->self().worldSize <= 1; });
    runOnMonitor(std::min<Millis>(settings.rescueTime, INT32_MAX) + kTaskTime, [this] {
      return !delivery_.awaitsRelease();
    });
  }
}

void Monitor::flush() {
  // Only once: a rank says several farewells, and its coordinator may be frozen.
  const auto incident = delivery_.latest();
  const uint64_t verdict = incident ? incident->verdict.id : 0;
  const bool awaitsPeers = peersAwaitedFor_.exchange(verdict) != verdict;
  const Millis limit = kFarewellTime + (awaitsPeers ? Verdicts::kExitPatience : 0);
  runOnMonitor(limit, [this, sent = false]() mutable {
    if (!std::exchange(sent, true)) {
      wantsReceipt_ = true;
      sampler_.sample(now_);
      report(reporter_->routine(now_));
    }
    return !wantsReceipt_ && channel_->canLeave(now_) && !delivery_.isSpeaking();
  });
}

void Monitor::stop(Life life) {
  recorder_->update([&](auto& standing) {
    standing.life = standing.life == Life::Crashed ? Life::Crashed : life;
  });
  flush();
  runOnMonitor(kTaskTime, [this] {
    stopping_ = true;
    return false; // the caller waits for the thread's end instead
  });
}

std::optional<Monitor::Invitation> Monitor::openWorld(const Identity& self) {
  const auto invitation = std::make_shared<Invitation>();
  const bool opened = runOnMonitor(kTaskTime, [this, self, invitation] {
    openChannel(self);
    *invitation = {channel_->self().address, channel_->token()};
    return true;
  });
  return opened && invitation->address.port != 0 ? std::optional(*invitation) : std::nullopt;
}

bool Monitor::follow(const Invitation& invitation) {
  const auto joined = std::make_shared<std::atomic<bool>>(false);
  runOnMonitor(60'000, [this, invitation, joined, dialled = false]() mutable {
    if (!std::exchange(dialled, true)) {
      channel_->follow(invitation.address, invitation.token, now_);
    }
    *joined = channel_->isFollowing();
    return !channel_->isSearching();
  });
  return *joined;
}

void Monitor::closeWorld(Life life) {
  recorder_->update([&](auto& standing) {
    standing.life = standing.life == Life::Crashed ? Life::Crashed : life;
  });
  flush();
  runOnMonitor(kTaskTime, [this] {
    const Rank rank = channel_->self().rank;
    recorder_->clearWorld();
    delivery_.forgetWorld();
    openChannel({.rank = rank});
    return true;
  });
}

std::optional<std::string> Monitor::status(bool withStacks) {
  const auto json = std::make_shared<std::string>();
  const bool answered = runOnMonitor(kQueryTime, [this, withStacks, json, asked = false]() mutable {
    if (!std::exchange(asked, true)) {
      ask({[json](std::string text) { *json = std::move(text); }, withStacks});
    }
    return !json->empty();
  });
  return answered ? std::optional(*json) : std::nullopt;
}

bool Monitor::takeClearedFence(WaitId wait) {
  const std::lock_guard lock(mutex_);
  return clearedFences_.erase(wait) > 0;
}

} // namespace watchdog

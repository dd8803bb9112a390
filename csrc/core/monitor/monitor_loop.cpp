#include "core/monitor/monitor_loop.h"

#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "core/base/detached.h"
#include "core/base/fault.h"
#include "core/base/text.h"

namespace watchdog {
namespace {

constexpr const char* kThreadName = "watchdog";
constexpr uint64_t kWakeTag = 1;
constexpr uint64_t kStatusTag = 2;
constexpr uint64_t kAlarmTag = 3;
constexpr uint64_t kVoteTag = 4;
constexpr uint64_t kSurveyTag = 9;

// Returns a function that answers the next client, or an empty one unless that is our own user.
// `name` gets the name that the client has given its socket.
StatusQueries::Reply acceptStatusClient(const Descriptor& listener, std::string* name = nullptr) {
  sockaddr_un address{};
  socklen_t length = sizeof address;
  auto client = std::make_shared<Descriptor>([&] {
    return accept4(listener.get(), reinterpret_cast<sockaddr*>(&address), &length, SOCK_CLOEXEC);
  });
  if (name != nullptr) {
    name->assign(&address.sun_path[1], sizeof address.sun_path - 1);
  }
  ucred peer{};
  socklen_t size = sizeof peer;
  if (!*client || getsockopt(client->get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
      peer.uid != geteuid()) {
    return {};
  }
  return [client](std::string json) {
    startDetached("watchdog-status", [client, json = std::move(json)] {
      const timeval patience{.tv_sec = kStatusSendSeconds, .tv_usec = 0};
      setsockopt(client->get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
      send(client->get(), json.data(), json.size(), MSG_NOSIGNAL);
    });
  };
}

} // namespace

MonitorLoop::MonitorLoop(
    std::shared_ptr<Recorder> recorder, Host& host, Rank rank, Network& network)
    : local(std::move(recorder), host), tasks(*local.recorder), events_(network.makeLoop()) {
  events_->watch(local.recorder->wakeTimer->descriptor(), kWakeTag, false);
  events_->watch(local.recorder->alarmClock->timer->descriptor(), kAlarmTag, false);
  events_->watch(local.delivery.voter.bell->descriptor(), kVoteTag, false);
  worlds_ = std::make_unique<Worlds>(local, *events_, rank);
}

// Reports the rank as finished if Python's shutdown drags on. Destructors may still make calls for
// a while, but one may also wait for the peers, who must then hear that no call will come.
void MonitorLoop::noteSlowExit() {
  const Life life = local.sampler.processState().life;
  const bool exits = (life == Life::Running || life == Life::Exiting) && local.host.isFinalizing();
  exitingSince_ = exits && !local.sampler.isWaiting() ? std::min(exitingSince_, local.now) : kNever;
  if (local.now - exitingSince_ >= kDestructorTime) {
    local.recorder->endLife(Life::Finished);
  }
}

// Reading from a client could block, so one that wants timelines says so in its socket's name.
void MonitorLoop::serveStatusClient() {
  std::string name;
  StatusQueries::Reply reply = acceptStatusClient(statusListener_, &name);
  const bool withTimelines = name.starts_with("collective-watchdog-timelines-");
  const Query query{.withStacks = !withTimelines, .withTimelines = withTimelines};
  local.queries.ask(worlds_->home().channel, std::move(reply), query, local.now);
}

void MonitorLoop::turn() {
  const bool busy = !tasks.isEmpty() || worlds_->isBusy() || local.delivery.isBusy();
  bool woken = false;
  bool hasRung = false;
  const bool isCalm = !secondLook_ && !local.sampler.hasWaitForPeers() && worlds_->isCalm() &&
                      !local.delivery.hasOpenVerdict();
  const Millis gap = secondLook_ ? kYoungestReported : isCalm ? kCalmTick : kTick;
  const auto tags =
      events_->wait(busy ? kBusyTick : std::max<Millis>(sampledAt_ + gap - local.now, 1));
  local.readClock();
  // A sample is taken a little early if that saves waking again, unless the job would wait for it.
  const Millis early = secondLook_ || local.delivery.voter.awaitsCommit() ? 0 : gap / 4;
  for (const uint64_t tag : tags) {
    if (tag == kWakeTag) {
      woken = local.recorder->wakeTimer->read() || woken;
    } else if (tag == kAlarmTag) {
      local.recorder->alarmClock->timer->read();
      woken = hasRung = true;
    } else if (tag == kVoteTag) {
      local.delivery.voter.bell->read();
    } else if (tag == kStatusTag) {
      serveStatusClient();
    } else if (tag == kSurveyTag) {
      HostSurvey::answer(
          local, worlds_->home().channel.self(), acceptStatusClient(surveyListener_));
    } else {
      worlds_->serve(tag);
    }
  }
  noteSlowExit();
  if (woken || local.now >= sampledAt_ + gap - early) {
    local.sampler.sample(local.now);
    secondLook_ = (hasRung || (!secondLook_ && !isCalm)) && local.sampler.hasNewCall();
    sampledAt_ = local.now;
    worlds_->afterSample();
    local.queries.dropOverdue(local.now);
    survey_.tick(local);
    stillness_.tick(!tasks.isEmpty() || local.delivery.hasOpenVerdict(), local.now);
  }
  if (!tasks.isEmpty()) {
    tasks.runSteps();
  }
  worlds_->tick();
}

void MonitorLoop::run() {
  pthread_setname_np(pthread_self(), kThreadName);
  // The monitor keeps reading its clock in long waits, or they would look like a suspended process.
  os().tickWhileWaiting() = [this] { local.showLife(); };
  try {
    statusListener_ =
        events_->network.listenOnHost(cat("collective-watchdog-", geteuid(), '-', getpid()));
    if (statusListener_) {
      events_->watch(statusListener_.get(), kStatusTag, false);
    }
    surveyListener_ = events_->network.listenOnHost(HostSurvey::socketOf(getpid()));
    if (surveyListener_) {
      events_->watch(surveyListener_.get(), kSurveyTag, false);
    }
    // After another thread's fault, an abort of NCCL still needs the other ranks to be ready.
    const auto awaitsAbort = [&] {
      return local.delivery.awaitsRelease() && local.host.quarantine.isExpected();
    };
    while (!stopping_ && (!hasFaulted() || awaitsAbort())) {
      failIfInjected(kThreadName);
      turn();
    }
  } catch (const std::exception& error) {
    reportFault(kThreadName, error.what());
  }
  local.recorder->active = false;
  worlds_->withdraw();
  worlds_.reset();
  statusListener_ = {};
  surveyListener_ = {};
  local.queries.dropOverdue(kNever);
  local.delivery.standDown();
  local.recorder->monitorHasEnded = true;
  tasks.close();
}

} // namespace watchdog

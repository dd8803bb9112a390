#include "core/monitor/host_survey.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <set>

#include "core/base/process.h"
#include "core/base/text.h"
#include "core/sample/activity.h"
#include "core/wording/set_up.h"

namespace watchdog {
namespace {

std::string surveyPrefix() {
  return cat("collective-watchdog-where-", geteuid(), '-');
}

// Returns "NAME=value" from the variables that a process was started with, or "".
std::string variableAtStart(int pid, std::string_view name) {
  const std::string variables = readFile(cat("/proc/", pid, "/environ"));
  const std::string start = cat(name, '=');
  const auto all = split(variables, '\0');
  const auto* found = findFirst(all, [&](auto each) { return each.starts_with(start); });
  return found != nullptr ? std::string(*found) : "";
}

bool isOfOurLaunch(int pid) {
  const int parent = readStat(cat("/proc/", pid)).parent;
  const std::string port = variableAtStart(getpid(), "MASTER_PORT");
  return parent == getppid() || parent == getpid() || pid == getppid() ||
         (!port.empty() && port == variableAtStart(pid, "MASTER_PORT"));
}

std::string askWhere(int pid) {
  const Descriptor link([] { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); });
  const timeval patience{.tv_sec = kHostSurveySeconds, .tv_usec = 0};
  for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO}) {
    setsockopt(link.get(), SOL_SOCKET, option, &patience, sizeof patience);
  }
  const std::string name = HostSurvey::socketOf(pid);
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  std::ranges::copy(name, &address.sun_path[1]);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  // Anyone can bind an abstract socket name, so we check who has answered.
  ucred peer{};
  socklen_t peerSize = sizeof peer;
  const bool isIt = connect(link.get(), reinterpret_cast<sockaddr*>(&address), size) == 0 &&
                    getsockopt(link.get(), SOL_SOCKET, SO_PEERCRED, &peer, &peerSize) == 0 &&
                    peer.pid == pid && peer.uid == geteuid();
  std::array<char, 1024> line{};
  const ssize_t length = isIt ? recv(link.get(), line.data(), line.size(), MSG_WAITALL) : 0;
  return length > 0 ? printable({line.data(), static_cast<size_t>(length)}, 400)
                    : "does not answer";
}

std::vector<OtherProcess> surveyHost() {
  constexpr size_t kMostProcesses = 64;
  const std::string table = readFile("/proc/net/unix");
  const std::string prefix = cat('@', surveyPrefix());
  std::set<int> pids;
  for (const std::string_view line : split(table, '\n')) {
    pids.insert(static_cast<int>(numberAfter(line, prefix, 10)));
  }
  pids.erase(0);
  pids.erase(getpid());
  // This launch's processes come first, so that those of other jobs cannot crowd them out.
  std::vector<OtherProcess> found;
  std::vector<OtherProcess> strangers;
  for (const int pid : pids) {
    if (!isOfOurLaunch(pid)) {
      strangers.push_back({pid, ""});
    } else if (found.size() < kMostProcesses) {
      const std::string rank = printable(variableAtStart(pid, "RANK"), 20);
      found.push_back({pid, cat(rank, rank.empty() ? "" : ", ", askWhere(pid))});
    }
  }
  found.insert(found.end(), strangers.begin(), strangers.end());
  found.resize(std::min(found.size(), kMostProcesses));
  return found;
}

} // namespace

std::string HostSurvey::socketOf(int pid) {
  return cat(surveyPrefix(), pid);
}

void HostSurvey::answer(LocalRank& local, const Identity& self, StatusQueries::Reply reply) {
  if (!reply) {
    return;
  }
  Member own{self, Presence::Live, 0, local.sampler.snapshot(nullptr, false, local.sampler.home)};
  startDetached("watchdog-status", [&host = local.host, own, reply = std::move(reply)]() mutable {
    for (auto& [ident, stack] : host.stacks({host.mainThread()})) {
      if (ident == host.mainThread()) {
        own.snapshot.threads = {
            {.main = true, .activity = activityAt(taskFolder(getpid())), .stack = stack}};
      }
    }
    reply(describeProcess(own));
  });
}

void HostSurvey::tick(LocalRank& local) {
  const Recorder::ProcessState& state = local.sampler.processState();
  // The other processes are asked once init_process_group is halfway to its warning or timeout.
  // Their answers are then ready for the message, and a quick set-up asks nobody.
  const bool isSlow = std::ranges::any_of(local.sampler.waits(), [&](const Wait& each) {
    return each.kind == WaitKind::Init &&
           each.age >= std::min(state.settings.warnAfter, each.groupTimeout) / 2;
  });
  if (!isDone(isDone_)) {
    return;
  }
  const auto found = std::exchange(found_, nullptr);
  if (isSlow ? found != nullptr : !state.otherProcesses.empty()) {
    local.recorder->update(
        [&](Snapshot& own) { own.otherProcesses = isSlow ? *found : std::vector<OtherProcess>{}; });
  }
  if (!isSlow) {
    surveys_ = {};
  } else if (surveys_.isDue(local.now)) {
    surveys_.postpone(local.now, kHostSurveyGaps);
    found_ = std::make_shared<std::vector<OtherProcess>>();
    isDone_ = startFlagged("watchdog-look", [into = found_] { *into = surveyHost(); });
  }
}

} // namespace watchdog

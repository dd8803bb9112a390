#include <csignal>
#include <map>

#include "core/base/text.h"
#include "core/explain/explain.h"

namespace watchdog {

std::string describeDeath(const Death& death) {
  const std::map<int, std::string_view> names = {{SIGKILL, "SIGKILL"}, {SIGSEGV, "SIGSEGV"},
                                                 {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},
                                                 {SIGILL, "SIGILL"},   {SIGFPE, "SIGFPE"}};
  const auto name = names.find(death.signal);
  return cat(
      "killed by ", name != names.end() ? cat(name->second) : cat("signal ", death.signal),
      death.memoryKill == MemoryKill::None       ? ""
      : death.memoryKill == MemoryKill::InCgroup ? " when its cgroup ran out of memory"
                                                 : " as its host counted an out-of-memory kill");
}

Report reportOfDeath(const Identity& dead, const Death& death) {
  const RankSet suspect({dead.rank});
  Report report{
      .cause = Cause::Lost,
      .suspects = suspect,
      .suspectProcesses = {{dead.host, suspect, {dead.pid}}},
      .suspectHosts = {dead.host},
      .jobId = dead.jobId,
      .worldSize = dead.worldSize};
  report.message = cat(
      "rank ", dead.rank, " was ", describeDeath(death), " (pid ", dead.pid, " on ",
      printable(dead.host), ")\n\ntorchrun is about to end the other ranks of that host. ",
      death.memoryKill != MemoryKill::None ? "Give the job more memory, or make it use less."
      : death.signal == SIGKILL ? "Look in that host's logs for what has sent the signal."
                                : "Run with PYTHONFAULTHANDLER=1 to see the line that it dies at.");
  std::vector<Rank> others = RankSet::upTo(dead.worldSize).list();
  std::erase(others, dead.rank);
  report.summaries = {
      {.ranks = suspect,
       .state = "lost",
       .detail = describeDeath(death),
       .host = dead.host,
       .pid = dead.pid},
      {.ranks = RankSet(others), .state = "unknown", .detail = "there was no time to ask"}};
  return report;
}

} // namespace watchdog

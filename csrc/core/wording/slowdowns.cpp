#include "core/wording/slowdowns.h"

#include "core/diagnose/follow_up.h"
#include "core/wording/machines.h"
#include "core/wording/phrases.h"
#include "core/wording/rank_summaries.h"

namespace watchdog {
namespace {

std::string ranksInProse(const RankSet& ranks) {
  const std::vector<Rank> two = ranks.size() == 2 ? ranks.list() : std::vector<Rank>{};
  return two.empty() || two[1] == two[0] + 1 ? ranks.describe()
                                             : cat("ranks ", two[0], " and ", two[1]);
}

std::string functionAndLine(const Frame& frame) {
  return frame.line != 0 ? cat(frame.function, " at ", placeOf(frame))
                         : cat(frame.function, " of ", baseName(frame.file));
}

// Returns "upload at train.py:9", and for a package's function also the user's that called it.
std::string codePhrase(const Stack& stack) {
  const Frame* users = findFirst(stack, &Frame::user);
  const bool isCalled = users != nullptr && users != stack.data();
  return functionAndLine(stack.front()) +
         (isCalled ? cat(" (called from ", functionAndLine(*users), ')') : "");
}

std::string atLineOf(const Stack& stack) {
  return stack.empty() || stack.front().line == 0 ? "" : atPlaces(stack);
}

std::string workerPhrase(const Stack& stack) {
  const std::string line = atLineOf(stack);
  return cat(" (worker", line.empty() ? " in " + functionAndLine(stack.front()) : line, ')');
}

// Returns what the late ranks are doing, such as "collecting garbage", to follow "which is".
std::string slowActivityOf(const Slowdown& slowdown, bool isPlural) {
  const Stack& stack = slowdown.stack;
  switch (slowdown.cause) {
    case SlowCause::Loader:
      return cat(
          isPlural ? "in their DataLoaders" : "in its DataLoader",
          slowdown.isInWorker ? workerPhrase(stack) : atLineOf(stack));
    case SlowCause::Garbage:
      return "collecting garbage" + atLineOf(stack);
    case SlowCause::Compiler:
      return "compiling" + atLineOf(stack);
    case SlowCause::Cpu:
      return "waiting for a CPU";
    default:
      return stack.empty() ? "slower at no line in particular"
                           : cat(slowdown.isSharedWork ? "slower in " : "in ", codePhrase(stack));
  }
}

std::vector<std::string> hostsOfLateRanks(const Job& job, const Slowdown& slowdown) {
  return suspectHosts(job, {.cause = Cause::Stalled, .suspects = slowdown.ranks.list()});
}

} // namespace

std::string describeSlowdown(const Job& job, const Slowdown& slowdown, size_t examined) {
  const std::vector<Rank> late = slowdown.ranks.list();
  const auto alsoWaits = [&](Rank rank) { return slowdown.waitingRanks.contains(rank); };
  const bool takeTurns = late.size() > 1 && std::ranges::any_of(late, alsoWaits);
  const bool isPlural = late.size() > 1 && !takeTurns;
  const std::vector<std::string> hosts = hostsOfLateRanks(job, slowdown);
  const bool isOneWaiter = slowdown.waitingRanks.size() == 1;
  std::string text =
      cat(ranksInProse(slowdown.waitingRanks), isOneWaiter ? " loses " : " lose ",
          (slowdown.permille + 5) / 10, isOneWaiter ? "% of its" : "% of their",
          " time waiting for ", ranksInProse(slowdown.ranks),
          slowdown.isOfMachine() && hosts.size() == 1 ? " on " + printable(hosts.front()) : "",
          takeTurns ? " in turn" : "");
  if (slowdown.cause == SlowCause::Gpu) {
    text += late.size() > 1 ? ": their GPUs are slower" : ": its GPU is slower";
  } else {
    text += takeTurns ? ", each of which is " : isPlural ? ", which are " : ", which is ";
    text += slowActivityOf(slowdown, isPlural);
  }
  if (std::cmp_less(examined, job.worldSize())) {
    text += cat(" (judged from ", examined, " of ", job.worldSize(), " ranks)");
  }
  return clipped(text, kLongestMessageLine);
}

Report reportOfSlowdown(const Job& job, const Slowdown& slowdown) {
  Report report{
      .world = job.world(),
      .suspects = slowdown.ranks,
      .suspectProcesses = suspectProcesses(job, slowdown.ranks),
      .suspectHosts = hostsOfLateRanks(job, slowdown),
      .jobId = job[slowdown.ranks.lowest()].identity.jobId,
      .worldSize = job.worldSize(),
      .message = slowdown.text,
      .summaries = summarizeJob(job),
      .slowdowns = {slowdown}};
  report.nextStep = slowdown.isOfMachine() ? NextStep::Restart : NextStep::FixCode;
  addEvidence(job, slowdown.ranks.list(), report);
  for (const std::string& line : evidenceLines(report)) {
    report.message += '\n' + clipped(line, kLongestMessageLine);
  }
  return report;
}

} // namespace watchdog

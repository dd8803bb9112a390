#include "core/wording/skips.h"

#include "core/base/text.h"
#include "core/wording/phrases.h"

namespace watchdog {

Report causeOfException(Rank rank, const Crash& exception) {
  const std::string deed = exception.type.empty()
                               ? "called step.skip()"
                               : cat("raised ", printable(exception.type, 100),
                                     withPrefix(": ", printable(exception.text, 200)));
  Report cause{.cause = Cause::Crashed, .suspects = RankSet({rank})};
  cause.message = cat("rank ", rank, ' ', deed, withPrefix(" at ", placeOf(exception.stack)));
  cause.summaries = {
      {.ranks = cause.suspects,
       .state = RankState::Running,
       .detail = deed,
       .stack = programFrames(exception.stack)}};
  return cause;
}

// Every rank sends the result to the coordinator, so it keeps only the first suspect's summary.
Report causeOfVerdict(const Report& verdict) {
  Report cause = verdict;
  cause.endsJob = false;
  cause.clues.clear();
  cause.summaries.clear();
  const RankSummary* party = findFirst(verdict.summaries, [&](const RankSummary& each) {
    return verdict.suspects.empty() || each.ranks.contains(verdict.suspects.lowest());
  });
  const std::string place = party != nullptr ? placeOf(party->stack) : "";
  if (party != nullptr) {
    cause.summaries = {
        {.ranks = party->ranks,
         .state = party->state,
         .detail = party->detail,
         .stack = programFrames(party->stack)}};
  }
  cause.message =
      cat(textsOf(verdict.cause).errorClass, ": ",
          verdict.message.substr(0, verdict.message.find('\n')),
          place.empty() ? "" : cat("; ", party->ranks.describe(), " at ", place));
  return cause;
}

Report causeOfOtherCount(Rank rank) {
  return {.message = cat("rank ", rank, " has counted other steps than its peers")};
}

Report causeOfMissingVotes(const RankSet& ranks, const Report& earlier) {
  return {
      .message =
          cat("the watchdog is off, only warns or cannot be reached on ", ranks.describe(),
              withPrefix(", and ", earlier.message))};
}

std::string describeSkip(const Report& cause) {
  return cat("all ranks skip a step: ", cause.message);
}

} // namespace watchdog

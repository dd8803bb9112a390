#include "core/coordinator/job_log.h"

#include "core/base/text.h"
#include "core/wording/explain.h"

namespace watchdog {
namespace {

// Returns the ranks that took part in a finished collective and yet never connected to us.
RankSet strangersIn(const Job& job) {
  std::set<LaneId> seen;
  std::vector<Rank> strangers;
  for (const Member& member : job.members) {
    for (const LaneState& lane : member.snapshot.lanes) {
      if (lane.met && seen.insert(lane.id).second) {
        std::ranges::copy_if(lane.members.list(), std::back_inserter(strangers), [&](Rank rank) {
          return job[rank].identity.nonce == 0;
        });
      }
    }
  }
  return RankSet(strangers);
}

} // namespace

std::string JobLog::inWorld(const std::string& text) const {
  return roster_.self().world.empty() ? text : cat("in ", roster_.self().world, ", ", text);
}

void JobLog::announce(Notice notice) {
  const Rank logger = roster_.logger();
  const Rank poster = roster_.poster();
  const bool posts = std::exchange(notice.posts, notice.posts && poster == logger);
  roster_.send(logger, notice);
  if (posts && poster != logger) {
    notice.logs = notice.writes = false;
    notice.posts = true;
    roster_.send(poster, notice);
  }
}

void JobLog::checkForStrangers(Millis patience, Millis now) {
  const Job& job = roster_.job();
  const auto hasJoined = [](const Member& member) { return member.identity.nonce != 0; };
  if (job.size() >= roster_.worldSize() && std::ranges::all_of(job.members, hasJoined)) {
    ignoreStrangers();
    return;
  }
  const RankSet strangers = strangersIn(job);
  strangersSince_ = strangers.empty() ? kNever : std::min(strangersSince_, now);
  if (now - strangersSince_ >= patience) {
    ignoreStrangers();
    say(
        cat("no word from ", strangers.describe(),
            ": the watchdog is not enabled there, or cannot be "
            "reached. Hangs that involve them are found by timeout only."));
  }
}

void JobLog::checkReplicas() {
  // Checksums name ranks by their numbers in the default group, so only its coordinator compares.
  if (!looksAtReplicas_ || !roster_.self().world.empty()) {
    return;
  }
  if (const auto parted = findPartedReplicas(roster_.job())) {
    ignoreReplicas();
    say(describePartedReplicas(*parted));
    // All ranks are told, since any may become coordinator as the job ends, and would warn again.
    roster_.broadcast(Handover{.hasWarnedOfReplicas = true});
  }
}

void JobLog::tick(Millis now) {
  if (now < nextCheck_) {
    return;
  }
  nextCheck_ = now + pulseOf(roster_.worldSize());
  checkReplicas();
  if (looksForStrangers_) {
    checkForStrangers(silenceLimitOf(roster_.worldSize()), now);
  }
}

void JobLog::finish(Millis now) {
  const auto isLate = [](const Member& member) { return member.snapshot.late; };
  // A rank that enables the watchdog late, or declares a communicator, may simply not have
  // connected yet, so such jobs get no warning.
  if (looksForStrangers_ && roster_.self().world.empty() &&
      std::ranges::none_of(roster_.job().members, isLate)) {
    checkForStrangers(0, now);
  }
}

} // namespace watchdog

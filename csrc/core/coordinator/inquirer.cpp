#include "core/coordinator/inquirer.h"

#include "core/diagnose/follow_up.h"

namespace watchdog {
namespace {

// For a proved fault we skip asking what each thread is doing, since that takes a moment.
Depth depthFor(const Finding& finding) {
  const bool isCertain =
      finding.urgency == Urgency::Proof &&
      (finding.cause != Cause::Deadlock || finding.stuck.wait->age < kSettleTime);
  return isCertain ? Depth::Stacks : Depth::Activity;
}

RankSet witnessesOf(const Finding* finding, Rank worldSize) {
  constexpr Rank kAllAreWitnesses = 64;
  constexpr size_t kMostSuspects = 8;
  if (worldSize <= kAllAreWitnesses) {
    return RankSet::upTo(kAllAreWitnesses);
  }
  if (finding == nullptr) {
    return {};
  }
  std::vector<Rank> witnesses = finding->suspects;
  witnesses.insert(witnesses.end(), finding->witnesses.begin(), finding->witnesses.end());
  witnesses.resize(std::min(witnesses.size(), kMostSuspects));
  witnesses.push_back(std::max(finding->stuck.rank, 0));
  witnesses.push_back(finding->involved.front().rank);
  return RankSet(witnesses);
}

} // namespace

bool Inquirer::Round::confirms(const Finding& finding) const {
  const auto focus = finding.focus();
  return finding.key == suspectedKey && inquiry.depth >= depthFor(finding) &&
         (!focus || (!inquiry.focus.empty() && inquiry.focus.front() == *focus));
}

Inquiry Inquirer::draft(const Finding* suspicion) {
  Inquiry inquiry{.id = newId(), .witnesses = witnessesOf(suspicion, roster_.worldSize())};
  if (suspicion != nullptr) {
    inquiry.depth = depthFor(*suspicion);
    if (const auto focus = suspicion->focus()) {
      inquiry.focus.push_back(*focus);
    }
    if (canMachineCause(roster_.job(), *suspicion)) {
      inquiry.hostReaders = oneRankOfEachHost(roster_.job());
      // NCCL's diagnostics make work for every process, and wait seconds for one that is gone.
      inquiry.asksNccl = suspicion->suspects.empty() || suspicion->variant == Variant::DeviceBusy;
    }
  }
  return inquiry;
}

void Inquirer::begin(Round round, Millis now) {
  state_ = State::Collecting;
  round_ = std::move(round);
  const std::vector<Rank> active = roster_.activeRanks();
  awaited_ = {active.begin(), active.end()};
  deadline_ = now + answerTimeOf(roster_.worldSize());
  lastDeadline_ = deadline_ + (2 * kTimeForNewcomer);
  roster_.broadcast(round_.inquiry);
}

// A rank that reconnects is asked again, because its first heartbeat replaces any earlier answer.
void Inquirer::onJoined(Rank rank, Millis now) {
  if (!isIdle()) {
    round_.hasNewcomer = true;
    round_.heldBack.erase(rank);
    awaited_.insert(rank);
    deadline_ = std::max(deadline_, now + kTimeForNewcomer);
    roster_.send(rank, round_.inquiry);
  }
}

void Inquirer::onStatus(Rank rank, Status&& status) {
  if (!isIdle() && (status.inquiry == round_.inquiry.id || status.snapshot.hasLeft())) {
    awaited_.erase(rank);
    round_.heldBack.erase(rank);
  } else if (
      !isIdle() && status.snapshot.life == Life::Running && !awaited_.contains(rank) &&
      roster_.job()[rank].presence == Presence::Live) {
    round_.heldBack[rank] = std::move(status.snapshot);
    return;
  }
  roster_.onSnapshot(rank, std::move(status.snapshot));
}

void Inquirer::tick(Millis now) {
  if (state_ != State::Collecting) {
    return;
  }
  roster_.dropDisconnected(awaited_);
  const bool isOver = awaited_.empty() || now >= deadline_;
  if ((isOver && !roster_.isSettling(now)) || now >= lastDeadline_) {
    state_ = State::Answered;
  }
}

Inquirer::Round Inquirer::finish() {
  for (const Rank rank : awaited_) {
    roster_.markSilent(rank);
  }
  state_ = State::Idle;
  return std::move(round_);
}

bool Inquirer::applyHeldBack(Round& round) {
  std::erase_if(
      round.heldBack, [&](auto& each) { return roster_.job()[each.first].snapshot.hasLeft(); });
  for (auto& [rank, snapshot] : round.heldBack) {
    roster_.onSnapshot(rank, std::move(snapshot));
  }
  return !round.heldBack.empty();
}

} // namespace watchdog

#include "scenario.h"

#include <csignal>

#include "core/base/text.h"
#include "core/deliver/output.h"

namespace watchdog::simulation {
namespace {

constexpr Millis kTimeout = 12'000;
// These limits keep the troubles of a healthy job well below its timeout.
constexpr int kMostTroubles = 3;
constexpr int kLongestTrouble = 3000;
// A proof, and an error at the timeout, must come within this time when nothing is in their way.
constexpr Millis kAtOnce = 4000;
constexpr Millis kRescueTime = 3000;

constexpr auto kFaultNames = std::to_array<std::string_view>(
    {"none", "mismatch", "deadlock", "finish", "crash", "kill", "freeze", "stall", "transport"});
constexpr std::array kCauseOfFault{Cause::Last,     Cause::Mismatch, Cause::Deadlock,
                                   Cause::Finished, Cause::Crashed,  Cause::Lost,
                                   Cause::Lost,     Cause::Stalled,  Cause::Transport};

} // namespace

// ---- The plan.

Cluster::Shape Scenario::shapeOf(uint64_t seed, Dice& dice) {
  const Rank size = dice.between(2, dice.oneIn(8) ? 12 : 6);
  const Settings settings{
      .timeout = dice.oneIn(2) ? kTimeout : kNever, .rescueTime = dice.oneIn(5) ? kRescueTime : 0};
  return {
      .size = size,
      .settings = settings,
      .hosts = dice.between(1, std::min(size, 4)),
      .seed = ~seed};
}

Scenario::Scenario(uint64_t seed, bool isTraced) : dice_(seed), cluster_(shapeOf(seed, dice_)) {
  const Rank size = cluster_.size();
  cluster_.isTraced = isTraced;
  cluster_.torchTimeout = kTimeout;
  cluster_.abortReachesPeers = dice_.oneIn(2);
  cluster_.usualDelay = 100 + dice_.anyScaleUpTo(20'000);
  cluster_.backendDelay = 50 + dice_.anyScaleUpTo(5000);
  cluster_.longestDelay = cluster_.usualDelay + dice_.anyScaleUpTo(200'000);
  cluster_.scheduler.longestPause = dice_.anyScaleUpTo(30'000);
  for (Node& node : cluster_.nodes) {
    node.rescueTakes = dice_.anyScaleUpTo(kRescueTime / 2);
  }
  idle_ = dice_.draw(RankSet::upTo(size).list(), size);
  for (auto fault = static_cast<Fault>(seed % kFaultNames.size());
       teams_.size() < 2 && idle_.size() >= 2;) {
    const int count = dice_.between(2, std::min<int>(static_cast<int>(idle_.size()), 4));
    addTeam(RankSet({idle_.end() - count, idle_.end()}).list(), fault);
    idle_.resize(idle_.size() - count);
    fault = dice_.oneIn(2) ? fault : static_cast<Fault>(dice_.between(0, kFaultNames.size() - 1));
  }
  cluster_.firstToArrive =
      !idle_.empty() && dice_.oneIn(2) ? idle_.front() : dice_.between(0, size - 1);
  for (int troubles = dice_.between(0, kMostTroubles); troubles > 0; --troubles) {
    addTrouble();
  }
}

void Scenario::addTeam(std::vector<Rank> ranks, Fault fault) {
  Team& team = teams_.emplace_back(Team{.ranks = std::move(ranks), .fault = fault});
  // The teams' faults are unrelated, whereas the same slip at the same lines gets one report.
  for (const Rank rank : team.ranks) {
    cluster_[rank].script = cat("team", teams_.size(), ".py");
  }
  team.culprit = dice_.pick(team.ranks);
  team.steps = dice_.between(1, 6);
  team.startsAt = 1000 + dice_.anyScaleUpTo(2000);
  team.isOnDevice = dice_.oneIn(2);
  team.recovers =
      (fault == Fault::Mismatch || fault == Fault::Deadlock || fault == Fault::Transport) &&
      dice_.oneIn(2);
  team.failsAgain = team.recovers && dice_.oneIn(2);
  team.saveTakes =
      fault == Fault::Stall && dice_.oneIn(3) ? kTimeout + dice_.anyScaleUpTo(3000) : 0;
  if (fault == Fault::Mismatch && !team.failsAgain && dice_.oneIn(2)) {
    team.sideFaultAfter = dice_.anyScaleUpTo(1500);
  }
  team.hasSecondCaller =
      fault == Fault::Deadlock && !team.recovers && team.isOnDevice && dice_.oneIn(2);
  team.group = cluster_.addGroup(
      {.members = team.ranks,
       .isOnDevice = team.isOnDevice,
       .brokenSlot = fault == Fault::Transport ? team.steps + 1U : 0});
  team.otherGroup = cluster_.addGroup({team.ranks, team.isOnDevice});
  team.spareGroup = cluster_.addGroup({team.ranks, team.isOnDevice});
  team.sideGroup = cluster_.addGroup({team.ranks});
  story_ +=
      cat("team ", RankSet(team.ranks).describe(),
          team.isOnDevice ? " on NCCL: " : " on Gloo: ", kFaultNames.at(static_cast<size_t>(fault)),
          " of rank ", team.culprit, team.recovers ? ", recovers" : "",
          team.failsAgain ? ", fails again" : "", team.saveTakes > 0 ? ", saves" : "",
          team.sideFaultAfter != kNever ? ", a thread fails too" : "", '\n');
}

// Most troubles strike as the coordinator sends a message of a verdict, or shortly after.
void Scenario::addTrouble() {
  const int trouble = dice_.between(0, 3);
  Node& anyone = cluster_[dice_.between(0, cluster_.size() - 1)];
  if (dice_.oneIn(3)) {
    cluster_.at(dice_.between(1000, 4000), [this, trouble, &anyone] { cause(trouble, anyone); });
    return;
  }
  const std::array<Message, 6> moments{
      Inquiry{},
      Inquiry{},
      Verdict{},
      Verdict{},
      VerdictStep{StepKind::Ready},
      VerdictStep{StepKind::Release}};
  const Millis delay = dice_.oneIn(2) ? 0 : dice_.anyScaleUpTo(1000);
  const bool hitsSender = !dice_.oneIn(3);
  const int count = dice_.between(1, cluster_.size());
  cluster_.onSend(dice_.pick(moments), count, [=, this, &anyone](Node& sender) {
    const auto strike = [this, trouble, &victim = hitsSender ? sender : anyone] {
      cause(trouble, victim);
    };
    delay == 0 ? strike() : cluster_.at(cluster_.now() + delay, strike);
  });
}

void Scenario::cause(int trouble, Node& victim) {
  const Millis time =
      dice_.oneIn(2) ? dice_.between(1, kLongestTrouble) : dice_.anyScaleUpTo(kShortAbsence);
  hasLongTrouble_ = hasLongTrouble_ || (trouble >= 2 && time > kShortAbsence);
  story_ += cat(cluster_.now(), ": rank ", victim.rank);
  delayed_ += kLongestTrouble + 2000;
  if (trouble == 0 && std::ranges::count(idle_, victim.rank) > 0) {
    story_ += " is killed\n";
    victim.kill(SIGKILL);
  } else if (trouble <= 1) {
    story_ += " loses its connections\n";
    victim.resetConnections();
  } else if (trouble == 2) {
    story_ += cat(" freezes for ", time, " ms\n");
    victim.freeze(time);
  } else {
    story_ += cat(" is cut off for ", time, " ms\n");
    victim.silence(time);
  }
}

// ---- The program.

void Scenario::step(Node& node, int group) {
  node.compute(dice_.anyScaleUpTo(dice_.oneIn(10) ? 1500 : 50));
  node.call(group);
}

void Scenario::meetFault(Node& node, Team& team) {
  team.firstStuckAt = std::min(team.firstStuckAt, node.now());
  team.lastStuckAt = node.now();
  if (team.sideFaultAfter != kNever) {
    node.spawn([&] {
      node.compute(team.sideFaultAfter);
      node.call(team.sideGroup, node.rank == team.culprit ? Op::AllGather : Op::Barrier);
    });
  }
  if (team.hasSecondCaller && node.rank != team.culprit) {
    node.scheduler.start(node, [&] {
      node.await(kForever, [&] { return node.lane(team.group)->hasFailed(); });
      node.spawn([&] { node.call(team.group); });
    });
  }
  switch (node.rank == team.culprit ? team.fault : Fault::None) {
    case Fault::Mismatch:
      return node.call(team.group, Op::Barrier);
    case Fault::Deadlock:
      return node.call(team.otherGroup);
    case Fault::Finish:
      return;
    case Fault::Crash:
      Node::fail();
    case Fault::Kill:
      node.kill(SIGKILL);
      return node.sleep(0);
    case Fault::Freeze:
      node.freeze(kForever);
      return node.sleep(0);
    case Fault::Stall:
      node.save(team.saveTakes);
      return node.compute(kForever, "prepare_data");
    default:
      return node.call(team.group);
  }
}

void Scenario::recover(Node& node, Team& team) {
  node.quarantine.lift();
  step(node, team.spareGroup);
  if (team.failsAgain) {
    node.call(team.spareGroup, node.rank == team.ranks.front() ? Op::AllGather : Op::AllReduce);
  }
  node.compute(kEnforcementTime); // The last resort would strike in this time too.
  step(node, team.spareGroup);
  node.compute(2 * kCalmTick);
  team.recovered.insert(node.rank);
  expect(
      !node.runtime.monitor->delivery().hasOpenVerdict() || teams_.size() > 1,
      "a verdict stayed open");
  expect(
      !node.errors.front().incident || node.errors.front().incident->closed,
      "a verdict did not close");
}

void Scenario::train(Node& node, Team& team) {
  node.compute(team.startsAt - node.now());
  for (int count = 0; count < team.steps; ++count) {
    // The GPU ends this call before the fault, although the rank has yet to see that.
    if (count + 1 == team.steps && team.fault == Fault::Mismatch && team.isOnDevice) {
      node.launch(team.spareGroup, Op::AllReduce);
    }
    step(node, team.group);
  }
  if (!team.recovers) {
    meetFault(node, team);
  } else if (node.catches([&] { meetFault(node, team); })) {
    recover(node, team);
  }
}

void Scenario::run() {
  const auto isOver = [&] {
    return std::ranges::all_of(teams_, [&](const Team& team) {
      return std::ranges::all_of(team.ranks, [&](Rank rank) {
        return cluster_[rank].isDead ||
               (team.fault == Fault::Freeze && rank == team.culprit && team.firstStuckAt != kNever);
      });
    });
  };
  cluster_.start([&](Node& node) {
    node.init();
    for (Team& team : teams_) {
      if (std::ranges::count(team.ranks, node.rank) > 0) {
        return train(node, team);
      }
    }
    while (!isOver()) {
      node.compute(500);
    }
  });
  while (!isOver() && cluster_.now() < 90'000) {
    cluster_.runToEnd(1000);
  }
  for (const Team& team : teams_) {
    judge(team);
  }
  for (const Rank rank : idle_) {
    judgeUntouched(cluster_[rank]);
  }
}

// ---- The contract.

void Scenario::expect(bool holds, std::string_view otherwise) {
  if (!holds) {
    cluster_.objections.emplace(otherwise);
  }
}

void Scenario::judgeUntouched(const Node& node) {
  expect(
      node.errors.empty() && node.signals == 0 && node.exitCode.value_or(0) == 0,
      "a rank out of scope was touched");
}

// On NCCL, only a rank of the same host can prove a death, and trouble may keep it from that.
bool Scenario::isDeathUnseen(const Team& team) {
  const Node& culprit = cluster_[team.culprit];
  const auto sawIt = [&](const Node& each) {
    return each.host == culprit.host && each.endedAt > culprit.endedAt + kAtOnce;
  };
  const auto isTeamMate = [&](Rank rank) {
    return rank != team.culprit && cluster_[rank].host == culprit.host;
  };
  return team.fault == Fault::Kill && team.isOnDevice &&
         (delayed_ > 0 || (std::ranges::none_of(cluster_.nodes, sawIt) &&
                           std::ranges::none_of(team.ranks, isTeamMate)));
}

Millis Scenario::timeAllowedFor(const Team& team) {
  const bool needsTimeout = team.fault >= Fault::Freeze || isDeathUnseen(team) || hasLongTrouble_;
  Millis allowed = delayed_ + (needsTimeout ? kTimeout : 0);
  // Verdicts go one after another, and each waits for on_hang and for a save on any rank.
  for (const Team& each : teams_) {
    allowed += kAtOnce + cluster_[team.culprit].settings.rescueTime + each.saveTakes;
  }
  return allowed;
}

void Scenario::judgeReport(const Team& team, const Node::Error& error) {
  const Report& report = error.incident->verdict.report;
  expect(
      team.fault < Fault::Freeze || error.at >= team.firstStuckAt + kTimeout,
      "raised before the timeout");
  expect(error.at <= team.lastStuckAt + timeAllowedFor(team), "raised too late");
  if (hasLongTrouble_ && isDeparture(report.cause)) {
    return;
  }
  expect(report.cause == kCauseOfFault.at(static_cast<size_t>(team.fault)), "wrong cause");
  // One report may name the culprits of both teams, if they have failed alike.
  const auto isCulprit = [&](Rank rank) {
    return std::ranges::any_of(teams_, [&](const Team& each) {
      return each.fault != Fault::None && each.culprit == rank;
    });
  };
  const bool hasNoSuspect = team.fault == Fault::Deadlock || team.fault == Fault::Transport ||
                            (team.fault == Fault::Mismatch && team.ranks.size() == 2);
  // A mismatch waits only a second for the members that would show which side is the minority.
  const bool mayLackSome =
      team.fault == Fault::Mismatch &&
      (hasLongTrouble_ || team.lastStuckAt - team.firstStuckAt > kWaitForMembers);
  expect(
      report.suspects.empty() ? hasNoSuspect || mayLackSome
                              : !hasNoSuspect && report.suspects.contains(team.culprit) &&
                                    std::ranges::all_of(report.suspects.list(), isCulprit),
      "wrong suspects");
}

void Scenario::judge(const Team& team) {
  const bool hasSecondFault = team.failsAgain || team.sideFaultAfter != kNever;
  std::set<uint64_t> incidents;
  for (const Rank rank : team.ranks) {
    const Node& node = cluster_[rank];
    if (team.fault == Fault::None) {
      judgeUntouched(node);
      expect(node.hasFinished, "a healthy rank did not finish");
      continue;
    }
    if (rank == team.culprit && team.fault >= Fault::Finish && team.fault <= Fault::Freeze) {
      continue;
    }
    // A stalled rank hears of no verdict that blames an absent rank, just as under torch.
    expect(
        node.isDead || (hasLongTrouble_ && team.fault == Fault::Stall && rank == team.culprit),
        "a rank hangs");
    const bool hasReport = !node.errors.empty() && node.errors.front().incident;
    if (hasReport) {
      judgeReport(team, node.errors.front());
    }
    // A culprit that cannot be told, and is not known to be dead, makes its peers exit instead.
    if (hasLongTrouble_ || (node.exitCode == kExitCode && isDeathUnseen(team))) {
      continue;
    }
    expect(hasReport, "a rank got no report");
    expect(node.exitCode != kExitCode, "a rank met the last resort");
    for (const auto& [at, incident] : node.errors) {
      if (incident) {
        incidents.insert(incident->verdict.report.incident);
      }
    }
    expect(
        !team.recovers || hasSecondFault || team.recovered.contains(rank),
        "a rank did not recover");
    expect(!team.failsAgain || node.errors.size() == 2, "the second fault was missed");
  }
  expect(incidents.size() <= (hasSecondFault ? 2U : 1U), "one fault gave several reports");
}

std::string Scenario::kind() const {
  return std::string(kFaultNames.at(static_cast<size_t>(teams_.front().fault)));
}

std::string Scenario::objection() const {
  return join({cluster_.objections.begin(), cluster_.objections.end()}, "; ");
}

std::string Scenario::describe() const {
  return cat("rank ", cluster_.firstToArrive, " coordinates first\n", story_, cluster_.describe());
}

} // namespace watchdog::simulation

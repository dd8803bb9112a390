#include "core/wording/machines.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/diagnose/follow_up.h"

namespace watchdog {
namespace {

using HostNames = std::set<std::string>;

void addRanksEvidence(const Member& member, Evidence& evidence) {
  const Snapshot& own = member.snapshot;
  for (HostEvidence each : own.evidence) {
    each.host = each.kind == "nccl" ? "" : member.identity.host;
    evidence.push_back(std::move(each));
  }
  if (contains(own.gpuFault, "uncorrectable ECC error")) {
    evidence.push_back(
        {.kind = "ecc",
         .severity = Severity::Fault,
         .device = own.gpu,
         .text = cat("CUDA has met an uncorrectable ECC error", withPrefix(" on GPU ", own.gpu)),
         .host = member.identity.host});
  }
}

HostEvidence aboutInterfaceOf(const Identity& rank, const std::string& fact) {
  const std::string& address = rank.address.host;
  const std::string name = rank.interfaceName.empty()
                               ? cat("address ", address)
                               : cat("interface ", rank.interfaceName, " (", address, ')');
  return {
      .kind = "unreachable",
      .severity = Severity::Disruption,
      .device = rank.interfaceName,
      .text = cat(name, ' ', fact),
      .host = rank.host};
}

// Keeps a lost link from counting as its host's fault, because a link also goes down when the
// switch or the host at its far end fails.
void excuseDarkLinks(Evidence& evidence) {
  for (HostEvidence& each : evidence) {
    if (each.kind == "carrier" || each.kind == "infiniband") {
      each.severity = std::min(each.severity, Severity::Disruption);
    }
  }
}

// Adds evidence on hosts that are cut off, and so cannot report it themselves. The sign is that a
// host's kernel no longer answers, as it still would if only the process were frozen or dead.
void addUnreachable(const Job& job, Evidence& evidence) {
  std::map<std::string, const Identity*> heard;
  std::map<std::string, const Identity*> unreachable;
  for (const Member& member : job.members) {
    if (member.presence == Presence::Live) {
      heard.emplace(member.identity.host, &member.identity);
    } else if (member.unansweredFor >= kUnansweredAfter && !member.hasDeparted()) {
      unreachable.emplace(member.identity.host, &member.identity);
    }
  }
  std::erase_if(unreachable, [&](const auto& each) { return heard.contains(each.first); });
  if (unreachable.empty()) {
    return;
  }
  excuseDarkLinks(evidence);
  if (heard.size() == 1) {
    const Identity& own = *heard.begin()->second;
    const auto isOfOwnLink = [&](const HostEvidence& each) {
      return each.severity != Severity::Note && each.device == own.interfaceName;
    };
    // A host without a link learns nothing about the others.
    if (std::ranges::any_of(evidence, isOfOwnLink)) {
      return;
    }
    if (unreachable.size() > 1) {
      evidence.push_back(aboutInterfaceOf(
          own, cat("gets no answer from any of ", unreachable.size(), " other hosts")));
      return;
    }
  }
  const std::string asker =
      heard.size() == 1 ? heard.begin()->first : cat("the ", heard.size(), " hosts still in touch");
  for (const auto& [host, rank] : unreachable) {
    evidence.push_back(aboutInterfaceOf(
        *rank, cat("does not answer ", asker, ", not even to refuse a connection")));
  }
}

// Several ranks of a host may have sent the same fact, which is returned once.
Evidence evidenceIn(const Job& job) {
  Evidence evidence;
  for (const Member& member : job.members) {
    addRanksEvidence(member, evidence);
  }
  addUnreachable(job, evidence);
  std::set<std::pair<std::string, std::string>> seen;
  std::erase_if(evidence, [&](const HostEvidence& each) {
    return !seen.emplace(each.host, each.text).second;
  });
  return evidence;
}

// Trims the evidence on hosts without a suspect, by dropping their notes. Their graver facts become
// notes, unless a suspect is silent, since another host's fault may have cut that one off.
void keepWhatBearsOn(const Job& job, const std::vector<Rank>& suspects, Evidence& evidence) {
  HostNames hosts;
  bool mayBeCutOff = false;
  for (const Rank rank : suspects) {
    hosts.insert(job[rank].identity.host);
    mayBeCutOff |= job[rank].presence != Presence::Live && !job[rank].hasDeparted();
  }
  const auto isElsewhere = [&](const HostEvidence& each) {
    return !suspects.empty() && !each.host.empty() && !hosts.contains(each.host);
  };
  std::erase_if(evidence, [&](const HostEvidence& each) {
    return isElsewhere(each) && each.severity == Severity::Note;
  });
  for (HostEvidence& each : evidence) {
    each.severity = isElsewhere(each) && !mayBeCutOff ? Severity::Note : each.severity;
  }
}

HostNames hostsWith(Severity least, const Evidence& evidence) {
  HostNames hosts;
  for (const HostEvidence& each : evidence) {
    if (each.severity >= least && !each.host.empty()) {
      hosts.insert(each.host);
    }
  }
  return hosts;
}

} // namespace

void addEvidence(const Job& job, const std::vector<Rank>& suspects, Report& report) {
  constexpr size_t kMostListed = 32;
  Evidence evidence = evidenceIn(job);
  keepWhatBearsOn(job, suspects, evidence);
  const HostNames faulty = hostsWith(Severity::Fault, evidence);
  HostNames disrupted = hostsWith(Severity::Disruption, evidence);
  // Faults on several hosts at once point to what they share, such as a switch or a driver's bug.
  if (faulty.size() == 1) {
    report.nextStep = NextStep::Drain;
    report.suspectHosts = {*faulty.begin()};
  } else if (!disrupted.empty()) {
    report.nextStep = NextStep::Restart;
    disrupted.insert(report.suspectHosts.begin(), report.suspectHosts.end());
    report.suspectHosts.assign(disrupted.begin(), disrupted.end());
    report.suspectHosts.resize(std::min(disrupted.size(), kMostSuspectHosts));
  }
  std::ranges::stable_sort(evidence, std::greater{}, &HostEvidence::severity);
  evidence.resize(std::min(evidence.size(), kMostListed));
  report.evidence = std::move(evidence);
}

void addMachines(const Job& job, const Finding& finding, Report& report) {
  if (job.offlineEvidence) {
    return; // Nobody has looked at the hosts of a job that was rebuilt from its files.
  }
  report.nextStep = nextStepOf(job, finding);
  if (canMachineCause(job, finding)) {
    addEvidence(job, finding.suspects, report);
  }
}

Lines evidenceLines(const Report& report) {
  constexpr size_t kMostLines = 4;
  Lines lines;
  for (const HostEvidence& each : report.evidence) {
    lines.push_back(cat(each.host.empty() ? "" : cat("On ", each.host, ", "), each.text, '.'));
  }
  if (lines.size() > kMostLines) {
    lines.resize(kMostLines - 1);
    lines.emplace_back("The report has more evidence about the hosts.");
  }
  return lines;
}

std::string adviceOnMachines(const Report& report) {
  if (report.nextStep == NextStep::Drain) {
    return cat("Take ", report.suspectHosts.front(), " out of service, and go on without it.");
  }
  const HostNames hosts = hostsWith(Severity::Disruption, report.evidence);
  return hosts.empty()       ? ""
         : hosts.size() == 1 ? cat("Check ", *hosts.begin(), " before you restart the job.")
                             : "Check what these hosts share before you restart the job.";
}

} // namespace watchdog

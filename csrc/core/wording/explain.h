#pragma once

#include <string>

#include "core/causes/crossings.h"
#include "core/diagnose/crossed_calls.h"
#include "core/diagnose/replicas.h"
#include "core/diagnose/wait_meter.h"

namespace watchdog {

// A message has at most this many lines, or 40 with the report's path and the exception's name.
constexpr size_t kMostMessageLines = 37;

// Words a finding as a report. `otherWorlds` has a line for each wait in an unrelated communicator.
Report explain(
    const Job& job, const Finding& finding, const std::vector<std::string>& otherWorlds = {});

// Words this coordinator's part of a hang that spans several unrelated communicators.
Leg legOf(const Job& job, const Finding& finding, const Crossing& crossing);
// These word a hang across unrelated communicators. `finding` is that of the last communicator in
// the chain of waits, and `legs` holds the waits in the others.
Report explainChain(const Job& job, const Finding& finding, const std::vector<Leg>& legs);
Report explainCycle(const Job& job, Finding finding, const std::vector<Leg>& legs);

// Words a rank's death. A rank on its host writes this, as it has no time to ask the other ranks.
Report reportOfDeath(const Identity& dead, const Death& death);

// Returns "CUDA error: ..., on GPU 1 (0000:02:00.0) of node7".
std::string describeGpuFault(const Identity& rank, const std::string& fault);
// A rank that torch is aborting writes this report, because it has no time to ask the other ranks.
Report reportOfGpuFault(const Identity& self, Snapshot failed, const Evidence& evidence);

// Stamps the report with the time and with its file in `folder`, which a rank on `host` will write.
void addPath(const std::string& folder, const std::string& host, uint64_t number, Report& report);

// Returns a message's first line, the line of the rank `self` if it has one, and the report's path.
std::string shortFormOf(const Report& report, Rank self);

std::string toJson(const Report& report);
// Returns the input of the program that posts to a webhook.
std::string eventJson(std::string_view event, const std::string& text, const Report& report);
// Returns what torchrun reads from a worker's error file, to show in its summary.
std::string launcherErrorJson(const Report& report);
// Returns where every rank is now, as JSON. `warning` is the text of the current warning, or "".
std::string statusJson(
    const Job& job,
    const std::string& warning,
    const std::vector<Slowdown>& slowdowns,
    const WaitMeter& waits,
    bool withTimelines);

std::string describePartedReplicas(const PartedReplicas& parted);
std::string describeCrossedCalls(
    const CallsOfRank& first, const CallsOfRank& second, LaneId lane, const CrossedCalls& crossed);

} // namespace watchdog

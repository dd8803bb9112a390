#pragma once

#include <string>

#include "core/model/settings.h"
#include "core/record/incident.h"

namespace watchdog {

// This is EX_TEMPFAIL, which tells a launcher that a restart may help.
constexpr int kExitCode = 75;

// These functions may block on stderr, a disk or the network, so they run on detached threads.
void printReport(const Report& report);
// Prints the verdict as an uncaught exception is printed: whole on one rank of a host, else short.
void printError(Incident& incident);
void writeReportFile(const Report& report);
// Has our Python sender post the event, and waits for that. The sender is a process of its own, so
// it does not need the job's GIL, keeps its own deadline, and outlives the launcher's SIGTERM.
void postTo(const Webhook& webhook, const std::string& eventJson);
// Writes the error file for torchrun's failure summary, unless the job has written its own.
void writeLauncherError(const Report& report);
// Returns this rank's entry for torchrun's failure summary. One rank per host gives it in full.
Report launcherErrorOf(const Incident& incident);

[[noreturn]] void exitWithReport(Incident& incident, const std::string& reason);

} // namespace watchdog

#pragma once

#include <string>

#include "core/model/report.h"

namespace watchdog {

constexpr int kExitCode = 75; // EX_TEMPFAIL: worth a restart

// These may block, so they run on detached threads.
void printReport(const Report& report);
// As Python would print its exception.
void printError(const Report& report);
void writeReportFile(const Report& report);
// For torchrun's failure summary, unless the job has written its own.
void writeLauncherError(const Report& report);

// The last resort: prints the report, leaves it for torchrun's summary, and ends the process.
[[noreturn]] void exitWithReport(const Report& report, const std::string& reason);

} // namespace watchdog

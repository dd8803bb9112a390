#pragma once

#include "core/wording/phrases.h"

// This file words what a rank waits for inside its own process, and a job that stands still.
namespace watchdog {

// Returns "waiting for a thread at data.py:9", or "" if the main thread awaits no known thread or
// child process.
std::string innerWaitPhrase(const Snapshot& own);

// Adds what a summary's first rank waits for: threads, child processes and DataLoader workers.
void addInnerWaits(const RankSummary& summary, size_t indent, size_t mostFrames, Lines& lines);

// Returns a sentence on a DataLoader that ended differently on the two ranks, or "".
std::string loaderEnds(const Job& job, const Finding& finding, Rank one, Rank other);

// Returns the headline for a job that makes no step or call, though no rank waits for another.
// `who` says where the suspects are, as in "rank 0 is still at train.py:9".
std::string wordStandstill(const Job& job, const Finding& finding, const std::string& who);

} // namespace watchdog

#pragma once

#include "core/wording/phrases.h"

namespace watchdog {

// A stuck call is mostly the late symptom of an earlier mistake. A clue is an observed fact that
// bears on that mistake. Clues change only the message, never the cause or who raises.
using Clues = std::vector<Clue>;

inline constexpr std::string_view kSameGroupCallsRemedy =
    "Every rank must make every new_group call, with the same ranks and in the same order.";

// Sides holds the two ranks of a finding that clues compare. Either rank may be kNoRank.
struct Sides {
  Sides(const Job& diagnosed, const Finding& found);

  const RankContext& contextOf(const Involved& side) const {
    return *job[side.rank].snapshot.rankContext;
  }

  const Job& job;
  const Finding& finding;
  Involved odd; // This is a suspect, or else a rank whose call differs from the stuck one.
  Involved usual; // This is the rank in the stuck call.
};

// Returns the clues, with those that have a remedy first.
Clues findClues(const Sides& sides);
// Adds lines that help with any hang: the two ranks' step counts, and their last transfers.
void addProgressClues(const Sides& sides, Clues& clues);

// These add the clues that findClues collects. `haveParted` means that the two ranks differ in
// their counts of steps or batches, or in the call sites that they have passed.
void addExceptionClues(const Sides& sides, bool haveParted, Clues& clues);
void addCallClues(const Sides& sides, Clues& clues);
// Adds clues on parameters or buffers that differ between the two ranks. Both must be in a call.
void addModuleClues(const Sides& sides, Clues& clues);

inline constexpr std::string_view kGpuFaultRemedy =
    "Rerun with CUDA_LAUNCH_BLOCKING=1 to find the kernel. If the error stays with this GPU, look "
    "for Xid errors in that host's dmesg.";

// Adds the closing lines of a message: what else is known, and then what to do. `otherWorlds` has a
// line for each wait in an unrelated communicator that is part of the hang.
void addAdvice(
    const Job& job,
    const Finding& finding,
    const Report& report,
    const Lines& otherWorlds,
    Lines& lines);

// These return the one line of advice that the facts support, or "".
std::string remedyOf(const Job& job, const Finding& finding);
std::string_view remedyOfDeath(const Death& death);

} // namespace watchdog

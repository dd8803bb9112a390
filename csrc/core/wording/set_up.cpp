#include "core/wording/set_up.h"

#include <algorithm>
#include <map>

#include "core/wording/rank_summaries.h"

namespace watchdog {
namespace {

// `doing` describes another process, and may end with a sentence on the store that it waits for. If
// the stuck call's `note` begins with the same sentence, this shortens that ending.
std::string withoutRepeat(const std::string& doing, const std::string& note) {
  const size_t stop = doing.rfind(". ");
  return stop != std::string::npos && note.starts_with(doing.substr(stop + 2) + ". ")
             ? doing.substr(0, stop) + ", for the same store"
             : doing;
}

} // namespace

std::string describeProcess(const Member& process) {
  const Snapshot& own = process.snapshot;
  const Identity& self = process.identity;
  Job alone{.members = {process}};
  alone.members[0].identity.worldSize = 1;
  const ThreadState* main = own.mainThread();
  const Wait* setUp = regionOf(own, WaitKind::Init);
  // The first sentence of a set-up's note has the store's address.
  const size_t sentence = setUp != nullptr ? setUp->note.find(". ") : std::string::npos;
  return cat(
      self.worldSize > 1 || !own.lanes.empty() ? cat("as rank ", self.rank, " of ", self.worldSize)
                                               : "in no process group",
      ", ", summarizeJob(alone).front().detail, main != nullptr ? atPlaces(main->stack) : "",
      sentence != std::string::npos ? cat(". ", setUp->note.substr(0, sentence)) : "");
}

void addOtherProcesses(const Job& job, const Finding& finding, Lines& lines) {
  constexpr size_t kMostShown = 4;
  if (!finding.stuck.waitsIn(WaitKind::Init)) {
    return;
  }
  std::map<std::pair<std::string, int32_t>, std::string> others;
  for (const Member& member : job.members) {
    for (const auto& [pid, doing] : member.snapshot.otherProcesses) {
      std::string& known = others[{member.identity.host, pid}];
      known = known.empty() ? doing : known;
    }
  }
  for (const Member& member : job.members) {
    others.erase({member.identity.host, member.identity.pid});
  }
  // If some other process runs the stuck rank's script, we take the ranks that run different
  // scripts for those of other jobs, and leave them out.
  const Frame* own = userFrame(stackOf(job, finding.stuck));
  const auto isInSameFile = [&](const auto& other) {
    return own != nullptr && contains(other.second, cat(' ', baseName(own->file), ':'));
  };
  const bool hasTwin = std::ranges::any_of(others, isInSameFile);
  size_t shown = 0;
  for (const auto& other : others) {
    const auto& [process, doing] = other;
    const bool isOfOtherJob = hasTwin && !isInSameFile(other) && contains(doing, "as rank ");
    if (!doing.empty() && !isOfOtherJob && shown < kMostShown) {
      lines.push_back(
          cat("Also on ", process.first, ", pid ", process.second, ": ",
              withoutRepeat(doing, finding.stuck.wait->note), '.'));
      ++shown;
    }
  }
  if (const size_t rest = others.size() - shown; rest > 0) {
    lines.push_back(
        cat("`collective-watchdog status` shows ", rest, " more watched ",
            rest == 1 ? "process" : "processes", " beside these ranks."));
  }
}

} // namespace watchdog

#include <algorithm>
#include <map>

#include "core/base/text.h"
#include "core/explain/advice.h"
#include "core/explain/explain.h"
#include "core/explain/phrases.h"
#include "core/explain/rank_summaries.h"

namespace watchdog {
namespace {

using Lines = std::vector<std::string>;

std::string padded(std::string text, size_t width) {
  text.resize(std::max(text.size(), width), ' ');
  return text;
}

// The user's own frames, innermost first. With none, the best there is.
std::vector<const Frame*> framesToShow(const Stack& stack, size_t most) {
  std::vector<const Frame*> frames;
  for (const Frame& frame : stack) {
    if (frame.user && frames.size() < most) {
      frames.push_back(&frame);
    }
  }
  if (frames.empty() && userFrame(stack) != nullptr) {
    frames.push_back(userFrame(stack));
  }
  return frames;
}

void addFrames(const std::vector<const Frame*>& frames, size_t indent, Lines& lines) {
  const auto where = [](const Frame* frame) {
    return cat(placeOf(*frame), " in ", frame->function);
  };
  size_t width = 0;
  for (const Frame* frame : frames) {
    width = std::max(width, where(frame).size());
  }
  for (const Frame* frame : frames) {
    const std::string line = cat(padded(where(frame), width), "   ", printable(frame->text, 100));
    lines.push_back(std::string(indent, ' ') + std::string(trim(line)));
  }
}

void addWorkers(const RankSummary& summary, size_t indent, size_t mostFrames, Lines& lines) {
  constexpr size_t kMostPlaces = 2;
  std::map<uint64_t, size_t> alike;
  for (const WorkerState& worker : summary.workers) {
    ++alike[stackKey(worker.stack)];
  }
  size_t places = 0;
  for (const WorkerState& worker : summary.workers) {
    const size_t count = std::exchange(alike[stackKey(worker.stack)], 0);
    if (count == 0 || ++places > kMostPlaces) {
      continue;
    }
    lines.push_back(
        cat(std::string(indent, ' '), "worker pid ", worker.pid,
            count > 1 ? cat(" and ", count - 1, " more") : "",
            worker.sample >= 0 ? cat(", loading sample ", worker.sample) : "",
            worker.activity != Activity::Unknown ? cat(", ", activityName(worker.activity)) : ""));
    addFrames(framesToShow(worker.stack, std::min<size_t>(mostFrames, 3)), indent + 2, lines);
  }
}

Lines layOut(const RankSummaries& summaries, size_t mostSummaries, size_t mostFrames) {
  const size_t shown = std::min(summaries.shown, mostSummaries);
  size_t width = 0;
  for (size_t at = 0; at < shown; ++at) {
    width = std::max(width, std::min<size_t>(summaries.all[at].ranks.describe().size(), 24));
  }
  Lines lines;
  for (size_t at = 0; at < shown; ++at) {
    const RankSummary& summary = summaries.all[at];
    const bool leftQuietly = summary.state == "finished" || summary.state == "lost";
    const auto frames = framesToShow(summary.stack, mostFrames);
    lines.push_back(
        cat("  ", padded(summary.ranks.describe(), width), "  ", summary.detail,
            leftQuietly && !frames.empty() ? "; the last known call was at" : ""));
    addFrames(frames, width + 6, lines);
    addWorkers(summary, width + 4, mostFrames, lines);
  }
  size_t hidden = 0;
  for (size_t at = shown; at < summaries.shown; ++at) {
    hidden += summaries.all[at].ranks.size();
  }
  if (hidden > 0) {
    lines.push_back(
        cat("  ... and ", hidden, hidden == 1 ? " more rank" : " more ranks", ", in the report"));
  }
  return lines;
}

// Gives up outer frames first, then the least telling summaries.
Lines fit(const RankSummaries& summaries, size_t room) {
  size_t mostFrames = 5;
  size_t mostSummaries = std::min(summaries.shown, room);
  Lines lines = layOut(summaries, mostSummaries, mostFrames);
  while (lines.size() > room && mostSummaries > 1) {
    --(mostFrames > 1 ? mostFrames : mostSummaries);
    lines = layOut(summaries, mostSummaries, mostFrames);
  }
  return lines;
}

} // namespace

Report composeReport(const Job& job, const Finding& finding, const std::string& headline) {
  RankSummaries summaries = foldRanks(job, finding);
  const Lines closing = advice(job, finding, AfterTheRules());
  Lines lines = fit(summaries, kMostMessageLines - closing.size() - 3);
  lines.insert(lines.begin(), {headline, ""});
  lines.emplace_back();
  lines.insert(lines.end(), closing.begin(), closing.end());
  for (std::string& line : lines) {
    line = printable(line, 600); // all of it has come from other processes
  }

  Report report{
      .cause = finding.cause, .suspects = RankSet(finding.suspects), .tainted = finding.tainted};
  const LaneState* lane = laneOf(job, finding.stuck);
  report.group = lane != nullptr ? lane->label : "";
  report.seq = finding.stuck.call != nullptr ? finding.stuck.call->seq : 0;
  report.op = opOf(finding.stuck);
  report.divergedAt = finding.divergences.empty() ? 0 : finding.divergences.front().firstSeq;
  report.message = join(lines, "\n");
  for (const Member& member : job.members) {
    report.worldSize = std::max(report.worldSize, member.identity.worldSize);
  }
  report.summaries = std::move(summaries.all);
  return report;
}

std::string describeStraggler(const Job& job, const Straggler& straggler) {
  return cat(
      "rank ", straggler.rank, " on ", printable(job[straggler.rank].identity.host),
      " is a straggler: the other ranks spend ", straggler.percent,
      "% of their time waiting for it");
}

} // namespace watchdog

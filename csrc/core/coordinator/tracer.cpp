#include "core/coordinator/tracer.h"

#include "core/base/process.h"
#include "core/wording/explain.h"

namespace watchdog {
namespace {

constexpr size_t kMostLegs = 8;
constexpr size_t kMostQueued = 16;

Millis grantedTo(const Job& job, const std::vector<Rank>& suspects) {
  Millis granted = 0;
  for (const Rank rank : suspects) {
    if (job[rank].snapshot.inDebugger) {
      return kNever;
    }
    granted = std::max(granted, job[rank].isActive() ? longestSection(job[rank].snapshot) : 0);
  }
  return granted;
}

} // namespace

void Tracer::send(Sent sent, Trace trace, Millis now) {
  std::erase_if(sent_, [&](const auto& each) { return now - each.second.at > kTraceLife; });
  trace.id = randomNumber();
  trace.wait = sent.crossing.outsideWait;
  trace.legs.push_back(sent.leg);
  sent.at = now;
  roster_.send(sent.crossing.rank, trace);
  sent_[trace.id] = std::move(sent);
}

bool Tracer::isFollowing(const Crossing& crossing) const {
  return followed_ && followed_->crossing.rank == crossing.rank &&
         followed_->crossing.outsideWait == crossing.outsideWait;
}

const TraceResult* Tracer::follow(const Finding& finding, const Crossing& crossing, Millis now) {
  if (!isFollowing(crossing) || now - followed_->at > kTraceLife || isResultUsed_) {
    followed_ = {crossing, now, std::nullopt};
    send(
        {Purpose::Follow, crossing, legOf(roster_.job(), finding, crossing)},
        {.isDue = finding.urgency >= Urgency::Due}, now);
  }
  if (!followed_->result && now - followed_->at >= kTracePatience) {
    followed_->result.emplace();
  }
  isResultUsed_ = followed_->result.has_value();
  return followed_->result ? &*followed_->result : nullptr;
}

// Healthy ranks often wait in other communicators, so this search reads only stored snapshots.
void Tracer::lookForCycles(const std::vector<Crossing>& crossings, Millis now) {
  if (crossings.empty() || now < nextCycleSearch_) {
    return;
  }
  nextCycleSearch_ = now + pulseOf(roster_.worldSize());
  for (const Crossing& crossing : crossings) {
    send(
        {Purpose::FindCycle, crossing, legOf(roster_.job(), {}, crossing)}, {.looksClosely = false},
        now);
  }
}

bool Tracer::onResult(TraceResult result, Millis now) {
  auto entry = sent_.extract(result.id);
  if (!entry) {
    return false;
  }
  Sent& sent = entry.mapped();
  const bool isOurCycle =
      result.end >= TraceResult::End::Cycle && result.lowestCrossing == sent.leg.crossing;
  switch (sent.purpose) {
    case Purpose::PassBack:
      result.id = sent.askersId;
      roster_.send(sent.asker, result);
      break;
    case Purpose::Follow:
      if (isFollowing(sent.crossing)) {
        followed_->result = std::move(result);
        return true;
      }
      break;
    case Purpose::FindCycle:
      if (isOurCycle) {
        sent.purpose = Purpose::ConfirmCycle;
        send(std::move(sent), {}, now);
      }
      break;
    case Purpose::ConfirmCycle:
      if (isOurCycle) {
        cycle_ = {sent.crossing, std::move(result)};
      }
      break;
  }
  return false;
}

void Tracer::onTrace(Rank from, Trace trace, Millis now) {
  if (trace.looksClosely && queued_.size() < kMostQueued) {
    queued_.emplace_back(from, std::move(trace));
  } else if (!trace.looksClosely && now >= servesSearchAt_) {
    // Searches for a cycle are spaced out, because each costs a diagnosis.
    servesSearchAt_ = now + diagnosisGapOf(roster_.worldSize());
    serve(from, trace, now);
  }
}

std::optional<Finding> Tracer::guessNext() const {
  return traceWait(roster_.job(), queued_.front().first, queued_.front().second.wait);
}

void Tracer::addTo(Inquiry& inquiry) {
  asked_ = std::exchange(queued_, {});
  inquiry.depth = asked_.empty() ? inquiry.depth : Depth::Activity;
}

void Tracer::serveAsked(Millis now) {
  for (const auto& [from, trace] : std::exchange(asked_, {})) {
    serve(from, trace, now);
  }
}

void Tracer::abandonAsked() {
  for (const auto& [from, trace] : std::exchange(asked_, {})) {
    roster_.send(from, TraceResult{.id = trace.id});
  }
}

void Tracer::serve(Rank from, const Trace& trace, Millis now) {
  const Job& job = roster_.job();
  TraceResult result{.id = trace.id};
  std::optional<Finding> finding = traceWait(job, from, trace.wait);
  const auto crossing = finding ? crossingOf(job, *finding) : std::nullopt;
  if (finding && crossing && trace.legs.size() < kMostLegs) {
    const Leg leg = legOf(job, *finding, *crossing);
    const auto earlier = std::ranges::find(trace.legs, leg.crossing, &Leg::crossing);
    if (earlier == trace.legs.end()) {
      send({Purpose::PassBack, *crossing, leg, from, trace.id}, trace, now);
      return;
    }
    // The search is back at a wait that has lasted throughout, so the waits between form a cycle.
    const std::vector<Leg> others(earlier + 1, trace.legs.end());
    std::vector<Leg> cycle = others;
    cycle.push_back(leg);
    result.end = trace.looksClosely && isProvedCycle(cycle) ? TraceResult::End::ProvedCycle
                                                            : TraceResult::End::Cycle;
    result.lowestCrossing = std::ranges::min(cycle, {}, &Leg::crossing).crossing;
    if (trace.looksClosely) {
      result.report = explainCycle(job, std::move(*finding), others);
    }
  } else if (finding && trace.looksClosely) {
    result.end = TraceResult::End::Suspect;
    result.granted = grantedTo(job, finding->suspects);
    finding->urgency = trace.isDue ? Urgency::Due : Urgency::Warning;
    result.report = explainChain(job, *finding, trace.legs);
  }
  roster_.send(from, result);
}

} // namespace watchdog

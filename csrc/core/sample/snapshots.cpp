#include <algorithm>
#include <set>

#include "core/model/torch_frames.h"
#include "core/sample/sampler.h"

namespace watchdog {
namespace {

constexpr Rank kSmallWorld = 64;

// A rank that answers an inquiry in full sends this many calls after the one that it waits in. They
// tell whether the ranks of a mismatch only make the same calls in another order.
constexpr uint64_t kCallsAhead = 16;

// Keeps enough frames to name the call: the innermost, the user's, and some of installed packages.
Stack shortened(const Stack& stack) {
  size_t innermost = 12;
  size_t users = 16;
  size_t installed = 12;
  const auto take = [](size_t& left) { return std::exchange(left, left > 0 ? left - 1 : 0) > 0; };
  Stack kept;
  for (const Frame& frame : stack) {
    innermost = frame.user ? 0 : innermost;
    if (take(innermost) || (frame.user ? take(users) : isProgram(frame) && take(installed)) ||
        frame.file.ends_with(kCheckpointFile)) {
      kept.push_back(frame);
    }
  }
  return kept;
}

} // namespace

LaneState Sampler::describeLane(
    LaneScanner& scanner, const Snapshot& snapshot, const Inquiry* inquiry, bool isWitness) {
  const Lane& lane = *scanner.lane;
  LaneState state = scanner.state();
  state.issuedAgo = state.issued == scanner.seenSlot ? now_ - scanner.seenAt : 0;
  uint64_t entering = 0;
  std::map<uint64_t, Call> calls;
  for (const Wait& wait : snapshot.waits) {
    if (wait.lane != state.id || wait.kind != WaitKind::Collective) {
      continue;
    }
    const uint64_t index = Ticket{wait.id}.index();
    const bool willBeRefused = wait.onOtherGpu && wait.launching && !wait.connecting;
    entering = wait.age >= kEnteringTime && !willBeRefused ? index : entering;
    // The neighbouring calls are added too, because a peer may be stuck one call earlier or later.
    scanner.addCalls(
        index - std::min<uint64_t>(index, 2),
        index + (inquiry != nullptr && isWitness ? kCallsAhead : 2), entering, calls);
  }
  if (inquiry != nullptr) {
    const uint64_t newest = lane.ring.newest();
    scanner.addCalls(newest, newest, entering, calls);
    for (const Focus& focus : inquiry->focus) {
      if (focus.lane == state.id) {
        scanner.addCalls(
            focus, entering, isWitness || std::ssize(lane.info.globalRanks) <= kSmallWorld, calls);
      }
      if (focus.lane == state.id && isWitness && inquiry->depth >= Depth::Stacks &&
          state.siteCounts.empty()) {
        state.siteCounts = scanner.siteCountsBefore(focus.last);
        state.earlierSizes = scanner.sizesBefore(focus.last);
      }
    }
  }
  for (auto& [slot, call] : calls) {
    state.calls.push_back(std::move(call));
  }
  if (lane.transfers.isUsed()) {
    state.sequences = lane.transfers.sequences(inquiry != nullptr ? SIZE_MAX : 32);
  }
  return state;
}

void Sampler::addSites(Snapshot& snapshot, const Inquiry& inquiry, bool isWitness) const {
  std::set<SiteId> whole;
  std::set<SiteId> brief;
  for (const Wait& wait : snapshot.waits) {
    whole.insert(wait.call.site);
  }
  for (const LaneState& lane : snapshot.lanes) {
    const auto isOnIt = [&](const Focus& focus) { return focus.lane == lane.id; };
    if (!isWitness && std::ranges::none_of(inquiry.focus, isOnIt)) {
      continue;
    }
    for (const Call& call : lane.calls) {
      const auto endsAtIt = [&](const Focus& each) {
        return isOnIt(each) && each.last == call.slot;
      };
      (std::ranges::any_of(inquiry.focus, endsAtIt) ? whole : brief).insert(call.site);
    }
    for (const SiteCount& count : lane.siteCounts) {
      brief.insert(count.site);
    }
    for (const TransferSequence& sequence : lane.sequences) {
      brief.insert({sequence.last.site, sequence.droppedSite});
    }
  }
  for (const FormedGroup& group : isWitness ? snapshot.formed : std::vector<FormedGroup>{}) {
    brief.insert(group.site);
  }
  if (isWitness) {
    snapshot.loaders = recorder_.journal.loaders();
  }
  for (const LoaderPasses& passes : snapshot.loaders) {
    brief.insert(passes.site);
  }
  brief.insert(whole.begin(), whole.end());
  for (const SiteId site : brief) {
    const Stack stack = recorder_.sites.stack(site);
    snapshot.sites.push_back({site, isWitness && whole.contains(site) ? stack : shortened(stack)});
  }
}

void Sampler::addRankContext(Snapshot& snapshot, bool isWitness) const {
  RankContext& rankContext = snapshot.rankContext.edit() =
      recorder_.journal.read(recorder_.callsMade());
  if (!isWitness) {
    rankContext.progress.paces.clear();
    rankContext.frames.clear();
    std::erase_if(rankContext.exceptions, [](auto& each) { return each.fate == Fate::Caught; });
    rankContext.exceptions.resize(std::min<size_t>(rankContext.exceptions.size(), 1));
  }
  for (SeenException& each : rankContext.exceptions) {
    each.stack = shortened(each.stack);
  }
  std::set<SubjectId> subjects;
  for (const Wait& wait : snapshot.waits) {
    subjects.insert(wait.call.subject);
  }
  for (const LaneState& lane : snapshot.lanes) {
    for (const Call& call : lane.calls) {
      subjects.insert(call.subject);
    }
    for (const TransferSequence& sequence : lane.sequences) {
      subjects.insert(sequence.last.done ? 0 : sequence.last.subject);
    }
  }
  subjects.erase(0);
  for (const SubjectId subject : subjects) {
    rankContext.subjects.push_back({subject, recorder_.journal.nameOf(subject)});
  }
}

bool Sampler::belongsIn(WorldId world, const Wait& wait, bool wasAsked) const {
  if (wait.world == world || wait.isOwnAffair()) {
    return wasAsked || isWorthReporting(wait);
  }
  const bool mayHoldUp = wait.hold != Hold::None ||
                         (wait.isCall() && scannerOf({wait.id})->lane->has(Trait::OrderedByStream));
  return mayHoldUp && (wasAsked || wait.age >= kSettleTime);
}

Snapshot Sampler::snapshot(const Inquiry* inquiry, bool isWitness, WorldId world) {
  const Settings& settings = processState_.settings;
  Snapshot snapshot = static_cast<const Snapshot&>(processState_);
  snapshot.raises = settings.raises;
  snapshot.hasWebhook = settings.webhook != nullptr;
  snapshot.isHome = world == home;
  snapshot.failedWaits = recorder_.failedWaits;
  snapshot.awakeFor = awakeFor_;
  snapshot.warnAfter = settings.warnAfter;
  snapshot.rescueTime = settings.rescueTime;
  std::ranges::copy_if(waits_, std::back_inserter(snapshot.waits), [&](const Wait& wait) {
    return belongsIn(world, wait, inquiry != nullptr);
  });
  // The groups' counts are read after the waits, so they include every call of a blocked rank.
  int64_t waited = 0;
  for (const auto& scanner : scanners_) {
    if (const LaneInfo& info = scanner->lane->info; info.world != world) {
      if (std::ranges::count(snapshot.waits, info.id, &Wait::lane) > 0) {
        snapshot.lanes.push_back(scanner->state());
      }
      continue;
    }
    snapshot.lanes.push_back(describeLane(*scanner, snapshot, inquiry, isWitness));
    snapshot.closedNumbered |= snapshot.lanes.back().numbered && snapshot.lanes.back().closed;
    waited += scanner->lane->waited.nanos();
  }
  if (snapshot.isHome) {
    if (!trainingSince_ || waited < waitedBefore_) {
      trainingSince_ = waited > 0 ? std::optional(now_) : std::nullopt;
      waitedBefore_ = waited;
    }
    snapshot.awakeMicros = 1000 * static_cast<uint64_t>(now_ - trainingSince_.value_or(now_));
    snapshot.waitedMicros = static_cast<uint64_t>(waited - waitedBefore_) / 1000;
  }
  if (inquiry != nullptr && inquiry->depth >= Depth::Sites) {
    snapshot.reportDir = settings.reportDir;
    addSites(snapshot, *inquiry, isWitness);
    addRankContext(snapshot, isWitness);
  } else {
    snapshot.gpu = snapshot.otherGpu = "";
  }
  return snapshot;
}

Snapshot Sampler::lastWords(WorldId world) {
  Rank size = world == kDefaultWorld ? defaultSize : 1;
  for (const auto& scanner : scanners_) {
    size = scanner->lane->info.world == world ? sizeOf(*scanner->lane) : size;
  }
  const bool isWitness = size <= kSmallWorld || processState_.life == Life::Crashed;
  Inquiry inquiry{.depth = isWitness ? Depth::Stacks : Depth::Calls};
  for (const auto& scanner : scanners_) {
    const uint64_t issued = scanner->lane->issued();
    if (isWitness) {
      inquiry.focus.push_back(
          {scanner->lane->info.id, issued - std::min(issued, digestSpan(size)), issued + 1});
    }
  }
  return snapshot(&inquiry, isWitness, world);
}

} // namespace watchdog

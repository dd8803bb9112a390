#include "python/world.h"

#include <pybind11/stl.h>

#include <algorithm>

#include "base/text.h"
#include "deliver/hold.h"
#include "deliver/retire.h"
#include "explain/explain.h"
#include "intercept/intercept.h"
#include "python/frames.h"
#include "python/gil.h"
#include "python/runtime.h"

namespace py = pybind11;

namespace watchdog {
namespace {

// Host, port and the two halves of the token.
using Invitation = std::tuple<std::string, uint16_t, uint64_t, uint64_t>;
using Lanes = std::vector<std::shared_ptr<Lane>>;

std::optional<Invitation> openWorld(
    Rank rank, Rank worldSize, uint64_t nonce, const std::string& host, bool late) {
  const Runtime runtime = Runtime::current();
  if (!runtime) {
    return std::nullopt;
  }
  const GilReleased released;
  runtime.recorder->update([&](auto& standing) { standing.late = late; });
  const auto own = runtime.monitor->openWorld(
      {.rank = rank, .worldSize = worldSize, .nonce = nonce, .address = {host}});
  return own ? std::optional(
                   Invitation{
                       own->address.host, own->address.port, own->token.high, own->token.low})
             : std::nullopt;
}

bool follow(const std::string& host, uint16_t port, uint64_t high, uint64_t low) {
  const Runtime runtime = Runtime::current();
  const GilReleased released;
  return runtime && runtime.monitor->follow({{host, port}, {high, low}});
}

Lanes worldLanes(const Recorder& recorder) {
  Lanes lanes = recorder.lanes();
  std::erase_if(lanes, [](const auto& lane) { return lane->members.empty(); });
  return lanes;
}

// The peers hear at once, because shutting a backend down may wait for them.
void closeLanes(const Runtime& runtime, const Lanes& lanes) {
  for (const auto& lane : lanes) {
    lane->closed = true;
  }
  runtime.recorder->update([](auto&) {});
}

void closeWorld(bool destroyed) {
  if (const Runtime runtime = Runtime::current()) {
    const GilReleased released;
    const Lanes lanes = worldLanes(*runtime.recorder);
    closeLanes(runtime, lanes);
    runtime.monitor->closeWorld(destroyed ? Life::Destroyed : Life::Disabled);
    retire(lanes);
  }
}

// Returns the regions to leave once the group is shut down.
std::vector<WaitId> announceShutdown(py::handle group, bool wholeWorld) {
  std::vector<WaitId> regions;
  const Runtime runtime = Runtime::current();
  if (!runtime) {
    return regions;
  }
  const Lanes lanes = lanesOfGroup(group);
  const SiteId site = currentSite(runtime.recorder->sites);
  const GilReleased released;
  closeLanes(runtime, wholeWorld ? worldLanes(*runtime.recorder) : lanes);
  Lanes failed;
  std::copy_if(lanes.begin(), lanes.end(), std::back_inserter(failed), [](const auto& lane) {
    return lane->hasFailed();
  });
  retire(failed);
  for (const auto& lane : lanes) {
    if (!lane->hasFailed() && !lane->members.empty()) {
      regions.push_back(runtime.recorder->enter(
          {.kind = WaitKind::Destroy, .site = site, .lane = lane->info.id}));
    }
  }
  return regions;
}

// We wait for calls in flight in the backend's place. NCCL's shutdown does so too, but cannot be
// aborted safely. Gloo's destructor does so after we would have stopped watching, and only if
// nothing else holds the group, so there we wait only under the user's own timeout.
bool isDraining(py::handle group) {
  const Runtime runtime = Runtime::current();
  if (!runtime || !runtime.recorder->raises) {
    return false;
  }
  const Lanes lanes = lanesOfGroup(group);
  const GilReleased released;
  const auto threads = runtime.recorder->threads();
  return std::any_of(lanes.begin(), lanes.end(), [&](const auto& lane) {
    const auto waitsThere = [&](const auto& thread) {
      return Ticket{thread->blockedOn}.lane() == lane->info.number;
    };
    lane->refresh();
    return (lane->info.device || runtime.recorder->givenTimeout != kNever) &&
           !lane->members.empty() && !lane->hasFailed() && lane->hasPendingCalls() &&
           std::none_of(threads.begin(), threads.end(), waitsThere);
  });
}

// The verdict that has ended the wait for a group's calls. The rank would outrun its signal.
std::optional<std::string> takeFailure(py::handle group) {
  const Runtime runtime = Runtime::current();
  for (const auto& lane : runtime ? lanesOfGroup(group) : Lanes{}) {
    const auto incident = lane->collectiveFailure();
    // Whoever waits for NCCL is in scope, unlike a rank that has only left the group.
    if (incident && !incident->raised &&
        (!lane->info.device || incident == runtime.recorder->incidentInScope())) {
      const GilReleased released;
      beginRaise(*runtime.recorder, *incident, 0);
      return toJson(incident->verdict.report);
    }
  }
  return std::nullopt;
}

void noteGroupMade(const std::string& name, std::vector<Rank> members) {
  // Every report carries these, and a peer can only be stuck in one of the latest.
  constexpr size_t kMostKept = 16;
  if (const Runtime runtime = Runtime::current()) {
    FormedGroup formed{
        printable(name, 100), RankSet(std::move(members)), currentSite(runtime.recorder->sites)};
    runtime.recorder->update([&](auto& standing) {
      standing.formed.push_back(std::move(formed));
      standing.formed.erase(
          standing.formed.begin(), standing.formed.end() - static_cast<ptrdiff_t>(std::min(
                                                               standing.formed.size(), kMostKept)));
    });
  }
}

void loseSplitCount() {
  if (const Runtime runtime = Runtime::current()) {
    runtime.recorder->update([](auto& standing) { standing.countsSplits = false; });
  }
}

} // namespace

void bindWorld(py::module_& module) {
  module.def("open_world", openWorld);
  module.def("follow", follow);
  module.def("close_world", closeWorld);
  module.def("watch_group", watchGroup);
  module.def("note_group_made", noteGroupMade);
  module.def("lose_split_count", loseSplitCount);
  module.def("announce_shutdown", announceShutdown);
  module.def("is_draining", isDraining);
  module.def("take_failure", takeFailure);
}

} // namespace watchdog

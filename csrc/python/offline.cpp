// Converts the classes of watchdog/_explain/rebuilt_job.py into the core's Job.
#include "python/offline.h"

#include <pybind11/stl.h>

#include "core/base/text.h"
#include "core/causes/causes.h"
#include "core/sample/activity.h"
#include "core/wording/explain.h"
#include "core/wording/phrases.h"
#include "python/calls.h"

namespace py = pybind11;

namespace watchdog {
namespace {

template <typename Value>
Value fieldOf(py::handle object, const char* name) {
  return object.attr(name).cast<Value>();
}

// Files hold any bytes, and Python keeps those that are not UTF-8 as lone surrogates.
std::string printableFrom(py::handle text, size_t limit, TextKind kind = TextKind::Prose) {
  return printable(text.attr("encode")("utf-8", "replace").cast<std::string>(), limit, kind);
}

RankSet ranksIn(py::handle object, const char* name) {
  return RankSet(fieldOf<std::vector<Rank>>(object, name));
}

// Many ranks share each stack, so each is converted once.
class StackReader {
 public:
  const Stack& read(py::handle frames) {
    const auto [known, isNew] = stacks_.try_emplace(frames.ptr());
    for (const py::handle frame : isNew ? py::tuple(frames.cast<py::tuple>()) : py::tuple()) {
      known->second.push_back(
          {printableFrom(frame.attr("file"), 4096), printableFrom(frame.attr("function"), 200),
           fieldOf<int32_t>(frame, "line"), fieldOf<bool>(frame, "is_users"),
           printableFrom(frame.attr("text"), 160, TextKind::Source)});
    }
    return known->second;
  }

 private:
  std::unordered_map<const PyObject*, Stack> stacks_; // The job keeps each key alive.
};

Call callFrom(py::handle given) {
  const auto [slot, seq, signature, site, done] =
      given.cast<std::tuple<uint64_t, uint64_t, SignatureTuple, SiteId, bool>>();
  return {
      .slot = slot, .seq = seq, .signature = signatureFrom(signature), .site = site, .done = done};
}

Activity activityNamed(std::string_view name) {
  auto activity = static_cast<uint8_t>(Activity::Last);
  while (activity > 0 && activityName(static_cast<Activity>(activity)) != name) {
    --activity;
  }
  return static_cast<Activity>(activity);
}

LaneState groupFrom(py::handle group, LaneId id) {
  return {
      .id = id,
      .label = printableFrom(group.attr("label"), 60),
      .members = ranksIn(group, "members"),
      .traits = fieldOf<bool>(group, "is_on_device")
                    ? Traits{Trait::OrderedByStream, Trait::ComparesNothing}
                    : Traits{Trait::NoticesLostPeer},
      .met = true};
}

LaneState laneFrom(py::handle given, const std::vector<LaneState>& groups) {
  LaneState lane = groups.at(fieldOf<size_t>(given, "group"));
  lane.issued = fieldOf<uint64_t>(given, "issued");
  for (const py::handle call : given.attr("calls")) {
    lane.calls.push_back(callFrom(call));
  }
  for (const py::handle call : given.attr("last_transfers")) {
    lane.sequences.push_back({.last = callFrom(call)});
  }
  for (const py::handle counted : given.attr("site_counts")) {
    const auto [site, count, first, last] =
        counted.cast<std::tuple<SiteId, uint64_t, uint64_t, uint64_t>>();
    lane.siteCounts.push_back({site, count, first, last});
  }
  return lane;
}

Wait waitFrom(py::handle given, WaitId id, const std::vector<LaneState>& groups) {
  const auto kind = fieldOf<std::string>(given, "kind");
  const LaneState& group = groups.at(fieldOf<size_t>(given, "group"));
  Wait wait{
      .id = id,
      .kind = kind == "init_process_group" ? WaitKind::Init
              : kind == "new_group"        ? WaitKind::NewGroup
              : kind == "transfer"         ? WaitKind::Transfer
                                           : WaitKind::Collective,
      .lane = group.id,
      .call = callFrom(given.attr("call")),
      .hold = fieldOf<bool>(given, "holds") ? Hold::Likely : Hold::None,
      .started = fieldOf<bool>(given, "started"),
      .behind = fieldOf<WaitId>(given, "behind"),
      .age = kLongAgo + fieldOf<Millis>(given, "older_by_ms"),
      .counted = kLongAgo,
      .limit = 0,
      .groupTimeout = fieldOf<Millis>(given, "timed_out_after_ms")};
  if (!wait.isCall()) {
    wait.members = group.members;
  }
  return wait;
}

void addThreads(py::handle rank, StackReader& stacks, Snapshot& own) {
  for (const py::handle thread : rank.attr("threads")) {
    own.threads.push_back(
        {.name = printableFrom(thread.attr("name"), 60),
         .main = own.threads.empty(),
         .activity = activityNamed(fieldOf<std::string>(thread, "activity")),
         .stack = stacks.read(thread.attr("stack"))});
  }
  for (const py::handle worker : rank.attr("workers")) {
    own.workers.push_back(
        {.pid = fieldOf<int32_t>(worker, "pid"),
         .activity = activityNamed(fieldOf<std::string>(worker, "activity")),
         .stack = stacks.read(worker.attr("stack"))});
  }
}

Member memberFrom(py::handle rank, const std::vector<LaneState>& groups, StackReader& stacks) {
  const auto presence = fieldOf<std::string>(rank, "presence");
  Member member{
      .identity =
          {.pid = fieldOf<int32_t>(rank, "pid"), .host = printableFrom(rank.attr("host"), 100)},
      .presence = presence == "live"     ? Presence::Live
                  : presence == "dead"   ? Presence::Dead
                  : presence == "frozen" ? Presence::Silent
                                         : Presence::Unknown};
  member.death.signal = fieldOf<int32_t>(rank, "signal");
  Snapshot& own = member.snapshot;
  // The rank counts as enabled late, so that the rules do not blame it for a group its dump lacks.
  own.late = true;
  for (const py::handle lane : rank.attr("lanes")) {
    own.lanes.push_back(laneFrom(lane, groups));
  }
  for (const py::handle wait : rank.attr("waits")) {
    own.waits.push_back(waitFrom(wait, own.waits.size() + 1, groups));
  }
  for (const py::handle stack : rank.attr("sites")) {
    own.sites.push_back({static_cast<SiteId>(own.sites.size() + 1), stacks.read(stack)});
  }
  if (const py::object crash = rank.attr("crash"); !crash.is_none()) {
    own.life = Life::Crashed;
    own.crash = {
        printableFrom(crash.attr("type"), 100), printableFrom(crash.attr("text"), 600),
        stacks.read(crash.attr("stack"))};
  }
  addThreads(rank, stacks, own);
  return member;
}

Job jobFrom(py::handle given) {
  std::vector<LaneState> groups;
  for (const py::handle group : given.attr("groups")) {
    groups.push_back(groupFrom(group, groups.size() + 1));
  }
  OfflineEvidence offlineEvidence{
      ranksIn(given, "silent"), ranksIn(given, "device_stopped"), ranksIn(given, "overflowed")};
  for (const py::handle note : given.attr("notes")) {
    offlineEvidence.notes.push_back(printableFrom(note, 600));
  }
  Job job{.offlineEvidence = std::move(offlineEvidence)};
  StackReader stacks;
  const auto ranks = fieldOf<py::list>(given, "ranks");
  job.members.reserve(ranks.size());
  for (const py::handle rank : ranks) {
    Identity& identity = job.members.emplace_back(memberFrom(rank, groups, stacks)).identity;
    identity.rank = job.size() - 1;
    identity.worldSize = static_cast<Rank>(ranks.size());
  }
  return job;
}

// Returns the report as JSON, and whether the rules found anything wrong.
std::pair<std::string, bool> explainOffline(py::handle given) {
  const Job job = jobFrom(given);
  const Finding finding = diagnoseOffline(job);
  return {toJson(explain(job, finding)), finding.variant != Variant::NothingWrong};
}

} // namespace

void bindOffline(py::module_& module) {
  module.def("explain_offline", explainOffline);
  py::enum_<Activity>(module, "Activity")
      .value("ASLEEP", Activity::Asleep)
      .value("ON_LOCK", Activity::OnLock)
      .def_property_readonly("words", activityName);
  module.def("activity_of", [](int pid) { return activityAt(cat("/proc/", pid, "/task/", pid)); });
}

} // namespace watchdog

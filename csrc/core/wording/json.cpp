// This file writes docs/report-format.md's JSON. An object's keys are its WATCHDOG_FIELDS.
#include <algorithm>
#include <cmath>
#include <map>

#include "core/wording/explain.h"
#include "core/wording/phrases.h"
#include "core/wording/rank_summaries.h"
#include "core/wording/timed_steps.h"

namespace watchdog {
namespace {

constexpr int kSchema = 1;

// Json is a value that is already encoded.
struct Json {
  std::string text;
};
using JsonMembers = std::vector<std::pair<std::string, Json>>;
using Keys = std::initializer_list<std::string_view>;

template <typename Value>
Json encode(const Value& value);

Json quoted(std::string_view text) {
  std::string json = "\"";
  for (const std::string_view line : split(text, '\n')) {
    json += line.data() == text.data() ? "" : "\\n";
    for (const char letter : clipped(line, line.size())) {
      json += letter == '"' || letter == '\\' ? "\\" : "";
      json += letter;
    }
  }
  return {json + '"'};
}

// Our structs hold "" or 0 for an unknown value, where the JSON has null.
Json orNull(const Json& json) {
  return json.text == "\"\"" || json.text == "0" ? Json{"null"} : json;
}

// printf would not do here, because its decimal point follows the job's locale.
Json fraction(double share) {
  const auto thousandths = std::lround(share * 1000);
  return {cat(thousandths / 1000, '.', cat(1000 + (thousandths % 1000)).substr(1))};
}

Json object(const JsonMembers& members) {
  std::string json = "{";
  for (const auto& [key, value] : members) {
    json += cat(json.size() > 1 ? ",\"" : "\"", key, "\":", value.text);
  }
  return {json + '}'};
}

template <typename Struct>
JsonMembers fieldsOf(const Struct& value, Keys nullable = {}, Keys omitted = {}) {
  JsonMembers members;
  forEachField(value, [&](const std::string& key, const auto& field) {
    if (std::ranges::count(omitted, key) == 0) {
      const Json json = encode(field);
      members.emplace_back(key, std::ranges::count(nullable, key) > 0 ? orNull(json) : json);
    }
  });
  return members;
}

auto& memberOf(JsonMembers& members, std::string_view key) {
  return *std::ranges::find(members, key, &JsonMembers::value_type::first);
}

std::string_view enumName(Cause cause) {
  return textsOf(cause).name;
}
std::string_view enumName(Activity activity) {
  return activityName(activity);
}
std::string_view enumName(RankState state) {
  return stateName(state);
}
std::string_view enumName(SlowCause cause) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"dataloader", "garbage_collection", "compilation", "cpu", "gpu", "code"});
  return kNames.at(static_cast<size_t>(cause));
}
std::string_view enumName(Fate fate) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"handling", "killed_thread", "in_future", "caught", "caught"});
  return kNames.at(static_cast<size_t>(fate));
}
std::string_view enumName(Severity severity) {
  constexpr auto kNames = std::to_array<std::string_view>({"note", "disruption", "fault"});
  return kNames.at(static_cast<size_t>(severity));
}
std::string_view enumName(NextStep step) {
  constexpr auto kNames = std::to_array<std::string_view>({"", "fix_code", "restart", "drain"});
  return kNames.at(static_cast<size_t>(step));
}

// These overloads say how the object of a struct differs from its plain list of fields.
template <typename Struct>
JsonMembers membersOf(const Struct& value) {
  return fieldsOf(value);
}
JsonMembers membersOf(const Frame& frame) {
  return fieldsOf(frame, {"text"});
}
JsonMembers membersOf(const Step& step) {
  return fieldsOf(step, {"site", "frame"});
}
JsonMembers membersOf(const ThreadState& thread) {
  return fieldsOf(thread, {"name", "activity"}, {"id", "may_call"});
}
JsonMembers membersOf(const WorkerState& worker) {
  JsonMembers members = fieldsOf(worker, {"activity"});
  for (auto& [key, value] : members) {
    value = value.text == "-1" ? Json{"null"} : value;
  }
  return members;
}
JsonMembers membersOf(const Awaited& awaited) {
  return fieldsOf(awaited, {"shares", "pid", "activity"});
}
JsonMembers membersOf(const TimedStep& step) {
  JsonMembers members = fieldsOf(step, {"site"});
  for (auto& [key, value] : members) {
    const bool isNone = value.text == cat(key == "waited_for" ? kNoRank : kNotYet);
    value = isNone ? Json{"null"} : value;
  }
  return members;
}
JsonMembers membersOf(const Slowdown& slowdown) {
  JsonMembers members = fieldsOf(slowdown, {}, {"is_in_worker", "is_shared_work"});
  memberOf(members, "permille") = {"share", fraction(slowdown.permille / 1000.0)};
  const bool hasLine = !slowdown.stack.empty() && slowdown.stack.front().line != 0;
  members.emplace_back("place", orNull(encode(hasLine ? placeOf(slowdown.stack.front()) : "")));
  return members;
}
JsonMembers membersOf(const HostEvidence& evidence) {
  return fieldsOf(evidence, {"host", "device"});
}
JsonMembers membersOf(const Progress& progress) {
  return fieldsOf(progress, {}, {"paces"});
}
JsonMembers membersOf(const SeenException& seen) {
  return fieldsOf(seen, {"thread"}, {"calls_before", "calls_since", "batch"});
}
JsonMembers membersOf(const RankSummary& summary) {
  return fieldsOf(summary, {"group", "seq", "op", "thread", "host", "pid"});
}

template <typename Value>
Json encode(const Value& value) {
  if constexpr (std::is_same_v<Value, Json>) {
    return value;
  } else if constexpr (std::is_same_v<Value, bool>) {
    return {value ? "true" : "false"};
  } else if constexpr (std::is_integral_v<Value>) {
    return {cat(value)};
  } else if constexpr (std::is_enum_v<Value>) {
    return quoted(enumName(value));
  } else if constexpr (std::is_convertible_v<Value, std::string_view>) {
    return quoted(std::string_view(value));
  } else if constexpr (std::is_same_v<Value, RankSet>) {
    return encode(value.list());
  } else if constexpr (std::ranges::range<Value>) {
    std::string json = "[";
    for (const auto& item : value) {
      json += json.size() > 1 ? "," : "";
      json += encode(item).text;
    }
    return {json + ']'};
  } else {
    return object(membersOf(value));
  }
}

Json suspectProcessesOf(const Report& report, const Json& world) {
  std::map<Rank, std::pair<std::string_view, int32_t>> known;
  for (const ProcessesOnHost& each : report.suspectProcesses) {
    const std::vector<Rank> ranks = each.ranks.list();
    for (size_t at = 0; at < std::min(ranks.size(), each.pids.size()); ++at) {
      known[ranks[at]] = {each.host, each.pids[at]};
    }
  }
  std::vector<Json> processes;
  for (const Rank rank : report.suspects.list()) {
    const auto& [host, pid] = known[rank];
    processes.push_back(object(
        {{"world", world},
         {"rank", encode(rank)},
         {"host", orNull(encode(host))},
         {"pid", orNull(encode(pid))}}));
  }
  return encode(processes);
}

// Encodes the summaries as "parties", and an entry for each rank that points to its party.
// `detailsOf(rank, summary)` gives the other members of that entry.
template <typename Details>
Json withRanks(
    JsonMembers members, const std::vector<RankSummary>& summaries, const Details& detailsOf) {
  std::multimap<Rank, size_t> parties;
  for (size_t at = 0; at < summaries.size(); ++at) {
    for (const Rank rank : summaries[at].ranks.list()) {
      parties.emplace(rank, at);
    }
  }
  std::vector<Json> ranks;
  for (const auto& [rank, at] : parties) {
    JsonMembers entry = detailsOf(rank, summaries[at]);
    entry.insert(entry.begin(), {{"rank", encode(rank)}, {"state", encode(summaries[at].state)}});
    entry.emplace_back("party", encode(at));
    ranks.push_back(object(entry));
  }
  members.insert(members.begin(), {"schema", encode(kSchema)});
  members.insert(members.end(), {{"ranks", encode(ranks)}, {"parties", encode(summaries)}});
  return object(members);
}

Json stragglerOf(const std::vector<Slowdown>& slowdowns) {
  const Slowdown* own = findFirst(slowdowns, [](auto& each) { return each.ranks.size() == 1; });
  return own == nullptr ? Json{"null"}
                        : object(
                              {{"rank", encode(own->ranks.lowest())},
                               {"share", fraction(own->permille / 1000.0)}});
}

Json timelinesOf(const Job& job) {
  std::vector<Json> timelines;
  for (const auto& [rank, steps] : timedStepsOf(job)) {
    timelines.push_back(object({{"rank", encode(rank)}, {"calls", encode(steps)}}));
  }
  return encode(timelines);
}

} // namespace

std::string toJson(const Report& report) {
  JsonMembers members = fieldsOf(
      report, {"job_id", "group", "seq", "op", "diverged_at", "path", "next_step"},
      {"incident", "summaries"});
  const Json world = encode(report.world.empty() ? "default" : report.world);
  memberOf(members, "unix_time").first = "time";
  memberOf(members, "world").second = world;
  if (!report.slowdowns.empty()) {
    memberOf(members, "cause").second = encode("slow");
  }
  memberOf(members, "suspect_processes").second = suspectProcessesOf(report, world);
  const auto detailsOf = [](Rank /*rank*/, const RankSummary& summary) {
    return JsonMembers{{"seq", orNull(encode(summary.seq))}, {"op", orNull(encode(summary.op))}};
  };
  return withRanks(members, report.summaries, detailsOf).text;
}

std::string eventJson(std::string_view event, const std::string& text, const Report& report) {
  return object({{"event", encode(event)}, {"text", encode(text)}, {"report", {toJson(report)}}})
      .text;
}

std::string launcherErrorJson(const Report& report) {
  const Json text =
      encode(cat("watchdog.", textsOf(report.cause).errorClass, ": ", report.message));
  const Json extra = object({{"py_callstack", text}, {"timestamp", encode(cat(report.unixTime))}});
  return object({{"message", object({{"message", text}, {"extraInfo", extra}})}}).text;
}

std::string statusJson(
    const Job& job,
    const std::string& warning,
    const std::vector<Slowdown>& slowdowns,
    const WaitMeter& waits,
    bool withTimelines) {
  const Json null{"null"};
  const auto detailsOf = [&](Rank rank, const RankSummary& /*summary*/) {
    const Member& member = job[rank];
    const auto share = waits.shareOf(job, rank);
    uint64_t collectives = 0;
    for (const LaneState& lane : member.snapshot.lanes) {
      collectives += lane.issued;
    }
    return JsonMembers{
        {"host", orNull(encode(member.identity.host))},
        {"pid", orNull(encode(member.identity.pid))},
        {"collectives",
         member.snapshot.lanes.empty() && !member.isActive() ? null : encode(collectives)},
        {"wait_share", share ? fraction(*share) : null}};
  };
  JsonMembers members{
      {"warning", orNull(encode(warning))},
      {"slowdowns", encode(slowdowns)},
      {"straggler", stragglerOf(slowdowns)}};
  if (withTimelines) {
    members.emplace_back("timelines", timelinesOf(job));
  }
  return withRanks(members, summarizeJob(job), detailsOf).text;
}

} // namespace watchdog

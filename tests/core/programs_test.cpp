// WATCHDOG_PROGRAMS sets how many programs run, and prints a table of the outcomes.
// WATCHDOG_FIRST_PROGRAM sets the first seed, to run one that failed again.
#include <catch2/catch.hpp>
#include <cstdlib>

#include "programs/judge.h"

namespace watchdog::programs {
namespace {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr uint64_t kShortRun = 400;
#else
constexpr uint64_t kShortRun = 4000;
#endif

uint64_t numberFromEnvironment(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : otherwise;
}

// A quarter of the programs are correct.
Fault faultOf(uint64_t seed) {
  const uint64_t turn = seed % 20;
  return turn < kFaultNames.size() ? static_cast<Fault>(turn) : Fault::None;
}

Limits limitsFor(const Model& model, Dice& dice) {
  Limits limits{.isTorchs = dice.oneIn(2), .warnAfter = dice.oneIn(4) ? 500 : 30'000};
  limits.longestLag = 400;
  if (model.program.fault == Fault::None) {
    // As tight as can be, and with answers so late that ranks pass for silent.
    limits.longestLag = dice.oneIn(4) ? 2500 : 400;
    limits.timeout = 1;
    for (const Part& part : model.parts) {
      limits.timeout = std::max(limits.timeout, part.endsAt - part.issuedAt + 1);
    }
  } else {
    const bool isTight = needsTimeout(model.program.fault) && limits.warnAfter > kProofTime;
    limits.timeout = model.settledAt() + (isTight ? 2000 : kProofTime);
  }
  return limits;
}

std::string describe(const Model& model) {
  const auto time = [](Millis at) { return at == kNever ? "never" : cat(at); };
  const Program& program = model.program;
  std::string text =
      cat("culprit ", program.culprit, ", device ", program.device, ", eager ", program.eager,
          ", silent ", program.silent, ", errors ", program.errors, '\n');
  for (Rank rank = 0; rank < program.size(); ++rank) {
    const Process& process = model.processes[rank];
    text += cat("rank ", rank, " ends ", time(process.endedAt), '\n');
    for (const Part& part : model.parts) {
      const Gathering& gathering = model.gatherings[part.gathering];
      const auto isOpen = [&](int at) { return !model.parts[at].done; };
      const bool wentWell = gathering.parts.size() == gathering.members.size() &&
                            !model.isConflict(gathering) &&
                            std::none_of(gathering.parts.begin(), gathering.parts.end(), isOpen);
      if (part.rank == rank && !wentWell) {
        text +=
            cat("  line ", part.call.line, " group ", labelOf(part.call.group), " #", gathering.seq,
                ' ', part.call.signature.describe(), " tag ", part.call.tag, ": issued ",
                part.issuedAt, ", started ", time(part.startedAt), ", ends ", time(part.endsAt),
                &part - model.parts.data() == process.blockedOn ? ", blocks\n" : "\n");
      }
    }
  }
  return text;
}

} // namespace

TEST_CASE("Random programs get the verdict that their model calls for", "[programs]") {
  const uint64_t count = numberFromEnvironment("WATCHDOG_PROGRAMS", kShortRun);
  const uint64_t first = numberFromEnvironment("WATCHDOG_FIRST_PROGRAM", 0);
  std::deque<Machine> machines;
  std::map<std::string, size_t> tally;
  size_t wrong = 0;
  for (uint64_t seed = first; seed < first + count; ++seed) {
    Dice dice(mix(seed, 1));
    const Program program = Generator(seed, faultOf(seed)).generate();
    const Model model(program, seed);
    const Limits limits = limitsFor(model, dice);
    const bool ends = std::all_of(
        model.processes.begin(), model.processes.end(),
        [](const Process& each) { return each.isGone(); });
    const Millis horizon = model.settledAt() + (ends ? 1000 : limits.timeout + kProofTime);
    const Outcome outcome = Replay(model, machines, limits, mix(seed, 2)).runUntil(horizon);

    const std::string objection = Judge(model, limits, outcome).objection();
    wrong += objection.empty() ? 0 : 1;
    const std::string_view fault = kFaultNames.at(static_cast<size_t>(program.fault));
    const auto& verdict = outcome.verdict;
    const size_t alike = ++tally[cat(
        fault, ": ", verdict ? textsOf(verdict->report.cause).name : "no verdict",
        objection.empty() ? "" : cat(", WRONG: ", objection))];
    if (!objection.empty() && alike <= 4) {
      FAIL_CHECK(
          cat("program ", seed, ", ", fault, ": ", objection, '\n',
              count == 1 ? cat(describe(model), "timeout ", limits.timeout, ", asked at ",
                               outcome.askedAt, ", judged at ", outcome.at, '\n',
                               verdict ? cat("scope: ", verdict->scope.describe(), '\n',
                                             verdict->report.message)
                                       : "")
                         : ""));
    }
  }
  CHECK(wrong == 0);
  if (count != kShortRun) {
    std::string table;
    for (const auto& [outcome, programs] : tally) {
      table += cat(programs, '\t', outcome, '\n');
    }
    WARN(table);
  }
}

} // namespace watchdog::programs

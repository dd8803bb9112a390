// `bench_scale RANKS` prints what a large job costs its coordinator, as one JSON object.
//
// This process is rank 0, with the real channel, diagnosis and wording. The other ranks are
// simulated in child processes, and connect over loopback. There a send also pays for the
// receiver's half of TCP, so the CPU times err on the high side.
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <charconv>
#include <csignal>
#include <span>

#include "core/causes/causes.h"
#include "core/channel/channel.h"
#include "core/wording/explain.h"
#include "simulated_rank.h"

namespace watchdog::simulation {
namespace {

constexpr const char* kLoopback = "127.0.0.1";
constexpr Rank kProcesses = 4;
// Each process connects at most this many ranks at once, to stay within the listener's backlog.
constexpr Rank kMostJoining = 256;
constexpr Rank kSpareDescriptors = 2048;
constexpr Millis kPatience = 300'000;

// The state of a run, in memory that the coordinator and the simulating processes share.
struct Board {
  const Millis start = steadyMillis();
  std::atomic<Millis> faultAt{kNever};
  std::atomic<Rank> joined{0};
  std::atomic<Rank> released{0};

  Millis now() const {
    return steadyMillis() - start;
  }
};

Rank ranksPerLink(Rank worldSize) {
  return usesHubs(worldSize) ? Script::kTensor : 1;
}

double cpuSeconds() {
  return static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

// Answers a message from the coordinator as a real rank's monitor would.
template <typename Send>
void respond(SimulatedRank& rank, const Message& message, Board& board, const Send& send) {
  if (std::holds_alternative<Welcome>(message)) {
    ++board.joined;
    send(rank.report(board.now(), board.faultAt));
  } else if (const auto* inquiry = std::get_if<Inquiry>(&message)) {
    send(rank.report(board.now(), board.faultAt, inquiry));
  } else if (const auto* verdict = std::get_if<Verdict>(&message)) {
    rank.onVerdict(*verdict);
    send(VerdictStep{StepKind::Ready, verdict->id});
  } else if (
      const auto* step = std::get_if<VerdictStep>(&message);
      step != nullptr && step->kind == StepKind::Release) {
    ++board.released;
  }
}

// Simulates the ranks behind one connection: a single rank, or a hub and the others of its host.
// Each rank encodes and decodes its own messages, but within a host these cross no socket.
class Follower {
 public:
  Follower(const Script& script, Rank first, EventLoop& loop, uint64_t tag, Address own)
      : uplink(loop, tag, identityOf(script, first, own)),
        script_(script),
        first_(first),
        own_(std::move(own)) {
    const Rank step = ranksPerLink(script.worldSize);
    for (end = first; end < ((first / step) + 1) * step; ++end) {
      ranks_.emplace_back(script, end);
    }
  }

  void onMessage(const Message& message, Board& board) {
    if (const auto* bundle = std::get_if<Bundle>(&message)) {
      unpack(*bundle, [&](HubMember member, std::string_view body) {
        answer(member, decode(body).value_or(Receipt{}), board);
      });
    } else {
      answer(kHubItself, message, board);
    }
    for (size_t at = 1; at < ranks_.size() && std::holds_alternative<Welcome>(message); ++at) {
      send(at, Hello{.identity = identityOf(script_, first_ + static_cast<Rank>(at), own_)});
    }
    flush();
  }

  void reportIfDue(Millis now, Millis faultAt) {
    for (size_t at = 0; at < ranks_.size() && !isSearching(); ++at) {
      if (ranks_[at].isDue(now, faultAt)) {
        send(at, ranks_[at].report(now, faultAt));
      }
    }
    flush();
  }

  bool isSearching() const {
    return uplink.state() == Uplink::State::Searching;
  }

  Uplink uplink;
  Rank end = 0; // This is one past the last rank behind the connection.

 private:
  void answer(HubMember member, const Message& message, Board& board) {
    respond(ranks_.at(member), message, board, [&](const Message& reply) { send(member, reply); });
  }
  void send(HubMember member, const Message& message) {
    if (member == kHubItself) {
      uplink.send(encode(message));
    } else {
      upward_.add(member, encode(message));
    }
  }
  void flush() {
    for (const Packet& packet : upward_.take()) {
      uplink.send(packet);
    }
  }

  const Script& script_;
  Rank first_;
  Address own_;
  std::vector<SimulatedRank> ranks_;
  Bundler upward_;
};

// Simulates the ranks from `first` to before `end`, until this child process is killed.
[[noreturn]] void simulate(
    const Script& script, Rank first, Rank end, const Channel& coordinator, Board& board) {
  const auto loop = Network::real().makeLoop();
  Address own{.host = kLoopback};
  // The coordinator may connect to a rank's port, to see whether it is alive.
  const auto listener = Network::real().listen(own);
  std::deque<Follower> followers;
  Millis sweptAt = board.now();
  for (size_t oldestJoining = 0, swept = 0;;) {
    while (oldestJoining < followers.size() && !followers[oldestJoining].isSearching()) {
      ++oldestJoining;
    }
    while (first < end && followers.size() < oldestJoining + kMostJoining) {
      Follower& follower = followers.emplace_back(script, first, *loop, followers.size(), own);
      first = follower.end;
      follower.uplink.dial(coordinator.self().address, coordinator.token(), board.now());
      follower.uplink.tick(board.now());
    }
    for (const uint64_t tag : loop->wait(5)) {
      Follower& follower = followers[tag];
      follower.uplink.serve(
          board.now(), [&](const Message& message) { follower.onMessage(message, board); });
      follower.uplink.tick(board.now());
    }
    // Only a few ranks report in each turn, so that reports trickle in as from separate hosts.
    const Millis now = board.now();
    const Millis passed = std::min(now - std::exchange(sweptAt, now), kTick);
    for (size_t turn = 0; turn < ((followers.size() * passed) + kTick - 1) / kTick; ++turn) {
      followers[++swept % followers.size()].reportIfDue(now, board.faultAt);
    }
  }
}

struct Children {
  std::vector<pid_t> pids;

  Children() = default;
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;
  ~Children() {
    for (const pid_t pid : pids) {
      kill(pid, SIGKILL);
      waitpid(pid, nullptr, 0);
    }
  }
};

// Runs one job, from its start to the verdict on its fault.
class Run {
 public:
  explicit Run(const Script& script)
      : script_(script),
        board_(shareBoard()),
        own_(script, 0),
        channel_(*loop_, identityOf(script, 0, {kLoopback}), [this](const Message& message) {
          onMessage(message);
        }) {
    channel_.tick(board_.now());
    const pid_t parent = getpid();
    const Rank share = script.worldSize / kProcesses;
    for (Rank first = 0; first < script.worldSize; first += share) {
      const pid_t child = fork();
      if (child < 0) {
        throw std::system_error(errno, std::generic_category(), "fork");
      }
      if (child == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent) {
        simulate(script_, std::max(first, 1), first + share, channel_, board_);
      }
      if (child == 0) {
        _exit(1);
      }
      children_.pids.push_back(child);
    }
  }
  ~Run() {
    for (const pid_t child : children_.pids) {
      kill(child, SIGSTOP); // Running ranks would look for a new coordinator.
    }
    munmap(&board_, sizeof(Board));
  }
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  double join() {
    return cpuUntil("all ranks to join", [&] { return board_.joined >= script_.worldSize; });
  }

  size_t connections() const {
    return channel_.connections();
  }

  // Returns the coordinator's share of a core in a healthy job, over whole heartbeat periods.
  double steadyShare() {
    const Millis period = 2 * heartbeatOf(script_.worldSize);
    const Millis window = period * ((4000 + period - 1) / period);
    cpuUntilTime(board_.now() + (period / 4));
    return cpuUntilTime(board_.now() + window) * 1000 / static_cast<double>(window);
  }

  // Starts the fault, and measures until the last rank may raise. Returns the figures as JSON.
  std::string measureFault() {
    const Millis faultAt = ((board_.now() / Script::kStep) + 2) * Script::kStep;
    board_.faultAt = faultAt;
    cpuUntilTime(faultAt);
    if (inquiries_ > 0 || report_) {
      throw std::runtime_error("the healthy job came under suspicion");
    }
    const double cpu = cpuUntil(
        "a verdict to release every rank", [&] { return board_.released >= script_.worldSize; });
    return script_.judge(report_.value_or(Report{}), cpu, board_.now() - faultAt, inquiries_);
  }

 private:
  static Board& shareBoard() {
    void* memory =
        mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
      throw std::bad_alloc();
    }
    return *new (memory) Board;
  }

  void onMessage(const Message& message) {
    inquiries_ += std::holds_alternative<Inquiry>(message) ? 1 : 0;
    if (const auto* verdict = std::get_if<Verdict>(&message); verdict != nullptr && !report_) {
      report_ = verdict->report;
    }
    respond(own_, message, board_, [&](Message reply) { channel_.report(std::move(reply)); });
  }

  // Drives the coordinator as the monitor does until `done`, and returns the CPU seconds used.
  double cpuUntil(const char* what, const std::function<bool()>& done) {
    const double before = cpuSeconds();
    for (const Millis deadline = board_.now() + kPatience; !done();) {
      const auto tags = loop_->wait(channel_.isBusy() ? kBusyTick : kTick);
      const Millis now = board_.now();
      if (now > deadline) {
        throw std::runtime_error(cat("waited ", duration(kPatience), " for ", what));
      }
      for (const uint64_t tag : tags) {
        channel_.serve(tag, now);
      }
      if (own_.isDue(now, board_.faultAt)) {
        channel_.report(own_.report(now, board_.faultAt));
      }
      channel_.tick(now);
    }
    return cpuSeconds() - before;
  }
  double cpuUntilTime(Millis end) {
    return cpuUntil("time to pass", [&] { return board_.now() >= end; });
  }

  const Script script_;
  Board& board_;
  SimulatedRank own_;
  const std::unique_ptr<EventLoop> loop_ = Network::real().makeLoop();
  // The channel closes first, so that the ranks' ports are free for the next run.
  Children children_;
  Channel channel_;
  int inquiries_ = 0;
  std::optional<Report> report_;
};

// Runs all measurements, and returns them as members of a JSON object, each after a comma.
std::string measure(Rank ranks) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const Rank needed = (ranks / ranksPerLink(ranks)) + kSpareDescriptors;
  if (limit.rlim_max < static_cast<rlim_t>(needed)) {
    throw std::runtime_error(
        cat(ranks, " ranks need a hard limit of ", needed, " open files (ulimit -Hn), and it is ",
            limit.rlim_max));
  }
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);

  std::string json;
  {
    Run run({ranks, Fault::Mismatch});
    json += cat(R"(, "join_cpu_s": )", std::to_string(run.join()));
    json += cat(R"(, "connections": )", run.connections());
    json += cat(R"(, "steady_cpu_share": )", std::to_string(run.steadyShare()));
    json += cat(R"(, "mismatch": )", run.measureFault());
  }
  Run run({ranks, Fault::Stall});
  run.join();
  json += cat(R"(, "stall": )", run.measureFault());
  return json;
}

int runProgram(std::span<char*> arguments) {
  const std::string_view text = arguments.size() == 2 ? arguments[1] : "";
  Rank ranks = 0;
  if (std::from_chars(text.begin(), text.end(), ranks).ptr != text.end() ||
      ranks < 3 * Script::kReplica || ranks > kMaxRanks || ranks % Script::kReplica != 0) {
    std::cerr << "usage: " << arguments[0] << " RANKS (a multiple of 64, from 192)\n";
    return 2;
  }
  try {
    const std::string figures = measure(ranks);
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    std::cout << R"({"ranks": )" << ranks << R"(, "simulated": true)" << figures
              << R"(, "peak_rss_mb": )" << usage.ru_maxrss / 1024 << "}\n";
  } catch (const std::exception& error) {
    std::cerr << arguments[0] << ": " << error.what() << '\n';
    return 1;
  }
  return 0;
}

} // namespace
} // namespace watchdog::simulation

int main(int argc, char** argv) {
  return watchdog::simulation::runProgram({argv, static_cast<size_t>(argc)});
}

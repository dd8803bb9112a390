#pragma once

#include <algorithm>
#include <deque>

#include "core/base/detached.h"
#include "core/base/process.h"
#include "core/channel/channel.h"
#include "simulation/process.h"

// Real channels without their monitors, on one thread and on a clock that only the test moves.
namespace watchdog::channel_rig {

using Indexes = std::vector<size_t>;

constexpr LaneId kLane = 7;
constexpr Millis kStep = 50;

// Each rank seems to be on a host of its own, so that only the network can tell whether it lives.
inline Identity identityOf(Rank rank, Rank worldSize) {
  return {
      .rank = rank,
      .worldSize = worldSize,
      .nonce = randomNumber(),
      .pidSpace = randomNumber(),
      .address = {.host = "127.0.0.1"}};
}

// A rank that reports whatever the test puts in its snapshot.
class Node {
 public:
  Node(Network& network, Rank rank, Rank worldSize, const std::string& host)
      : loop_(network.makeLoop()) {
    Identity identity = identityOf(rank, worldSize);
    identity.host = host;
    snapshot.lanes = {{.id = kLane, .label = "default", .members = RankSet::upTo(worldSize)}};
    channel.emplace(*loop_, identity, [this](Message message) { onMessage(std::move(message)); });
  }

  // Returns whether anything arrived.
  bool turn(Millis now) {
    if (frozen || !channel) {
      return false;
    }
    now_ = now;
    const auto tags = loop_->wait(0);
    for (const uint64_t tag : tags) {
      channel->serve(tag, now);
    }
    if (now - reportedAt_ >= heartbeatOf(channel->self().worldSize)) {
      report();
    }
    channel->tick(now);
    return !tags.empty();
  }

  void report(uint64_t inquiry = 0) {
    reportedAt_ = now_;
    for (Wait& wait : snapshot.waits) {
      wait.age = wait.counted = now_ - blockedAt_;
    }
    channel->report(Status{.inquiry = inquiry, .snapshot = snapshot});
  }

  void complete(Op op) {
    LaneState& lane = snapshot.lanes[0];
    ++lane.issued;
    lane.calls = {{.slot = lane.issued, .seq = lane.issued, .signature = {.op = op}, .done = true}};
    snapshot.waits.clear();
  }
  void blockIn(Op op, Millis limit = kNever) {
    complete(op);
    Call& call = snapshot.lanes[0].calls.edit()[0];
    call.done = false;
    snapshot.waits = {
        {.id = call.slot, .lane = kLane, .call = call, .hold = Hold::Certain, .limit = limit}};
    blockedAt_ = now_;
  }

  std::optional<Channel>& operator->() {
    return channel;
  }

 private:
  void onMessage(Message message) {
    if (std::holds_alternative<Welcome>(message)) {
      ++welcomes;
      report();
    } else if (const auto* inquiry = std::get_if<Inquiry>(&message)) {
      ++inquiries;
      report(inquiry->id);
    } else if (const auto* given = std::get_if<Verdict>(&message)) {
      verdict = *given;
      snapshot.waits.clear();
      snapshot.lanes[0].failed = true;
      channel->report(VerdictStep{StepKind::Ready, given->id});
      report();
    } else if (
        const auto* step = std::get_if<VerdictStep>(&message);
        step != nullptr && step->kind == StepKind::Release) {
      released = verdict && verdict->id == step->verdict;
    } else if (
        const auto* notice = std::get_if<Notice>(&message); notice != nullptr && notice->posts) {
      posted.push_back(notice->event);
    }
  }

  const std::unique_ptr<EventLoop> loop_;
  Millis now_ = 0;
  Millis reportedAt_ = 0;
  Millis blockedAt_ = 0;

 public:
  std::optional<Channel> channel; // resetting it closes and refuses all connections
  Snapshot snapshot;
  bool frozen = false;
  int welcomes = 0;
  int inquiries = 0;
  std::optional<Verdict> verdict;
  bool released = false;
  std::vector<Event> posted;
};

// A connection that says only what the test tells it to.
class Client {
 public:
  explicit Client(const Address& address) : link(*loop_, 0, address) {}

  void sendBytes(std::string bytes) {
    link.send(std::make_shared<const std::string>(std::move(bytes)));
  }
  bool turn() {
    const bool ready = !link.isDown() && !loop_->wait(0).empty();
    if (ready) {
      link.serve([&](Message message) { heard.push_back(std::move(message)); });
    }
    return ready;
  }
  std::optional<Welcome> welcome() const {
    return heard.empty() ? std::nullopt : std::optional(std::get<Welcome>(heard.front()));
  }

 private:
  const std::unique_ptr<EventLoop> loop_ = Network::real().makeLoop();

 public:
  Link link;
  std::vector<Message> heard;
};

// The channels use the simulated network, unless the test is about TCP and asks for loopback.
class Rig {
 public:
  explicit Rig(bool usesTcp = false) : network(usesTcp ? Network::real() : kernel_) {}

  Node& add(Rank rank, Rank worldSize, const std::string& host = "") {
    return nodes.emplace_back(network, rank, worldSize, host);
  }
  // Returns the index of its rank 0, which coordinates.
  size_t addJob(Rank size, Rank absent = 0, Rank perHost = 1) {
    const size_t first = nodes.size();
    for (Rank rank = 0; rank < size; ++rank) {
      Node& node = add(rank, size + absent, std::to_string(rank / perHost));
      if (rank > 0) {
        node->follow(nodes[first]->self().address, nodes[first]->token(), now);
      }
      settleUntil([&] { return node.welcomes > 0; });
    }
    runFor(2 * kStep);
    return first;
  }
  Client& connect(const Address& address) {
    return clients.emplace_back(address);
  }

  // Ends a rank, as a neighbour on its host sees it.
  void kill(size_t at) {
    const Identity dead = nodes[at]->self();
    nodes[at].channel.reset();
    const auto runs = [](const Node& each) { return each.channel && !each.frozen; };
    (*std::ranges::find_if(nodes, runs))->reportDeath(dead, {.isSeen = true});
  }

  // Delivers all that is on its way. The clock stands still.
  void settle() {
    for (int quiet = 0; quiet < 3;) {
      bool busy = false;
      for (Node& node : nodes) {
        busy = node.turn(now) || busy;
      }
      for (Client& client : clients) {
        busy = client.turn() || busy;
      }
      machines_.scheduler.runUntil(1, [] { return false; });
      quiet = busy ? 0 : quiet + 1;
    }
  }
  bool settleUntil(const std::function<bool()>& done) {
    return pollUntil(10'000, [&] {
      settle();
      return done();
    });
  }
  bool runUntil(Millis limit, const std::function<bool()>& done) {
    const Millis end = now + limit;
    for (settle(); !done() && now < end; settle()) {
      now += kStep;
    }
    return done();
  }
  void runFor(Millis time) {
    runUntil(time, [] { return false; });
  }

  bool hasVerdict() const {
    return std::any_of(nodes.begin(), nodes.end(), [](const Node& each) { return each.verdict; });
  }
  // The report, if all of these ranks are released from one verdict in time.
  std::optional<Report> awaitVerdict(const Indexes& among, Millis limit) {
    const auto agrees = [&](size_t at) {
      return nodes[at].released && nodes[at].verdict->id == nodes[among[0]].verdict->id;
    };
    return runUntil(limit, [&] { return std::all_of(among.begin(), among.end(), agrees); })
               ? std::optional(nodes[among[0]].verdict->report)
               : std::nullopt;
  }
  std::vector<Event> posted() const {
    std::vector<Event> events;
    for (const Node& node : nodes) {
      events.insert(events.end(), node.posted.begin(), node.posted.end());
    }
    std::ranges::sort(events);
    return events;
  }
  // Those that run and follow nobody.
  Indexes coordinators() {
    Indexes found;
    for (size_t at = 0; at < nodes.size(); ++at) {
      if (nodes[at].channel && !nodes[at].frozen && !nodes[at]->isFollowing()) {
        found.push_back(at);
      }
    }
    return found;
  }

  Node& operator[](size_t at) {
    return nodes[at];
  }

 private:
  simulation::Machines machines_{0};
  simulation::Process kernel_{machines_, 0};

 public:
  Network& network;
  Millis now = 0;
  std::deque<Node> nodes;
  std::deque<Client> clients;
};

} // namespace watchdog::channel_rig

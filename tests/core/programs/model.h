// Runs a program on a made-up backend with no watchdog, and keeps all that happened. It shares no
// logic with the diagnosis, not even the rule for which calls fit together.
#pragma once

#include <map>
#include <tuple>

#include "program.h"

namespace watchdog::programs {

// One rank's share of a collective or a transfer.
struct Part {
  Rank rank = 0;
  Instruction call;
  int gathering = 0;
  Millis issuedAt = 0;
  Millis startedAt = kNever;
  Millis endsAt = kNever;
  bool done = false;
  bool failed = false;
};

// The parts that the backend pairs up.
struct Gathering {
  int group = 0;
  uint64_t seq = 0;
  std::vector<Rank> members;
  std::vector<int> parts;
  Millis slowness = -1; // how long its data takes, once that flows
};

struct Event {
  enum Kind : uint8_t { Issue, Start, End, Fail, Block, Resume };
  Millis at = 0;
  Kind kind = Issue;
  int part = 0;
};

struct Process {
  std::vector<Event> events;
  Act ending = Act::Call; // stays so on a rank that hangs in a call
  Millis endedAt = kNever;
  size_t next = 0;
  Millis busyUntil = 0;
  int blockedOn = -1;
  std::vector<int> open;

  bool hangs() const {
    return ending == Act::Call;
  }
  bool isGone() const {
    return !hangs() && ending != Act::Stall;
  }
};

inline bool fit(const Signature& one, const Signature& other) {
  if (one.op == Op::Send && other.op == Op::Recv) {
    return one.bytes <= other.bytes;
  }
  if (one.op == Op::Recv && other.op == Op::Send) {
    return other.bytes <= one.bytes;
  }
  return one.op == other.op && one.bytes == other.bytes && one.peer == other.peer &&
         (one.dtype == other.dtype || !reduces(one.op));
}

class Model {
 public:
  Model(const Program& run, uint64_t seed) : program(run), processes(run.size()), dice_(~seed) {
    for (Millis next = 0; next != kNever; next = nextMoment()) {
      now_ = next;
      for (bool moved = true; std::exchange(moved, false);) {
        for (Rank rank = 0; rank < program.size(); ++rank) {
          while (!processes[rank].isGone() && (moveBackend(rank) || moveHost(rank))) {
            moved = true;
          }
        }
      }
    }
  }

  // After this, nothing happens any more.
  Millis settledAt() const {
    return now_;
  }

  const Part* partOf(const Gathering& gathering, Rank rank) const {
    for (const int at : gathering.parts) {
      if (parts[at].rank == rank) {
        return &parts[at];
      }
    }
    return nullptr;
  }

  bool isConflict(const Gathering& gathering) const {
    return std::any_of(gathering.parts.begin(), gathering.parts.end(), [&](int at) {
      return !fit(parts[at].call.signature, parts[gathering.parts[0]].call.signature);
    });
  }

  const Program& program;
  std::vector<Process> processes;
  std::vector<Part> parts;
  std::vector<Gathering> gatherings;

 private:
  // Between the members' ends of one call. A rank that dies after its own end leaves no word, so
  // only time can tell that from a death in the middle.
  static constexpr int kLongestSkew = 100;
  using Channel = std::tuple<int, Rank, Rank, int>; // group, sender, receiver, tag

  Millis nextMoment() const {
    Millis next = kNever;
    for (const Process& process : processes) {
      next = process.busyUntil > now_ ? std::min(next, process.busyUntil) : next;
      for (const int at : process.open) {
        next = process.isGone() ? next : std::min(next, parts[at].endsAt);
      }
    }
    return next;
  }

  void note(Event::Kind kind, int part) {
    processes[parts[part].rank].events.push_back({now_, kind, part});
  }

  int issue(Rank rank, const Instruction& call) {
    const Signature& signature = call.signature;
    Channel channel{call.group, kNoRank, kNoRank, 0};
    if (isTransfer(signature.op)) {
      channel = signature.op == Op::Send ? Channel{call.group, rank, signature.peer, call.tag}
                                         : Channel{call.group, signature.peer, rank, call.tag};
    }
    const uint64_t seq = ++counts_[{rank, channel}];
    const auto [found, isNew] = byPlace_.try_emplace({channel, seq}, gatherings.size());
    if (isNew) {
      const std::vector pair{rank, signature.peer};
      gatherings.push_back(
          {call.group, seq, isTransfer(signature.op) ? pair : program.groups[call.group]});
    }
    const int at = static_cast<int>(parts.size());
    parts.push_back({rank, call, found->second, now_});
    gatherings[found->second].parts.push_back(at);
    processes[rank].open.push_back(at);
    note(Event::Issue, at);
    return at;
  }

  void await(Process& process, int line) {
    for (const int at : process.open) {
      if (program.device || parts[at].call.line == line) {
        process.blockedOn = at;
      }
    }
    if (process.blockedOn >= 0) {
      note(Event::Block, process.blockedOn);
    }
  }

  bool moveHost(Rank rank) {
    Process& process = processes[rank];
    if (process.blockedOn >= 0 && parts[process.blockedOn].done) {
      note(Event::Resume, std::exchange(process.blockedOn, -1));
    }
    if (process.blockedOn >= 0 || process.busyUntil > now_ || !process.hangs()) {
      return false;
    }
    const Instruction& next = program.code[rank][process.next++];
    if (next.act == Act::Call) {
      issue(rank, next);
    }
    if (next.act == Act::Compute) {
      process.busyUntil = now_ + next.time;
    } else if (next.act > Act::Compute) {
      process.ending = next.act;
      process.endedAt = now_;
      if (process.isGone()) {
        abandon(process);
      }
    } else if (!next.async) {
      await(process, next.line);
    }
    return true;
  }

  // A stream runs one call at a time, and a Gloo group two collectives.
  bool mayStart(int part) const {
    const Instruction& call = parts[part].call;
    const std::vector<int>& open = processes[parts[part].rank].open;
    const auto isAhead = [&](int at) {
      const Instruction& other = parts[at].call;
      return at < part && other.group == call.group && !isTransfer(other.signature.op);
    };
    return program.device ? open.front() == part
                          : isTransfer(call.signature.op) ||
                                std::count_if(open.begin(), open.end(), isAhead) < 2;
  }

  bool needs(const Part& part, Rank other) const {
    const Signature& call = part.call.signature;
    const bool fansOut = call.op == Op::Broadcast || call.op == Op::Scatter;
    const bool isRoot = call.peer == part.rank;
    const bool onlySends = call.op == Op::Send || (isRooted(call.op) && isRoot == fansOut);
    if (program.eager && program.device && onlySends) {
      return false;
    }
    return !program.eager || !isRooted(call.op) || isRoot || other == call.peer;
  }

  void schedule(int at) {
    Part& part = parts[at];
    Gathering& gathering = gatherings[part.gathering];
    bool ready = part.call.line != program.brokenLine;
    bool full = true;
    for (const Rank rank : gathering.members) {
      const Part* other = partOf(gathering, rank);
      const bool deserted = processes[rank].isGone() && (other == nullptr || !other->done);
      const bool there = other != nullptr && other->startedAt != kNever && !deserted;
      const bool passes = program.silent && !isTransfer(part.call.signature.op);
      full = full && there;
      ready = ready && (there ? passes || fit(part.call.signature, other->call.signature)
                              : !needs(part, rank));
      if (deserted && needs(part, rank) && program.errors && !part.failed &&
          processes[rank].ending != Act::Freeze && processes[part.rank].blockedOn == at) {
        part.failed = true;
        note(Event::Fail, at);
      }
    }
    if (ready && gathering.slowness < 0) {
      gathering.slowness = full && dice_.oneIn(20) ? dice_.between(0, 2500) : 0;
    }
    if (ready) {
      const int skew = dice_.between(0, full && dice_.oneIn(20) ? kLongestSkew : 8);
      part.endsAt = now_ + gathering.slowness + skew;
    }
  }

  // What a process had nearly finished still reaches its peers. The rest is cut off.
  void abandon(const Process& process) {
    for (const int at : process.open) {
      if (parts[at].endsAt != kNever && parts[at].endsAt > now_ + kLongestSkew) {
        gatherings[parts[at].gathering].slowness = 0;
        for (const int other : gatherings[parts[at].gathering].parts) {
          parts[other].endsAt = parts[other].done ? parts[other].endsAt : kNever;
        }
      }
    }
  }

  bool moveBackend(Rank rank) {
    for (const int at : processes[rank].open) {
      Part& part = parts[at];
      if (part.startedAt == kNever && mayStart(at)) {
        part.startedAt = now_;
        note(Event::Start, at);
        return true;
      }
      if (part.startedAt != kNever && part.endsAt == kNever) {
        schedule(at);
      }
      if (part.endsAt <= now_) {
        part.done = true;
        note(Event::End, at);
        std::erase(processes[rank].open, int{at});
        return true;
      }
    }
    return false;
  }

  Dice dice_;
  Millis now_ = 0;
  std::map<std::pair<Rank, Channel>, uint64_t> counts_;
  std::map<std::pair<Channel, uint64_t>, int> byPlace_;
};

} // namespace watchdog::programs

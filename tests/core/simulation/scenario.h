#pragma once

#include "cluster.h"

namespace watchdog::simulation {

// A random job, and what the contract says must come of it. Up to two teams train on groups of
// their own, each with at most one fault. The other ranks are idle, and must be left alone. They
// may still be the coordinator or its successors, and so be killed at the worst moment.
class Scenario {
 public:
  explicit Scenario(uint64_t seed, bool isTraced = false);
  void run();

  std::string kind() const;
  // Returns the broken promises, or an empty text.
  std::string objection() const;
  std::string describe() const;
  uint64_t fingerprint() const {
    return cluster_.scheduler.fingerprint;
  }

 private:
  enum class Fault : uint8_t {
    None,
    Mismatch,
    Deadlock,
    Finish,
    Crash,
    Kill,
    Freeze,
    Stall,
    Transport
  };
  struct Team {
    std::vector<Rank> ranks;
    Fault fault = Fault::None;
    Rank culprit = kNoRank;
    int steps = 0; // This many healthy steps come before the fault.
    Millis startsAt = 0;
    bool isOnDevice = false;
    bool recovers = false; // The ranks catch the error, and go on with the spare group.
    bool failsAgain = false; // They then make a mismatch there too.
    Millis saveTakes = 0; // A stalled culprit is in a save for this long.
    Millis sideFaultAfter = kNever; // Other threads of the ranks make a mismatch of their own.
    bool hasSecondCaller = false; // Another thread calls the failed group, and so raises too.
    int group = 0;
    int otherGroup = 0;
    int spareGroup = 0;
    int sideGroup = 0;
    Millis firstStuckAt = kNever;
    Millis lastStuckAt = 0;
    std::set<Rank> recovered;
  };

  static Cluster::Shape shapeOf(uint64_t seed, Dice& dice);
  void addTeam(std::vector<Rank> ranks, Fault fault);
  void addTrouble();
  void cause(int trouble, Node& victim);

  void train(Node& node, Team& team);
  void step(Node& node, int group);
  void meetFault(Node& node, Team& team);
  void recover(Node& node, Team& team);

  void judge(const Team& team);
  void judgeReport(const Team& team, const Node::Error& error);
  bool isDeathUnseen(const Team& team);
  Millis timeAllowedFor(const Team& team);
  void judgeUntouched(const Node& node);
  void expect(bool holds, std::string_view otherwise);

  Dice dice_;
  Cluster cluster_;
  std::deque<Team> teams_;
  std::vector<Rank> idle_;
  Millis delayed_ = 0; // The troubles may have delayed a verdict by this much.
  // A rank was frozen or cut off for so long that the others may have taken it for lost.
  bool hasLongTrouble_ = false;
  std::string story_;
};

} // namespace watchdog::simulation

#pragma once

#include "core/base/process.h"
#include "core/coordinator/roster.h"

namespace watchdog {

// Chooses the ranks that take over, in order, if the coordinator dies, and keeps them informed.
class Succession {
 public:
  explicit Succession(Roster& roster) : roster_(roster) {}

  void tick(Millis now);
  void tell(const Handover& handover);
  Pulse pulse() const;
  const std::vector<Rank>& successors() const {
    return successors_;
  }
  bool isSuccessor(Rank rank) const {
    return std::ranges::count(successors_, rank) > 0;
  }

 private:
  void choose();
  void brief(const std::vector<Rank>& news);
  std::vector<Packet> handoversOf(std::span<const Rank> ranks) const;

  Roster& roster_;
  const uint64_t clock_ = steadyClockId();
  std::vector<Rank> successors_;
  std::set<PeerId> briefed_;
  Millis nextUpdate_ = 0;
  Millis nextPulse_ = 0;
};

} // namespace watchdog

// bench_scale_in_memory RANKS: the job of bench_scale, for more ranks than a process may have
// sockets. Messages are encoded and decoded but cross no network, and time is simulated: it passes
// as the coordinator computes, and the other ranks take none. So its figures are lower bounds.
#include <deque>

#include "core/exchange/coordinator.h"
#include "simulated_rank.h"

namespace watchdog::simulation {
namespace {

constexpr Millis kTick = 70;
constexpr Millis kPatience = 600'000;

Message decoded(const Packet& packet) {
  return decode(std::string_view(*packet).substr(kPacketHeader)).value_or(Receipt{});
}

class Run final : Transport {
 public:
  explicit Run(const Script& script)
      : script_(script), coordinator_(*this, identityOf(script, 0, {})) {
    for (Rank rank = 0; rank < script.worldSize; ++rank) {
      ranks_.emplace_back(script, rank);
      coordinator_.roster.admit(rank, identityOf(script, rank, {"10.0.0.1", 1}), now());
      inbox_.emplace_back(rank, encode(ranks_.back().report(now(), kNever)));
    }
    cpuUntil([&] { return now() >= 2 * Script::kStep; });
  }

  double steadyShare() {
    const Millis period = heartbeatOf(script_.worldSize);
    return cpuUntil([&, end = now() + period] { return now() >= end; }) * 1000 /
           static_cast<double>(period);
  }

  std::string measureFault() {
    faultAt_ = ((now() / Script::kStep) + 2) * Script::kStep;
    cpuUntil([&] { return now() >= faultAt_; });
    const double cpu = cpuUntil([&] { return released_ >= script_.worldSize; });
    return script_.judge(report_, cpu, now() - faultAt_, inquiries_);
  }

 private:
  Millis now() const {
    return nanos_ / 1'000'000;
  }

  void send(PeerId peer, const Packet& packet) override {
    const int64_t began = nanosBy(CLOCK_MONOTONIC);
    const Message message = decoded(packet);
    if (const auto* inquiry = std::get_if<Inquiry>(&message)) {
      inquiries_ += peer == 0 ? 1 : 0;
      inbox_.emplace_back(peer, encode(ranks_[peer].report(now(), faultAt_, inquiry)));
    } else if (const auto* verdict = std::get_if<Verdict>(&message)) {
      if (peer == 0) {
        report_ = verdict->report;
      }
      ranks_[peer].onVerdict(*verdict);
      inbox_.emplace_back(peer, encode(Ready{verdict->id}));
    } else if (std::holds_alternative<Release>(message)) {
      ++released_;
    }
    ranksNanos_ += nanosBy(CLOCK_MONOTONIC) - began;
  }
  void probe(Rank /*rank*/, const Address& /*address*/) override {}

  double cpuUntil(const std::function<bool()>& done) {
    int64_t total = 0;
    for (const Millis deadline = now() + kPatience; !done();) {
      if (now() > deadline) {
        throw std::runtime_error("there was no verdict");
      }
      for (Rank rank = 0; rank < script_.worldSize; ++rank) {
        if (ranks_[rank].isDue(now(), faultAt_)) {
          inbox_.emplace_back(rank, encode(ranks_[rank].report(now(), faultAt_)));
        }
      }
      const int64_t began = nanosBy(CLOCK_MONOTONIC) - ranksNanos_;
      for (const auto& [peer, packet] : std::exchange(inbox_, {})) {
        coordinator_.onMessage(peer, decoded(packet), now());
      }
      coordinator_.tick(now());
      const int64_t spent = nanosBy(CLOCK_MONOTONIC) - ranksNanos_ - began;
      total += spent;
      nanos_ += std::max(spent, coordinator_.isBusy() ? 0 : kTick * 1'000'000);
    }
    return static_cast<double>(total) / 1e9;
  }

  const Script script_;
  Coordinator coordinator_;
  std::deque<SimulatedRank> ranks_;
  std::vector<std::pair<PeerId, Packet>> inbox_;
  int64_t nanos_ = 0;
  int64_t ranksNanos_ = 0;
  Millis faultAt_ = kNever;
  Rank released_ = 0;
  int inquiries_ = 0;
  Report report_;
};

std::string measure(Rank ranks) {
  std::string json;
  {
    Run run({ranks, Fault::Mismatch});
    json += cat(R"(, "steady_cpu_share": )", std::to_string(run.steadyShare()));
    json += cat(R"(, "mismatch": )", run.measureFault());
  }
  json += cat(R"(, "stall": )", Run({ranks, Fault::Stall}).measureFault());
  return json;
}

} // namespace
} // namespace watchdog::simulation

int main(int argc, char** argv) {
  return watchdog::simulation::runProgram(
      {argv, static_cast<size_t>(argc)}, watchdog::simulation::measure);
}

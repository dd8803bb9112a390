#pragma once

#include <algorithm>
#include <stdexcept>

#include "exchange/coordinator.h"
#include "explain/explain.h"
#include "samples.h"

namespace watchdog::fuzz {

// Mutates encoded messages, and gives those that still decode to a real coordinator, which takes
// them through the diagnosis and its wording. Throws when a promise is broken.
class WireFuzzer : private Transport {
 public:
  struct Tally {
    uint64_t refused = 0;
    uint64_t decoded = 0;
    uint64_t notices = 0;
    std::map<Cause, uint64_t> verdicts;
  };

  explicit WireFuzzer(uint64_t seed) : samples_(seed) {}

  void tryOneInput() {
    if (!coordinator_ || samples_.oneIn(40)) {
      startJob();
    }
    const auto rank = static_cast<Rank>(samples_.below(Samples::kWorldSize));
    const Message sample = samples_.oneIn(4)
                               ? samples_.any(samples_.below(std::variant_size_v<Message>))
                               : samples_.status(rank);
    std::string body = encode(sample)->substr(kPacketHeader);
    while (samples_.oneIn(2)) {
      mutate(body);
    }
    // A copy of the exact size, so that a sanitizer sees a read past its end.
    const std::vector<char> exact(body.begin(), body.end());
    if (auto message = decode({exact.data(), exact.size()})) {
      ++tally.decoded;
      const Packet packet = encode(*message);
      require(*encode(mustDecode(packet)) == *packet, "a message changed on a round trip");
      deliver(rank, std::move(*message));
    } else {
      ++tally.refused;
    }
    letTimePass(rank);
  }

  Tally tally;

 private:
  static void require(bool holds, const char* otherwise) {
    if (!holds) {
      throw std::logic_error(otherwise);
    }
  }

  static Message mustDecode(const Packet& packet) {
    auto message = decode(std::string_view(*packet).substr(kPacketHeader));
    require(message.has_value(), "a message of our own does not decode");
    return std::move(*message);
  }

  static Identity identityOf(Rank rank) {
    const auto own = static_cast<uint64_t>(rank) + 1;
    return {.rank = rank, .worldSize = Samples::kWorldSize, .nonce = own, .pidSpace = own};
  }

  void mutate(std::string& body) {
    const size_t at = samples_.below(body.size() + 1);
    const size_t length = 1 + samples_.below(12);
    const auto byte = static_cast<char>(samples_.below(samples_.oneIn(2) ? 6 : 256));
    switch (samples_.below(8)) {
      case 0:
        body.erase(at, samples_.oneIn(4) ? std::string::npos : length);
        break;
      case 1:
        body.insert(at, body.substr(samples_.below(body.size() + 1), length));
        break;
      case 2:
        body.insert(at, length, '\xff'); // makes the next number huge
        break;
      default:
        body.replace(at, 1, 1, byte);
    }
  }

  void startJob() {
    coordinator_.emplace(static_cast<Transport&>(*this), identityOf(0));
    answers_.assign(Samples::kWorldSize, {});
    inquiry_ = 0;
    for (Rank rank = 0; rank < Samples::kWorldSize; ++rank) {
      if (rank == 0 || !samples_.oneIn(16)) {
        deliver(rank, Hello{.identity = identityOf(rank)});
      }
    }
  }

  // As the channel would. A roster is as long as its highest rank, so those are kept low.
  void deliver(Rank rank, Message message) {
    const auto isFar = [](const auto& each) { return each.identity.rank > 64; };
    if (const auto* hello = std::get_if<Hello>(&message)) {
      coordinator_->roster.onClosed(rank, now_);
      if (!isFar(*hello) &&
          coordinator_->roster.admit(rank, hello->identity, now_) == Welcome::Outcome::Accepted) {
        coordinator_->onJoined(rank, now_);
      }
    } else if (auto* handover = std::get_if<Handover>(&message)) {
      std::erase_if(handover->entries, isFar);
      coordinator_->roster.inherit(std::move(*handover));
      coordinator_->roster.takeOver(now_);
    } else if (const auto* verdict = std::get_if<Verdict>(&message)) {
      toJson(verdict->report);
      launcherErrorJson(verdict->report);
      coordinator_->verdicts.remember(*verdict, now_);
    } else {
      if (const auto* status = std::get_if<Status>(&message)) {
        answers_[rank] = status->snapshot;
      }
      coordinator_->onMessage(rank, std::move(message), now_);
    }
  }

  // Ranks stand by their last report, so that a suspicion can become a verdict.
  void letTimePass(Rank rank) {
    if (samples_.oneIn(50)) {
      coordinator_->roster.onClosed(rank, now_);
    }
    now_ += static_cast<Millis>(samples_.below(600));
    coordinator_->tick(now_);
    if (const uint64_t inquiry = std::exchange(inquiry_, 0)) {
      for (Rank each = 0; each < Samples::kWorldSize; ++each) {
        coordinator_->onMessage(each, Status{.inquiry = inquiry, .snapshot = answers_[each]}, now_);
      }
      coordinator_->tick(now_);
    }
  }

  void send(PeerId peer, const Packet& packet) override {
    const Message message = mustDecode(packet);
    if (const auto* inquiry = std::get_if<Inquiry>(&message)) {
      inquiry_ = inquiry->id;
    } else if (std::holds_alternative<Notice>(message)) {
      ++tally.notices;
    } else if (
        const auto* verdict = std::get_if<Verdict>(&message);
        verdict != nullptr && peer == 0 && coordinator_->verdicts.isSpreading()) {
      ++tally.verdicts[verdict->report.cause];
      toJson(verdict->report);
    }
  }

  void probe(Rank rank, const Address& /*address*/) override {
    coordinator_->roster.onProbed(rank, static_cast<ProbeResult>(samples_.below(3)), now_);
  }

  Samples samples_;
  std::optional<Coordinator> coordinator_;
  std::vector<Snapshot> answers_;
  uint64_t inquiry_ = 0;
  Millis now_ = 0;
};

} // namespace watchdog::fuzz

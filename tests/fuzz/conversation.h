#pragma once

#include <algorithm>
#include <cstring>
#include <set>
#include <stdexcept>

#include "core/coordinator/coordinator.h"
#include "core/coordinator/shared_pool.h"
#include "core/wording/explain.h"
#include "samples.h"

namespace watchdog::fuzz {

// What ranks say to their coordinator, as bytes: a row of turns, each a TurnHeader and a body.
struct TurnHeader {
  uint8_t rank = 0;
  uint8_t pause = 0; // the time that then passes, in steps of 4 ms
  uint8_t closes = 0; // whether the rank then hangs up: 1 is yes
  uint8_t probed = 0; // what probes find meanwhile
  uint32_t length = 0;
};

// A conversation that ranks could have had.
inline std::string sampleConversation(uint64_t seed) {
  Samples samples(seed);
  std::string bytes;
  for (int turn = 0; turn < 24; ++turn) {
    const auto rank = static_cast<uint8_t>(samples.below(Samples::kWorldSize));
    const Message message = samples.oneIn(4)
                                ? samples.any(samples.below(std::variant_size_v<Message>))
                                : samples.status(rank);
    const std::string body(bodyOf(encode(message)));
    const TurnHeader header{
        rank, static_cast<uint8_t>(samples.below(150)), static_cast<uint8_t>(samples.oneIn(50)),
        static_cast<uint8_t>(samples.below(3)), static_cast<uint32_t>(body.size())};
    bytes.append(reinterpret_cast<const char*>(&header), sizeof(header)).append(body);
  }
  return bytes;
}

// Gives the messages of one conversation to a real coordinator, which takes them through the
// diagnosis and its wording. Throws when a promise is broken.
class Listener : private Transport {
 public:
  Listener() {
    coordinator_.emplace(static_cast<Transport&>(*this), identityOf(0));
    for (Rank rank = 0; rank < Samples::kWorldSize; ++rank) {
      deliver(rank, Hello{.identity = identityOf(rank)});
    }
  }

  void hear(std::string_view conversation) {
    while (conversation.size() >= sizeof(turn_)) {
      std::memcpy(&turn_, conversation.data(), sizeof(turn_));
      conversation.remove_prefix(sizeof(turn_));
      const std::string_view body = conversation.substr(0, turn_.length);
      conversation.remove_prefix(body.size());
      const Rank rank = turn_.rank % Samples::kWorldSize;
      // A copy of the exact size, so that a sanitizer sees a read past its end.
      const std::vector<char> exact(body.begin(), body.end());
      if (auto message = decode({exact.data(), exact.size()}, &pool_)) {
        const Packet packet = encode(*message);
        require(*encode(mustDecode(packet)) == *packet, "a message changed on a round trip");
        deliver(rank, std::move(*message));
      }
      letTimePass(rank);
    }
  }

  std::set<Cause> verdicts;

 private:
  static void require(bool holds, const char* otherwise) {
    if (!holds) {
      throw std::logic_error(otherwise);
    }
  }

  static Message mustDecode(const Packet& packet) {
    auto message = decode(bodyOf(packet));
    require(message.has_value(), "a message of our own does not decode");
    return std::move(*message);
  }

  static Identity identityOf(Rank rank) {
    const auto own = static_cast<uint64_t>(rank) + 1;
    return {.rank = rank, .worldSize = Samples::kWorldSize, .nonce = own, .pidSpace = own};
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
      coordinator_->onMessage(rank, *handover, now_);
      coordinator_->inherit(std::move(*handover), now_);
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
    if (turn_.closes == 1) {
      coordinator_->roster.onClosed(rank, now_);
    }
    now_ += Millis{4} * turn_.pause;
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
    } else if (
        const auto* verdict = std::get_if<Verdict>(&message);
        verdict != nullptr && peer == 0 && coordinator_->verdicts.isSpreading()) {
      verdicts.insert(verdict->report.cause);
      toJson(verdict->report);
    }
  }

  void probe(Rank rank, const Address& /*address*/) override {
    coordinator_->roster.onProbed(rank, static_cast<ProbeResult>(turn_.probed % 3), now_);
  }

  TurnHeader turn_;
  SharedPool pool_;
  std::optional<Coordinator> coordinator_;
  std::array<Snapshot, Samples::kWorldSize> answers_;
  uint64_t inquiry_ = 0;
  Millis now_ = 0;
};

} // namespace watchdog::fuzz

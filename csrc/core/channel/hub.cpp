#include "core/channel/hub.h"

#include <algorithm>

namespace watchdog {

void Hub::queue(HubMember member, const Packet& packet, Millis now) {
  upward_.add(member, packet);
  sendAt_ = std::min(sendAt_, now + kGatheringTime);
}

void Hub::adopt(uint64_t tag, std::unique_ptr<Link> link, const Hello& hello, Millis now) {
  link->trust();
  members_[tag] = {std::move(link)};
  upward_.add(tag, encode(hello));
  sendAt_ = now; // The new member may be blocked until the coordinator answers its Hello.
}

void Hub::dropIfDown(HubMember member, Millis now) {
  if (members_.at(member).link->isDown()) {
    members_.erase(member);
    queue(member, nullptr, now);
  }
}

void Hub::serve(uint64_t tag, Millis now) {
  const auto member = members_.find(tag);
  if (member == members_.end()) {
    return;
  }
  member->second.link->serve([&](const Message& message) {
    queue(tag, encode(message), now);
    if (const auto* status = std::get_if<Status>(&message);
        status != nullptr && (status->wantsReceipt || status->snapshot.life == Life::Running)) {
      member->second.isAcknowledged = false;
    }
  });
  dropIfDown(tag, now);
}

std::vector<Message> Hub::deliver(const Bundle& bundle, Millis now) {
  std::vector<Message> own;
  const Packet receipt = encode(Receipt{});
  unpack(bundle, [&](HubMember member, std::string_view body) {
    if (const auto found = members_.find(member); found != members_.end()) {
      Carried& carried = found->second;
      carried.link->send(packetOf(body));
      carried.isAcknowledged = carried.isAcknowledged || body == bodyOf(receipt);
      dropIfDown(member, now);
    } else if (auto message = member == kHubItself ? decode(body) : std::nullopt) {
      own.push_back(std::move(*message));
    }
  });
  return own;
}

void Hub::tick(Millis now) {
  if (!uplink_.isDirect()) {
    for (const auto& [tag, member] : std::exchange(members_, {})) {
      member.link->send(
          encode(uplink_.wasSilent() ? HubWord::CoordinatorSilent : HubWord::CoordinatorGone));
    }
  }
  if (now >= nextPulse_) {
    nextPulse_ = now + (kHubPatience / 3);
    for (const auto& [tag, member] : members_) {
      member.link->send(encode(HubWord::Alive));
    }
  }
  if (now >= sendAt_ || upward_.size() >= members_.size()) {
    for (const Packet& packet : upward_.take()) {
      uplink_.send(packet);
    }
    sendAt_ = kNever;
  }
}

bool Hub::isIdle() const {
  return upward_.isEmpty() &&
         std::ranges::all_of(members_, [](const auto& each) { return each.second.isAcknowledged; });
}

} // namespace watchdog

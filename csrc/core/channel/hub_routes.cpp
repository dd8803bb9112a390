#include "core/channel/hub_routes.h"

#include "core/base/text.h"

namespace watchdog {
namespace {

// The key includes the address, because containers on different hosts may share a host name.
std::string hostKeyOf(const Identity& identity) {
  return cat(identity.host, ' ', identity.address.host);
}

} // namespace

void HubRoutes::offer(PeerId peer, const Identity& identity) {
  const std::string host = hostKeyOf(identity);
  if (identity.address.port != 0 && byHost_.try_emplace(host, peer).second) {
    hubs_[peer] = {.host = host, .address = identity.address};
    routes_[peer] = {peer, kHubItself};
  }
}

const Address* HubRoutes::hubFor(const Identity& identity) const {
  const auto found = byHost_.find(hostKeyOf(identity));
  return found != byHost_.end() ? &hubs_.at(found->second).address : nullptr;
}

std::vector<PeerId> HubRoutes::removeHub(PeerId peer) {
  std::vector<PeerId> members;
  if (const auto hub = hubs_.extract(peer)) {
    byHost_.erase(hub.mapped().host);
    routes_.erase(peer);
    for (const auto& [member, own] : hub.mapped().members) {
      routes_.erase(own);
      members.push_back(own);
    }
  }
  return members;
}

void HubRoutes::addMember(PeerId hub, HubMember member, PeerId peer) {
  hubs_.at(hub).members[member] = peer;
  routes_[peer] = {hub, member};
}

std::optional<PeerId> HubRoutes::peerOf(PeerId hub, HubMember member) const {
  const auto& members = hubs_.at(hub).members;
  const auto found = members.find(member);
  return found != members.end() ? std::optional(found->second) : std::nullopt;
}

void HubRoutes::removeMember(PeerId peer) {
  const Route route = routes_.at(peer);
  hubs_.at(route.hub).members.erase(route.member);
  routes_.erase(peer);
}

bool HubRoutes::queue(PeerId peer, const Packet& packet) {
  const auto route = routes_.find(peer);
  if (route == routes_.end()) {
    return false;
  }
  Bundler& downward = hubs_.at(route->second.hub).downward;
  if (downward.isEmpty()) {
    unsent_.push_back(route->second.hub);
  }
  unsentBytes_ += sizeof(Bundle::Item) + downward.add(route->second.member, packet);
  return true;
}

bool HubRoutes::isFull() const {
  constexpr size_t kMostUnsentBytes = size_t{2} << 20U;
  return unsentBytes_ > kMostUnsentBytes;
}

void HubRoutes::flush(const std::function<void(PeerId, const Packet&)>& send) {
  unsentBytes_ = 0;
  for (const PeerId peer : std::exchange(unsent_, {})) {
    if (const auto hub = hubs_.find(peer); hub != hubs_.end()) {
      for (const Packet& packet : hub->second.downward.take()) {
        send(peer, packet);
      }
    }
  }
}

} // namespace watchdog

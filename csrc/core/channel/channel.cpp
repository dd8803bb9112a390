#include "core/channel/channel.h"

#include <algorithm>

#include "core/base/process.h"

namespace watchdog {
namespace {

constexpr PeerId kSelf = 0;
constexpr size_t kAcceptsAtOnce = 32;
constexpr size_t kLongestBacklog = 4096;
constexpr size_t kMostProbes = 64;
constexpr int kMostDepositDials = 4;

} // namespace

Identity Channel::listen(Identity self) {
  if (!self.address.host.empty()) {
    listener_ = loop_.network.listen(self.address);
  }
  return self;
}

Channel::Channel(EventLoop& loop, Identity self, Handler handle, uint64_t firstTag)
    : loop_(loop),
      listenerTag_(firstTag),
      uplinkTag_(firstTag + 1),
      self_(listen(std::move(self))),
      token_{randomNumber(), randomNumber()},
      handle_(std::move(handle)),
      uplink_(loop, uplinkTag_, self_),
      coordinator_(std::make_unique<Coordinator>(static_cast<Transport&>(*this), self_)),
      lastTag_(uplinkTag_) {
  if (isLarge(self_.worldSize)) {
    crowd_ = loop.network.makeLoop();
  }
  if (listener_) {
    loop_.watch(listener_->descriptor(), listenerTag_, false);
  }
}

Channel::~Channel() {
  if (listener_) {
    loop_.forget(listener_->descriptor());
  }
}

void Channel::follow(const Address& coordinator, const Token& token, Millis now) {
  coordinator_->log.ignoreStrangers();
  uplink_.dial(coordinator, token, now);
  uplink_.tick(now);
}

void Channel::leakListener() {
  if (listener_) {
    loop_.forget(listener_->descriptor());
    listener_->leak();
  }
}

void Channel::report(Message message) {
  if (leads_) {
    coordinator_->onMessage(kSelf, std::move(message), now_);
  } else {
    uplink_.send(encode(message));
  }
}

void Channel::reportDeath(const Identity& dead, const Death& death) {
  const DeathNotice deathNotice{
      .token = token_, .rank = dead.rank, .nonce = dead.nonce, .death = death};
  coordinator_->roster.onDeathNotice(deathNotice);
  std::vector<Address> addresses =
      leads_ ? coordinator_->succession.pulse().successors : uplink_.successors();
  if (!leads_) {
    addresses.insert(addresses.begin(), uplink_.coordinator());
  }
  for (const Address& address : addresses) {
    if (address != self_.address && address != dead.address) {
      const uint64_t tag = ++lastTag_;
      Probe& courier = probes_[tag];
      courier = {kNoRank, std::make_unique<Link>(loop_, tag, address), now_ + kProbeTime};
      courier.link->send(encode(deathNotice));
      courier.link->serve([](const Message&) {});
    }
  }
}

void Channel::send(PeerId peer, const Packet& packet) {
  if (peer == kSelf) {
    toSelf_.push_back(packet);
  } else if (!routes_.queue(peer, packet)) {
    sendOnLink(peer, packet);
  } else if (routes_.isFull()) {
    sendBundles();
  }
}

void Channel::sendBundles() {
  routes_.flush([&](PeerId hub, const Packet& packet) { sendOnLink(hub, packet); });
}

void Channel::sendOnLink(PeerId peer, const Packet& packet) {
  if (const auto guest = guests_.find(peer); guest != guests_.end()) {
    guest->second.link->send(packet);
    if (guest->second.link->isDown()) {
      // The connection is dropped later, because we may be inside a loop over all connections.
      overflowed_.push_back(peer);
    }
  }
}

void Channel::probe(Rank rank, const Address& address) {
  if (probes_.size() >= kMostProbes) {
    // Too many probes are open. Accepted proves nothing, so the rank is probed again later.
    coordinator_->roster.onProbed(rank, ProbeResult::Accepted, now_);
    return;
  }
  const uint64_t tag = ++lastTag_;
  probes_[tag] = {rank, std::make_unique<Link>(loop_, tag, address), now_ + kProbeTime};
}

void Channel::deposit(const Identity& rank, const Verdict& verdict) {
  if (probes_.size() >= 2 * kMostProbes) {
    coordinator_->verdicts.onDeposited(rank.rank, verdict.id, false);
    return;
  }
  const uint64_t tag = ++lastTag_;
  probes_[tag] = {rank.rank, nullptr, now_ + kProbeTime, verdict.id, encode(verdict), rank.address};
  dialToDeposit(tag, probes_[tag]);
}

void Channel::dialToDeposit(uint64_t tag, Probe& probe) {
  ++probe.dials;
  probe.link = std::make_unique<Link>(loop_, tag, probe.address);
  probe.link->send(
      encode(Hello{.token = token_, .identity = self_, .route = Hello::Route::Deposit}));
  probe.link->send(probe.packet);
}

// Returns whether the probe has ended, and if so reports its result to the coordinator.
bool Channel::isOver(const Probe& probe, Millis now) {
  const Link& link = *probe.link;
  const bool hasSucceeded =
      probe.verdict != 0 ? link.isAcknowledged() : link.state() == Link::State::Open;
  if (!hasSucceeded && !link.isDown() && now < probe.deadline) {
    return false;
  }
  if (probe.verdict != 0) {
    coordinator_->verdicts.onDeposited(probe.rank, probe.verdict, hasSucceeded);
    return true;
  }
  const ProbeResult failure =
      link.state() == Link::State::Refused ? ProbeResult::Refused : ProbeResult::Unreachable;
  coordinator_->roster.onProbed(probe.rank, hasSucceeded ? ProbeResult::Accepted : failure, now);
  return true;
}

void Channel::checkProbes(Millis now) {
  // A connection that is reset while it carries a verdict is dialled again. If the verdict never
  // reached that rank, the others would have to exit instead of aborting NCCL.
  for (auto& [tag, probe] : probes_) {
    if (probe.verdict != 0 && probe.link->state() == Link::State::Broken &&
        probe.dials < kMostDepositDials) {
      dialToDeposit(tag, probe);
    }
  }
  std::erase_if(probes_, [&](const auto& each) { return isOver(each.second, now); });
}

// Connections that are already closed do not count towards kAcceptsAtOnce. A rank that was frozen
// finds many old probes queued ahead of a verdict, which it must read at once.
void Channel::accept(Millis now) {
  for (size_t turn = 0, kept = 0; turn < kLongestBacklog && kept < kAcceptsAtOnce; ++turn) {
    auto socket = listener_->accept();
    if (!socket) {
      if (errno == EMFILE || errno == ENFILE || errno == ENOMEM) {
        // A listener that cannot accept stays readable, and would wake the monitor without end.
        loop_.forget(listener_->descriptor());
        listensAgainAt_ = now + kListenAgainAfter;
      }
      return;
    }
    const uint64_t tag = ++lastTag_;
    guests_[tag].link = std::make_unique<Link>(loop_, tag, std::move(socket));
    strangers_[tag] = now + kGreetingTime;
    serveGuest(tag, now);
    kept += guests_.count(tag);
    if (strangers_.size() > kSpareStrangers + self_.worldSize) {
      dropGuest(strangers_.begin()->first, now);
    }
  }
}

// Returns whether the first message lets the connection stay. A wrong token gets no answer.
bool Channel::greet(uint64_t tag, Guest& guest, const Message& message, Millis now) {
  if (const auto* deathNotice = std::get_if<DeathNotice>(&message);
      deathNotice != nullptr && deathNotice->version == kProtocolVersion &&
      deathNotice->token.matches(token_)) {
    coordinator_->roster.onDeathNotice(*deathNotice);
  }
  const auto* hello = std::get_if<Hello>(&message);
  if (hello == nullptr || hello->version != kProtocolVersion || !hello->token.matches(token_)) {
    return false;
  }
  if (hello->route == Hello::Route::Deposit) {
    guest.deposits = true;
    guest.link->trust();
    return true;
  }
  if (hello->route == Hello::Route::ThroughHub) {
    guest.forHub = *hello;
    return uplink_.isDirect();
  }
  const Welcome welcome = welcomeFor(tag, *hello, now);
  guest.link->send(encode(welcome));
  guest.admitted = welcome.outcome == Welcome::Outcome::Accepted;
  if (guest.admitted) {
    guest.link->trust(&pool_);
    if (crowd_) {
      guest.link->moveTo(*crowd_);
    }
    if (usesHubs(self_.worldSize)) {
      routes_.offer(tag, hello->identity);
    }
    strangers_.erase(tag);
    coordinator_->onJoined(tag, now);
  }
  return guest.admitted;
}

Welcome Channel::welcomeFor(uint64_t tag, const Hello& hello, Millis now) {
  if (!leads_) {
    return {Welcome::Outcome::Standby, isFollowing() ? uplink_.coordinator() : Address{}};
  }
  const Address* hub = routes_.hubFor(hello.identity);
  if (hub != nullptr && hello.route == Hello::Route::Any &&
      !coordinator_->roster.isConnected(hello.identity.rank)) {
    return {Welcome::Outcome::UseHub, *hub};
  }
  return {coordinator_->roster.admit(tag, hello.identity, now)};
}

// Handles a message that a hub forwards for a rank. An empty one means that the rank disconnected.
void Channel::onMemberSays(
    PeerId hub, HubMember member, std::optional<Message>&& message, Millis now) {
  Roster& roster = coordinator_->roster;
  const auto known = routes_.peerOf(hub, member);
  if (known && message) {
    coordinator_->onMessage(*known, std::move(*message), now);
  } else if (known) {
    routes_.removeMember(*known);
    roster.onClosed(*known, now);
  } else if (const auto* hello = message ? std::get_if<Hello>(&*message) : nullptr) {
    const PeerId peer = ++lastTag_;
    routes_.addMember(hub, member, peer);
    // A forwarding rank that was frozen sends stale greetings, of ranks that have reconnected.
    const auto outcome = roster.isConnected(hello->identity.rank)
                             ? Welcome::Outcome::Standby
                             : roster.admit(peer, hello->identity, now);
    send(peer, encode(Welcome{outcome}));
    if (outcome == Welcome::Outcome::Accepted) {
      coordinator_->onJoined(peer, now);
    }
  }
}

void Channel::serveCrowd(Millis now) {
  const auto tags = crowd_ && !guests_.empty() ? crowd_->wait(0) : std::vector<uint64_t>{};
  crowdIsWaiting_ = tags.size() == EventLoop::kMostEvents;
  for (const uint64_t tag : tags) {
    serveGuest(tag, now);
  }
}

void Channel::serveGuest(uint64_t tag, Millis now) {
  Guest& guest = guests_.at(tag);
  bool stays = true;
  guest.link->serve([&](Message message) {
    if (const auto* bundle = std::get_if<Bundle>(&message);
        bundle != nullptr && routes_.isHub(tag)) {
      unpack(*bundle, [&](HubMember member, std::string_view body) {
        onMemberSays(tag, member, decode(body, &pool_), now);
      });
    } else if (guest.admitted) {
      coordinator_->onMessage(tag, std::move(message), now);
    } else if (guest.deposits) {
      if (std::holds_alternative<Verdict>(message)) {
        handle_(std::move(message));
      }
    } else if (stays) {
      stays = greet(tag, guest, message, now);
    }
  });
  if (!stays || guest.link->isDown()) {
    dropGuest(tag, now);
  } else if (guest.forHub) {
    hub_.adopt(tag, std::move(guest.link), *guest.forHub, now);
    dropGuest(tag, now);
  }
}

void Channel::dropGuest(uint64_t tag, Millis now) {
  strangers_.erase(tag);
  guests_.erase(tag);
  coordinator_->roster.onClosed(tag, now);
  for (const PeerId member : routes_.removeHub(tag)) {
    coordinator_->roster.onCutOff(member, now);
  }
}

void Channel::lead(Millis now) {
  leads_ = true;
  coordinator_->roster.admit(kSelf, self_, now);
  coordinator_->roster.takeOver(now);
  handle_(Welcome{});
  for (Verdict& verdict : coordinator_->verdicts.unreleased(now)) {
    report(std::move(verdict));
  }
}

void Channel::stepDown() {
  uplink_.send(encode(coordinator_->warnings.handOver(now_)));
  const Packet redirect = encode(Welcome{Welcome::Outcome::Standby, uplink_.coordinator()});
  for (auto& [tag, guest] : guests_) {
    if (guest.admitted) {
      guest.link->send(redirect);
    }
  }
  std::erase_if(guests_, [](const auto& each) { return each.second.admitted; });
  routes_ = {};
  pool_ = {};
  probes_.clear();
  toSelf_.clear();
  leads_ = false;
  coordinator_ = std::make_unique<Coordinator>(static_cast<Transport&>(*this), self_);
  coordinator_->log.ignoreStrangers();
}

void Channel::onCoordinatorSays(Message message, Millis now) {
  if (auto* handover = std::get_if<Handover>(&message)) {
    coordinator_->inherit(std::move(*handover), now);
    return;
  }
  const auto* step = std::get_if<VerdictStep>(&message);
  if (const auto* verdict = std::get_if<Verdict>(&message)) {
    coordinator_->verdicts.remember(*verdict, now);
  } else if (step != nullptr && step->kind == StepKind::Release) {
    coordinator_->verdicts.noteRelease(*step);
  } else if (const auto* ruling = std::get_if<Ruling>(&message)) {
    if (ruling->kind == Ruling::Kind::Skip) {
      coordinator_->verdicts.forget();
    }
  } else if (const auto* pulse = std::get_if<Pulse>(&message)) {
    uplink_.setSuccessors(pulse->successors);
  } else if (std::holds_alternative<Welcome>(message)) {
    token_ = uplink_.token();
    for (Verdict& unreleased : coordinator_->verdicts.unreleased(now)) {
      uplink_.send(encode(std::move(unreleased)));
    }
    if (leads_) {
      stepDown();
    }
  }
  handle_(std::move(message));
}

void Channel::serve(uint64_t tag, Millis now) {
  now_ = now;
  if (tag == listenerTag_) {
    accept(now);
  } else if (tag == uplinkTag_) {
    uplink_.serve(now, [&](Message message) {
      if (const auto* bundle = std::get_if<Bundle>(&message)) {
        for (Message& own : hub_.deliver(*bundle, now)) {
          onCoordinatorSays(std::move(own), now);
        }
      } else {
        onCoordinatorSays(std::move(message), now);
      }
    });
  } else if (guests_.contains(tag)) {
    serveGuest(tag, now);
  } else if (const auto probe = probes_.find(tag); probe != probes_.end()) {
    probe->second.link->serve([](const Message&) {});
  } else {
    hub_.serve(tag, now);
  }
}

void Channel::tick(Millis now) {
  now_ = now;
  uplink_.tick(now);
  hub_.tick(now);
  if (!leads_ && uplink_.state() == Uplink::State::Alone) {
    lead(now);
  }
  serveCrowd(now);
  while (!strangers_.empty() && strangers_.begin()->second < now) {
    dropGuest(strangers_.begin()->first, now);
  }
  if (now >= listensAgainAt_) {
    listensAgainAt_ = kNever;
    loop_.watch(listener_->descriptor(), listenerTag_, false);
  }
  if (!leads_) {
    checkProbes(now);
  }
  for (bool again = leads_; again;) {
    for (const uint64_t tag : std::exchange(overflowed_, {})) {
      dropGuest(tag, now);
    }
    checkProbes(now);
    coordinator_->tick(now);
    sendBundles();
    again = !toSelf_.empty();
    for (const Packet& packet : std::exchange(toSelf_, {})) {
      if (auto message = decode(bodyOf(packet))) {
        handle_(std::move(*message));
      }
    }
  }
}

bool Channel::isBusy() const {
  return isSearching() || crowdIsWaiting_ || !probes_.empty() || hub_.isBusy() ||
         !routes_.isFlushed() || (leads_ && (coordinator_->isBusy() || !toSelf_.empty()));
}

bool Channel::canLeave(Millis now) {
  if (!leads_) {
    return isFollowing() && hub_.isIdle();
  }
  const auto isFlushed = [](const auto& each) { return each.second.link->isFlushed(); };
  return coordinator_->canLeave(now) && toSelf_.empty() && routes_.isFlushed() &&
         std::all_of(guests_.begin(), guests_.end(), isFlushed);
}

} // namespace watchdog

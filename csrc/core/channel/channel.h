#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <unordered_map>

#include "core/channel/hub.h"
#include "core/channel/hub_routes.h"
#include "core/channel/link.h"
#include "core/channel/uplink.h"
#include "core/coordinator/coordinator.h"
#include "core/coordinator/shared_pool.h"

namespace watchdog {

// A Channel holds one rank's connections to the other ranks' watchdogs. Every rank listens, and
// acts as the coordinator whenever it follows no other, if only for itself.
class Channel : private Transport {
 public:
  // Connections that have not sent the job's secret may outnumber the ranks by this many, and then
  // the oldest is dropped. The limit counts the ranks because all may connect before any speaks.
  static constexpr size_t kSpareStrangers = 128;

  // A handler gets the coordinator's messages. After a Welcome, the rank must send its state anew.
  using Handler = std::function<void(Message)>;

  // The channel listens at `self.address.host`, unless that is empty. In the event loop, it uses
  // kTags tags from `firstTag` on.
  static constexpr uint64_t kTags = uint64_t{1} << 32U;
  Channel(EventLoop& loop, Identity self, Handler handle, uint64_t firstTag = kTags);
  ~Channel() override;

  // Starts to connect to a coordinator. `isSearching` is true until that succeeds or fails.
  void follow(const Address& coordinator, const Token& token, Millis now);
  bool isSearching() const {
    return uplink_.state() == Uplink::State::Searching;
  }
  bool isFollowing() const {
    return uplink_.state() == Uplink::State::Attached;
  }

  size_t connections() const {
    return guests_.size();
  }

  // Sends a message to the coordinator. The message is dropped while there is none.
  void report(Message message);
  // Tells the coordinator and its standby ranks of a death, because any of them may die next.
  void reportDeath(const Identity& dead, const Death& death);
  // Handles an event of the loop, and ignores the tags of other channels.
  void serve(uint64_t tag, Millis now);
  void tick(Millis now);
  bool isBusy() const;
  bool isCalm() const {
    return !leads_ || coordinator_->isCalm();
  }

  // Returns whether this rank could exit now without losing news that the others need.
  bool canLeave(Millis now);
  // Keeps our port open until the process ends, or peers would take this rank for dead.
  void leakListener();

  const Identity& self() const {
    return self_;
  }
  const Token& token() const {
    return token_;
  }

 private:
  struct Guest {
    std::unique_ptr<Link> link;
    bool admitted = false;
    bool deposits = false; // The client has connected only to leave a verdict.
    std::optional<Hello> forHub; // This is set if the client asks us to forward its messages.
  };
  struct Probe {
    Rank rank = kNoRank; // This is kNoRank if we only connect to report a rank's death.
    std::unique_ptr<Link> link;
    Millis deadline = 0;
    uint64_t verdict = 0; // If we connect to leave a verdict, this is its id.
    Packet packet; // The encoded verdict is kept, to be sent again if the connection is reset.
    Address address;
    int dials = 0;
  };

  void send(PeerId peer, const Packet& packet) override;
  void probe(Rank rank, const Address& address) override;
  void deposit(const Identity& rank, const Verdict& verdict) override;

  Identity listen(Identity self);
  void sendOnLink(PeerId peer, const Packet& packet);
  void sendBundles();
  void accept(Millis now);
  void serveCrowd(Millis now);
  void serveGuest(uint64_t tag, Millis now);
  bool greet(uint64_t tag, Guest& guest, const Message& message, Millis now);
  Welcome welcomeFor(uint64_t tag, const Hello& hello, Millis now);
  void onMemberSays(PeerId hub, HubMember member, std::optional<Message>&& message, Millis now);
  void dropGuest(uint64_t tag, Millis now);
  void onCoordinatorSays(Message message, Millis now);
  void lead(Millis now);
  void stepDown();
  void dialToDeposit(uint64_t tag, Probe& probe);
  bool isOver(const Probe& probe, Millis now);
  void checkProbes(Millis now);

  EventLoop& loop_;
  const uint64_t listenerTag_;
  const uint64_t uplinkTag_;
  // A large job's connections go in this second loop, which is polled once a tick. Waking the
  // monitor for each message would cost more.
  std::unique_ptr<EventLoop> crowd_;
  bool crowdIsWaiting_ = false;
  std::unique_ptr<Socket> listener_;
  const Identity self_;
  Token token_;
  Handler handle_;
  Uplink uplink_;
  Hub hub_{uplink_};
  HubRoutes routes_;
  SharedPool pool_;
  std::unique_ptr<Coordinator> coordinator_;
  bool leads_ = false;
  Millis now_ = 0;
  Millis listensAgainAt_ = kNever;
  uint64_t lastTag_;
  std::unordered_map<uint64_t, Guest> guests_;
  // These connections, by tag, are dropped at the given time unless they have joined as a rank.
  std::map<uint64_t, Millis> strangers_;
  std::vector<uint64_t> overflowed_;
  std::map<uint64_t, Probe> probes_;
  std::deque<Packet> toSelf_;
};

} // namespace watchdog

#pragma once

#include <functional>

#include "core/coordinator/messages.h"

namespace watchdog {

// Batches the messages that one rank, the hub, forwards between its host and the coordinator.
class Bundler {
 public:
  // Queues a message to or from `member`, and returns its size without the prefix that it shares
  // with the previous one. A null packet says that the member's connection has ended.
  size_t add(HubMember member, const Packet& packet);
  // Returns the Bundles gathered so far, in order. Each is small enough to be sent as one message.
  std::vector<Packet> take();

  bool isEmpty() const {
    return full_.empty() && bundle_.items.empty();
  }
  size_t size() const {
    return bundle_.items.size();
  }

 private:
  void seal();

  std::vector<Packet> full_;
  Bundle bundle_;
  Packet last_;
  // This is the size that the packets in `bundle_` had before their common prefixes were cut.
  size_t bytes_ = 0;
};

// Calls `handle` with each message's body. An empty one says that the member has disconnected.
void unpack(const Bundle& bundle, const std::function<void(HubMember, std::string_view)>& handle);

} // namespace watchdog

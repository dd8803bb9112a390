#pragma once

#include <functional>
#include <optional>
#include <span>

#include "core/model/snapshot.h"

namespace watchdog {

// Given the first bytes of the object that handles a socket, returns nothing if the socket is
// another group's, and otherwise the rank at its other end, or kNoRank if that is unknown.
using PeerOfSocket = std::function<std::optional<Rank>(std::span<const uintptr_t> handler)>;

// Returns how long the sockets that `peerOf` accepts have been idle, and which peers may still
// deliver data. Gloo hides its sockets, and its locks may be held for ever. But it registers each
// open one with epoll, and the kernel lists those with the address of their handlers.
Traffic observeGlooSockets(const PeerOfSocket& peerOf);

} // namespace watchdog

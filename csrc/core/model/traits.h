#pragma once

#include <cstdint>
#include <initializer_list>

#include "core/model/fields.h"

namespace watchdog {

// Trait says what a backend can do. The core asks for these traits, and never which backend it is.
enum class Trait : uint8_t {
  // Calls run in order on a GPU stream, and wait for their peers even if no thread waits for them.
  OrderedByStream,
  // The backend matches collectives by a count of its own, which includes calls that we never saw.
  PairsByCount,
  // The backend's timeout is an error that a job may catch and survive.
  DeadlineCanBeCaught,
  // The timeout applies to each message of a call, and starts once earlier calls have ended.
  TimesEachMessage,
  // One waiting thread can be freed with an error while the group's other calls go on. Without this
  // trait, only an abort frees the thread, and that ends all calls with garbage.
  CanReleaseWaiter,
  // Aborting the communicator breaks every other communicator that has this trait.
  SharesAbort,
  // The backend nearly always raises when a peer is gone, and drops a call that nobody waits for.
  // Without this trait, an error from the backend is rare, and leaves wrong values behind.
  NoticesLostPeer,
  // The backend checks no arguments, so mismatched calls can complete with wrong values.
  ComparesNothing,
  // A small send, even within an all_to_all, can end before its receive is made.
  BuffersSends,
  // The backend would write a Flight Recorder dump at its own timeout.
  DumpsAtTimeout,
  // We do not intercept the calls, and only read the backend's record of them now and then. We
  // therefore miss some calls, and can neither free a waiting thread nor move a deadline.
  Polled,
  // Collectives match by name, in any order, as Horovod's do. Each name has its own count.
  MatchesByName,
  // We see calls begin but not end. The latest counts as unfinished until every member has made it.
  HidesEnds,
  // A library outside torch reports the calls to us. Its errors are no proof of a hang.
  Declared,
  // We hear of a call's end only from wait(), so a call that no thread waits for is never stuck.
  EndsOnlyInWait,
  // Members may wait on purpose, so enable()'s timeout applies only under timeout_scope="all".
  MayIdle,
  // The library that owns the group may abort it and relies on its timeout, so we never move that.
  OwnerKeepsDeadline,
  // A hang on this communicator is only warned of, and its calls never raise our error.
  OnlyWarns,
};

class Traits {
 public:
  constexpr Traits() = default;
  constexpr Traits(std::initializer_list<Trait> traits) {
    for (const Trait trait : traits) {
      add(trait);
    }
  }
  constexpr void add(Trait trait) {
    bits_ |= bitOf(trait);
  }
  constexpr bool has(Trait trait) const {
    return (bits_ & bitOf(trait)) != 0;
  }
  WATCHDOG_FIELDS(bits_)

 private:
  static constexpr uint32_t bitOf(Trait trait) {
    return 1U << static_cast<uint32_t>(trait);
  }
  uint32_t bits_ = 0;
};

} // namespace watchdog

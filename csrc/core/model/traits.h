#pragma once

#include <cstdint>
#include <initializer_list>

#include "core/model/fields.h"

namespace watchdog {

// What a backend does. The core asks for these, and never which backend it is.
enum class Trait : uint8_t {
  // Its calls are queued on a device's stream. They run in order, behind the host, and wait for
  // their peers whether or not a thread waits for them.
  OrderedByStream,
  // It pairs collectives by a count of its own, which also covers calls that we never saw.
  PairsByCount,
  // Its timeout is an error that a job may catch and survive.
  DeadlineCanBeCaught,
  // Its timeout is for each message of a call, and runs from when the calls before it have ended.
  TimesEachMessage,
  // A waiter can be freed with an error, and the lane's other calls go on. Without this, only an
  // abort frees it, which ends all of the lane's calls with garbage.
  CanReleaseWaiter,
  // Aborting it breaks every other lane that has this trait.
  SharesAbort,
  // It nearly always raises by itself when a peer is gone, and drops a call that nobody waits for.
  // Without this, an error of its own is rare, and leaves wrong values behind.
  NoticesLostPeer,
  // Calls that differ in any way can complete together.
  ComparesNothing,
  // A small send, also as part of an all_to_all, can end before its receive is made.
  BuffersSends,
  // It would write a trace for other tools at its own timeout.
  DumpsAtTimeout,
  // We are not in its calls, and only read its own record of them now and then. So we see some
  // calls, late, and can neither free a waiter nor move a deadline.
  Polled,
  // Its collectives meet by their names, in any order. They are counted like transfers, by name.
  MatchesByName,
  // We see its calls begin, and not end. The latest counts as a wait while a member lacks it.
  HidesEnds,
  // Its library tells us of its calls. An error in one may mean anything, so it proves nothing.
  Declared,
  // We hear of a call's end only when a thread waits for it, so no other call counts as a wait.
  EndsOnlyInWait,
  // Its members wait in it on purpose, so a given timeout holds only under timeout_scope="all".
  MayIdle,
  // Its owner may drop or abort it at any time, and counts on its own timeout, so we move none.
  OwnerKeepsDeadline,
  // No verdict fails it.
  OnlyWarns,
};

// The traits of one backend. A plain value, for any thread.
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

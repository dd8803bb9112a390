#pragma once

#include "core/model/traits.h"

namespace watchdog {

// As the c10d adapter describes NCCL, or else Gloo.
constexpr Traits traitsLike(bool nccl) {
  return nccl
             ? Traits{Trait::OrderedByStream, Trait::ComparesNothing, Trait::BuffersSends, Trait::DumpsAtTimeout}
             : Traits{
                   Trait::PairsByCount, Trait::DeadlineCanBeCaught, Trait::TimesEachMessage,
                   Trait::CanReleaseWaiter, Trait::NoticesLostPeer};
}

} // namespace watchdog

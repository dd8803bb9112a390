#pragma once

#include <cstdint>

#include "core/base/timing.h"

namespace watchdog {

// A Ticket names one recorded call in 64 bits, so that a thread can publish what it is blocked on
// with one atomic store. It also serves as the id of the wait for that call. 0 names no call.
struct Ticket {
  uint64_t bits = 0;

  static Ticket of(uint16_t lane, bool transfer, uint64_t index) {
    return {(uint64_t{lane} << 48U) | (uint64_t{transfer} << 47U) | index};
  }
  uint16_t lane() const {
    return static_cast<uint16_t>(bits >> 48U);
  }
  bool isTransfer() const {
    return ((bits >> 47U) & 1U) != 0;
  }
  uint64_t index() const {
    return bits & ((uint64_t{1} << 47U) - 1);
  }
  explicit operator bool() const {
    return bits != 0;
  }
};

// Names consecutive calls that begin and end together, such as the tensors of a coalesced op.
struct Batch {
  Ticket first;
  uint32_t size = 0;
  Micros issuedAt = 0;

  Ticket at(uint32_t offset) const {
    return {first.bits + offset};
  }
};

} // namespace watchdog

#pragma once

#include "core/model/fields.h"

namespace watchdog {

// A value that was inferred, from source text or from a name that looks right, and so may be wrong.
// Whatever is not a Hint was observed. It converts to nothing, so each use of a guess shows.
template <typename Value>
class Hint {
 public:
  Hint() = default;
  explicit Hint(Value guessed) : guessed_(guessed) {}

  Value guess() const {
    return guessed_;
  }
  WATCHDOG_FIELDS(guessed_)

 private:
  Value guessed_{};
};

} // namespace watchdog

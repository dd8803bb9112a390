#pragma once

#include <string>
#include <utility>

#include "core/model/fields.h"

namespace watchdog {

struct Job;
struct Finding;
struct Report;

// The permission to read a Hint. A rule cannot get one.
class AfterTheRules {
  AfterTheRules() = default;
  friend Report composeReport(const Job& job, const Finding& finding, const std::string& headline);
  friend class LastResort; // for a rank that has had its verdict, and whose abort hangs
};

// A value that was inferred, from source text or from a name that looks right, and so may be wrong.
// Whatever is not a Hint was observed.
template <typename Value>
class Hint {
 public:
  Hint() = default;
  explicit Hint(Value guessed) : guessed_(std::move(guessed)) {}

  Value guess(const AfterTheRules& /*permission*/) const {
    return guessed_;
  }
  WATCHDOG_FIELDS(guessed_)

 private:
  Value guessed_{};
};

} // namespace watchdog

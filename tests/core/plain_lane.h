#pragma once

#include "core/record/lane.h"

namespace watchdog {

// A lane with no backend behind it.
class PlainLane : public Lane {
 public:
  using Lane::Lane;
  void release() override {}
  void retire() override {}
  void standDown() override {}

  Batch call(const Record& record) {
    return beginCollective(issued(), record);
  }
};

} // namespace watchdog

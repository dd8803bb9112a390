#pragma once

// Lists the members that cross the wire, in order. Changing a list changes the protocol: raise
// kProtocolVersion with it.
#define WATCHDOG_FIELDS(...)           \
  template <typename Visitor>          \
  void visit(Visitor& visitor) {       \
    visitor(__VA_ARGS__);              \
  }                                    \
  template <typename Visitor>          \
  void visit(Visitor& visitor) const { \
    visitor(__VA_ARGS__);              \
  }

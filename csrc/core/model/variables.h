#pragma once

#include <string>
#include <vector>

#include "core/model/call.h"

namespace watchdog {

// Measure says what is known of a variable's value. The most telling measures come first.
enum class Measure : uint8_t {
  Flag, // The value is True, False or None.
  Integer,
  Length,
  Shape,
  Text, // Only the digest of a text or a path is known.
  Fraction,
  Other, // All that is known is that the value is not None.
  Last = Other,
};

struct Variable {
  std::string name; // This may be an attribute or an item, such as self.state["epoch"].
  Measure measure = Measure::Other;
  std::string value;
  uint32_t digest = 0; // This hashes a text, or the texts in a container in their order.
  bool isFromEndedLoop = false; // Only a `for` loop sets the variable, and that loop has ended.
  bool isBeingReplaced = false; // The line that is running will give the variable its next value.
  WATCHDOG_FIELDS(name, measure, value, digest, isFromEndedLoop, isBeingReplaced)
};

struct SourceLine {
  int32_t number = 0;
  std::string text; // The text keeps its indentation.
  WATCHDOG_FIELDS(number, text)
};

// FrameState holds the variables of a running function, and its lines of code near the present one.
struct FrameState {
  Frame place;
  std::vector<Variable> variables;
  std::vector<SourceLine> source;
  WATCHDOG_FIELDS(place, variables, source)
};

struct ModuleTensor {
  std::string name;
  bool isBuffer = false;
  std::string shape; // This reads "float32[8, 4]".
  int64_t count = 0;
  WATCHDOG_FIELDS(name, isBuffer, shape, count)
};

// ModuleState lists the parameters and buffers of an nn.Module, which is known by its class's name.
struct ModuleState {
  std::string name;
  std::vector<ModuleTensor> tensors;
  WATCHDOG_FIELDS(name, tensors)
};

} // namespace watchdog

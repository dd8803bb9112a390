#pragma once

#include <span>
#include <string_view>

#include "core/model/call.h"

namespace watchdog {

// Of a line of Python, counted from 1, within its function. It goes by indentation alone.
Surroundings findSurroundings(std::span<const std::string_view> lines, int32_t line);

} // namespace watchdog

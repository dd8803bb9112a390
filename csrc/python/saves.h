#pragma once

#include <pybind11/pybind11.h>

namespace watchdog {

// The functions behind Python's guards on saving: the quarantine, and saves that are under way.
void bindSaves(pybind11::module_& module);

} // namespace watchdog

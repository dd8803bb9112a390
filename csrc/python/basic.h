#pragma once

#include <pybind11/pybind11.h>

namespace watchdog {

// The lanes that watchdog/_basic fills.
void bindBasic(pybind11::module_& module);

} // namespace watchdog

#pragma once

#include <pybind11/pybind11.h>

namespace watchdog {

// The functions through which Python tells how the process ends.
void bindExits(pybind11::module_& module);

} // namespace watchdog

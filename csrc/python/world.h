#pragma once

#include <pybind11/pybind11.h>

namespace watchdog {

// The functions through which Python tells of groups that come and go.
void bindWorld(pybind11::module_& module);

} // namespace watchdog

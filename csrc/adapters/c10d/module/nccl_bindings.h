#pragma once

#include <pybind11/pybind11.h>

namespace watchdog {

// What watchdog/_hooks/cuda.py needs, to show us what passes no c10d operator.
void bindNccl(pybind11::module_& module);

} // namespace watchdog

#pragma once

#include <pybind11/pybind11.h>

namespace watchdog {

// What watchdog/_communicator.py and the plugin for NCCL's profiler need.
void bindDeclared(pybind11::module_& module);

} // namespace watchdog

#pragma once

#include "python/convert.h"

namespace watchdog {

// Adds the functions behind watchdog.step(), which only the native adapter supports.
void bindSteps(pybind11::module_& module);
void bindModuleTree(pybind11::module_& module);

} // namespace watchdog

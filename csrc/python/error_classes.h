#pragma once

#include <Python.h>

#include <string_view>

namespace watchdog {

// The class of this name in watchdog/_errors.py, as a borrowed reference. Needs the GIL.
PyObject* errorClass(std::string_view name);

} // namespace watchdog

#pragma once

#include <pybind11/pybind11.h>

namespace watchdog {

// Wrappers for two of torch's functions. They are native so that they add no frame to tracebacks
// and do not shift the stack level of warnings.

// A DataLoader iterator's __next__, as a region that can be overdue.
pybind11::object wrapFetch(pybind11::handle original);
// The autograd engine's entry, so that its threads can borrow the caller's frames.
pybind11::object wrapBackward(pybind11::handle original);

} // namespace watchdog

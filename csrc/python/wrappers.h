#pragma once

#include <pybind11/pybind11.h>

namespace watchdog {

// Wrappers for some of torch's functions. They are native so that they add no frame to tracebacks
// and do not shift the stack level of warnings.

// A DataLoader iterator's __next__, as a region that can be overdue. It counts batches.
pybind11::object wrapFetch(pybind11::handle original);
// The autograd engine's entry, so that its threads can borrow the caller's frames. It counts
// passes.
pybind11::object wrapBackward(pybind11::handle original);
// A method of a store that waits for the keys in its first argument, as a region.
pybind11::object wrapStoreWait(pybind11::handle original);
// A method whose calls are for the module that this attribute of its object names.
pybind11::object wrapForSubject(pybind11::handle original, const pybind11::str& attribute);

} // namespace watchdog

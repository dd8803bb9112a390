#pragma once

#include <pybind11/pybind11.h>

namespace watchdog {

// Before the text of this exception is masked: it may quote a variable with a secret name, from one
// of the user's frames that it has passed. This needs the GIL, and runs none of the job's code.
void noteVariablesBehind(PyObject* error);

void bindSecrets(pybind11::module_& module);

} // namespace watchdog

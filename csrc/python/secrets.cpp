#include <unistd.h>

#include "core/base/secret_names.h"
#include "core/base/secrets.h"
#include "core/base/text.h"
#include "python/bindings.h"
#include "python/frames_layout.h"

namespace py = pybind11;

namespace watchdog {
namespace {

// Python changes the environment under the GIL, so only a thread that holds the GIL may read it.
void noteEnvironment() {
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    const size_t sign = variable.find('=');
    noteVariable(variable.substr(0, sign), variable.substr(sign + 1));
  }
}

py::object ownedOrNull(void* object) {
  PyErr_Clear(); // Reading an unbound variable sets an error.
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(object));
}

py::tuple findSecretNames(py::handle code) {
  py::list names;
  if (isUserFile(textOf(reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename))) {
    for (const char* list : {"co_varnames", "co_cellvars", "co_freevars", "co_names"}) {
      for (const py::handle name : py::tuple(code.attr(list))) {
        if (secrecyOf(textOf(name.ptr())) >= Secrecy::Token) {
          names.append(name);
        }
      }
    }
  }
  return {names};
}

// This dict maps the address of a code object to a weak reference to it, and its secret names.
PyObject* secretNamesByCode = nullptr;

// Returns the names in a code object that look like those of secrets. The search takes
// microseconds, so its result is kept and not worked out again for each exception.
py::tuple secretNamesOf(py::handle code) {
  constexpr size_t kMostKept = 4096;
  const auto known = py::reinterpret_borrow<py::dict>(secretNamesByCode);
  const py::int_ address(reinterpret_cast<uintptr_t>(code.ptr()));
  if (const py::object entry = ownedOrNull(PyObject_GetItem(known.ptr(), address.ptr()));
      entry && py::tuple(entry)[0]().is(code)) {
    return py::tuple(entry)[1];
  }
  if (known.size() >= kMostKept) {
    PyDict_Clear(known.ptr());
  }
  py::tuple names = findSecretNames(code);
  known[address] = py::make_tuple(py::weakref(code), names);
  return names;
}

void noteVariablesOf(PyFrameObject& frame) {
  const py::tuple names = secretNamesOf(ownedOrNull(PyFrame_GetCode(&frame)));
  for (const py::handle name : names) {
    const py::object globals = py::handle(reinterpret_cast<PyObject*>(&frame)).attr("f_globals");
    const py::object local = ownedOrNull(cpython::variableOf(frame, name.ptr()));
    PyObject* value = local ? local.ptr() : PyDict_GetItem(globals.ptr(), name.ptr());
    // In a training script, a `token` without a digit is most likely a word.
    if (value != nullptr && PyUnicode_Check(value) &&
        (isSecretName(textOf(name.ptr())) ||
         textOf(value).find_first_of("0123456789") != std::string_view::npos)) {
      noteVariable(textOf(name.ptr()), textOf(value));
    }
  }
}

} // namespace

void noteVariablesBehind(PyObject* error) {
  constexpr int kMostFrames = 64;
  const py::object first = ownedOrNull(PyException_GetTraceback(error));
  const auto* trace = reinterpret_cast<const PyTracebackObject*>(first.ptr());
  try {
    for (int left = kMostFrames; left > 0 && trace != nullptr && PyTraceBack_Check(trace); --left) {
      noteVariablesOf(*trace->tb_frame);
      trace = trace->tb_next;
    }
  } catch (const std::exception&) {
    // When memory runs out, pybind11 throws a plain C++ error and leaves Python's own set.
    PyErr_Clear(); // Credentials in the usual formats are still masked.
  }
}

void bindSecrets(py::module_& module) {
  secretNamesByCode = py::dict().release().ptr();
  module.def("note_variables_behind", [](py::handle error) {
    if (PyExceptionInstance_Check(error.ptr())) {
      noteVariablesBehind(error.ptr());
    }
  });
  noteEnvironment();
  module.def("note_environment", noteEnvironment);
  module.def(
      "note_variable", [](const Text& name, const Text& value) { noteVariable(name, value); });
  module.def("mask_secrets", [](const Text& text, bool isSource) {
    return py::bytes(maskSecrets(text, isSource ? TextKind::Source : TextKind::Prose));
  });
}

} // namespace watchdog

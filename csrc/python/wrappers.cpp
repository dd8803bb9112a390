// These wrappers of torch's functions are native, so they add no frame to tracebacks or warnings.
#include <pthread.h>

#include "core/base/text.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace watchdog {
namespace {

// Returns the object's attribute if that is a count, and otherwise -1.
int64_t countIn(PyObject* object, PyObject* attribute) {
  PyObject* value = PyObject_GetAttr(object, attribute);
  const int64_t count = value != nullptr && PyLong_Check(value) ? PyLong_AsLongLong(value) : -1;
  Py_XDECREF(value);
  PyErr_Clear();
  return count;
}

// Wraps a DataLoader iterator's __next__, to time the fetch and count the batch. `bound` is a tuple
// of the original method and the attribute of `self` that counts the batches of this pass.
PyObject* fetch(PyObject* bound, PyObject* arguments, PyObject* keywords) {
  PyObject* original = PyTuple_GetItem(bound, 0);
  const auto recorder = PyTuple_Size(arguments) > 0 ? Runtime::current().recorder : nullptr;
  if (!recorder) {
    return PyObject_Call(original, arguments, keywords);
  }
  const int64_t before = countIn(PyTuple_GetItem(arguments, 0), PyTuple_GetItem(bound, 1));
  const SiteId site = currentSite(recorder->sites);
  const WaitId region = recorder->enter({.kind = WaitKind::Loader, .call = {.site = site}});
  PyObject* result = PyObject_Call(original, arguments, keywords);
  if (recorder != Runtime::current().recorder) {
    return result;
  }
  const bool hasEnded = result == nullptr && PyErr_ExceptionMatches(PyExc_StopIteration) != 0;
  recorder->failedWaits += result == nullptr && !hasEnded ? 1 : 0;
  recorder->leave(region);
  if (recorder->thread().regionsOf(WaitKind::Loader) > 0) {
    return result; // A loader inside a dataset is not counted.
  }
  if (result != nullptr) {
    recorder->journal.noteBatch();
  }
  if (before >= 0 && (result != nullptr || hasEnded)) {
    recorder->journal.noteFetch(site, before + (hasEnded ? 0 : 1), hasEnded);
  }
  return result;
}

// Calls our hook and then the original with the same arguments. `bound` is a tuple of the two.
PyObject* callAfterNote(PyObject* bound, PyObject* arguments, PyObject* keywords) {
  PyObject* noted = PyObject_Call(PyTuple_GetItem(bound, 0), arguments, keywords);
  if (noted == nullptr) {
    return nullptr;
  }
  Py_DECREF(noted);
  return PyObject_Call(PyTuple_GetItem(bound, 1), arguments, keywords);
}

// Wraps the autograd engine's entry, so that calls on its threads get backward()'s Python stack.
PyObject* backward(PyObject* original, PyObject* arguments, PyObject* keywords) {
  const auto recorder = Runtime::current().recorder;
  // A nested backward() on an autograd thread still works for the outer one's caller.
  if (!recorder || recorder->thread().isAutograd) {
    return PyObject_Call(original, arguments, keywords);
  }
  recorder->backwardSite = currentSite(recorder->sites);
  recorder->backwardThread = recorder->thread().id;
  if (recorder->journal.backwardPassesRunning++ == 0) {
    recorder->journal.noteBackwardPass();
  }
  PyObject* result = PyObject_Call(original, arguments, keywords);
  --recorder->journal.backwardPassesRunning;
  return result;
}

// Returns a phrase such as `key "a"` or `keys "a", "b", "c" and 3 more`.
std::string keysPhrase(PyObject* keys) {
  const bool isList = keys != nullptr && PyList_Check(keys) && PyList_Size(keys) > 0;
  const Py_ssize_t count = isList ? PyList_Size(keys) : 1;
  std::vector<std::string> shown;
  for (Py_ssize_t at = 0; keys != nullptr && at < std::min<Py_ssize_t>(count, 3); ++at) {
    PyObject* key = isList ? PyList_GetItem(keys, at) : keys;
    if (PyUnicode_Check(key)) {
      shown.push_back(cat('"', printable(textOf(key), 80), '"'));
    }
  }
  const Py_ssize_t more = count - std::ssize(shown);
  return shown.empty() ? "a key"
                       : cat(count > 1 ? "keys " : "key ", join(shown, ", "),
                             more > 0 ? cat(" and ", more, " more") : "");
}

// Wraps a store's blocking method. Only the main thread is timed, because other threads often wait
// there on purpose. A wait inside the set-up of a group is already timed as part of that.
PyObject* waitInStore(PyObject* original, PyObject* arguments, PyObject* keywords) {
  const auto recorder =
      pthread_self() == processHost().mainThread() ? Runtime::current().recorder : nullptr;
  if (!recorder || recorder->thread().regionsOf(WaitKind::Init) +
                           recorder->thread().regionsOf(WaitKind::NewGroup) >
                       0) {
    return PyObject_Call(original, arguments, keywords);
  }
  const WaitId region = recorder->enter(
      {.kind = WaitKind::Store,
       .call = {.site = currentSite(recorder->sites)},
       .name = keysPhrase(PyTuple_Size(arguments) > 1 ? PyTuple_GetItem(arguments, 1) : nullptr)});
  PyObject* result = PyObject_Call(original, arguments, keywords);
  if (recorder == Runtime::current().recorder) {
    recorder->failedWaits += result == nullptr ? 1 : 0;
    recorder->leave(region);
  }
  return result;
}

// Calls a module's method, and labels the collectives made inside it with that module's name.
// `bound` is a tuple of the original method and the attribute of `self` that holds the name.
PyObject* callForSubject(PyObject* bound, PyObject* arguments, PyObject* keywords) {
  PyObject* original = PyTuple_GetItem(bound, 0);
  const auto recorder = PyTuple_Size(arguments) > 0 ? Runtime::current().recorder : nullptr;
  if (!recorder) {
    return PyObject_Call(original, arguments, keywords);
  }
  PyObject* name = PyObject_GetAttr(PyTuple_GetItem(arguments, 0), PyTuple_GetItem(bound, 1));
  SubjectId subject = 0;
  if (name == nullptr) {
    PyErr_Clear();
  } else if (PyUnicode_Check(name)) {
    subject =
        recorder->journal.subjectNamed(textOf(name).empty() ? "the root module" : textOf(name));
  }
  Py_XDECREF(name);
  const SubjectId outer = std::exchange(recorder->thread().subject, subject);
  PyObject* result = PyObject_Call(original, arguments, keywords);
  if (recorder == Runtime::current().recorder) {
    recorder->thread().subject = outer;
  }
  return result;
}

py::object owned(PyObject* made) {
  if (made == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(made);
}

template <PyCFunctionWithKeywords wrapper>
py::object functionOf(const char* name, py::handle bound) {
  static PyMethodDef definition{name, asMethod(wrapper), METH_VARARGS | METH_KEYWORDS, nullptr};
  return owned(PyCFunction_New(&definition, bound.ptr()));
}

template <PyCFunctionWithKeywords wrapper>
py::object methodOf(const char* name, py::handle bound) {
  return owned(PyInstanceMethod_New(functionOf<wrapper>(name, bound).ptr()));
}

} // namespace

void bindWrappers(py::module_& module) {
  module.def("wrap_fetch", [](py::handle original, const py::str& attribute) {
    return methodOf<fetch>("__next__", py::make_tuple(original, attribute));
  });
  module.def("wrap_with_note", [](py::handle original, py::handle note) {
    return methodOf<callAfterNote>("call_after_note", py::make_tuple(note, original));
  });
  module.def("wrap_backward", [](py::handle original) {
    return functionOf<backward>("backward", original);
  });
  module.def("backward_phase", whileRunning(+[](const Runtime& it) {
               return it.recorder->journal.phase();
             }));
  module.def("wrap_store_wait", [](py::handle original) {
    return methodOf<waitInStore>("wait_in_store", original);
  });
  module.def("wrap_for_subject", [](py::handle original, const py::str& attribute) {
    return methodOf<callForSubject>("call_for_module", py::make_tuple(original, attribute));
  });
}

} // namespace watchdog

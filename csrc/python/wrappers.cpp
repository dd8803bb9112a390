#include "python/wrappers.h"

#include "core/monitor/runtime.h"
#include "python/frames.h"

namespace py = pybind11;

namespace watchdog {
namespace {

PyObject* fetch(PyObject* original, PyObject* arguments, PyObject* keywords) {
  const auto recorder = Runtime::current().recorder;
  const WaitId region =
      recorder ? recorder->enter({.kind = WaitKind::Loader, .site = currentSite(recorder->sites)})
               : 0;
  PyObject* result = PyObject_Call(original, arguments, keywords);
  if (recorder && recorder == Runtime::current().recorder) {
    recorder->failedWaits +=
        result == nullptr && PyErr_ExceptionMatches(PyExc_StopIteration) == 0 ? 1 : 0;
    recorder->leave(region);
  }
  return result;
}

PyObject* backward(PyObject* original, PyObject* arguments, PyObject* keywords) {
  const auto recorder = Runtime::current().recorder;
  // A nested backward() on an autograd thread still works for the outer one's caller.
  if (recorder && !recorder->thread().isAutograd) {
    recorder->backwardSite = currentSite(recorder->sites);
    recorder->backwardThread = recorder->thread().id;
  }
  return PyObject_Call(original, arguments, keywords);
}

PyMethodDef definitionOf(const char* name, PyCFunctionWithKeywords function) {
  return {
      name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
      METH_VARARGS | METH_KEYWORDS, nullptr};
}

py::object owned(PyObject* made) {
  if (made == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(made);
}

} // namespace

py::object wrapFetch(py::handle original) {
  static PyMethodDef definition = definitionOf("__next__", fetch);
  return owned(PyInstanceMethod_New(owned(PyCFunction_New(&definition, original.ptr())).ptr()));
}

py::object wrapBackward(py::handle original) {
  static PyMethodDef definition = definitionOf("backward", backward);
  return owned(PyCFunction_New(&definition, original.ptr()));
}

} // namespace watchdog

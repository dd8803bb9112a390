#include <algorithm>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "python/bindings.h"
#include "python/frames_layout.h"

namespace py = pybind11;

namespace watchdog {
namespace {

void makePrintable(SeenException& seen) {
  seen.type = printable(seen.type, 100);
  seen.text = printable(seen.text, 300);
  seen.thread = printable(seen.thread, 60);
}

// Joins the exception's string arguments. str() could run the job's code, or wait for a GPU.
std::string plainTextOf(PyObject* error) {
  std::vector<std::string> parts;
  PyObject* arguments = reinterpret_cast<PyBaseExceptionObject*>(error)->args;
  const auto add = [&](PyObject* part) {
    if (part != nullptr && PyUnicode_Check(part)) {
      parts.push_back(printable(textOf(part), 200));
    }
  };
  for (Py_ssize_t at = 0;
       arguments != nullptr && at < std::min<Py_ssize_t>(PyTuple_Size(arguments), 3); ++at) {
    add(PyTuple_GetItem(arguments, at));
  }
  if (PyErr_GivenExceptionMatches(error, PyExc_OSError) != 0) {
    add(reinterpret_cast<PyOSErrorObject*>(error)->filename);
  }
  return join(parts, ": ");
}

const PyCodeObject& codeAt(const PyTracebackObject& trace) {
  PyCodeObject* code = PyFrame_GetCode(trace.tb_frame);
  Py_DECREF(code); // The frame keeps the code object alive.
  return *code;
}

// A path that is not UTF-8 is kept as its bytes, so that the file can still be opened.
std::string fileOf(const PyCodeObject& code) {
  if (const std::string_view file = textOf(code.co_filename); !file.empty()) {
    return std::string(file);
  }
  const auto bytes = py::reinterpret_steal<py::object>(PyUnicode_EncodeFSDefault(code.co_filename));
  PyErr_Clear();
  return bytes ? PyBytes_AsString(bytes.ptr()) : "";
}

const PyTracebackObject* tracebackOf(PyObject* error) {
  PyObject* trace = reinterpret_cast<PyBaseExceptionObject*>(error)->traceback;
  return trace != nullptr && PyTraceBack_Check(trace) ? reinterpret_cast<PyTracebackObject*>(trace)
                                                      : nullptr;
}

// Adds a traceback's innermost frames to `stack` until it has `most`, and then the outermost one.
Stack stackAlong(const PyTracebackObject* trace, size_t most, Stack stack = {}) {
  std::vector<const PyTracebackObject*> links;
  for (; trace != nullptr; trace = trace->tb_next) {
    links.push_back(trace);
  }
  stack.reserve(std::min(stack.size() + links.size(), most + 1));
  for (size_t at = links.size(); at-- > 0;) {
    if (stack.size() < most || at == 0) {
      const PyCodeObject& code = codeAt(*links[at]);
      std::string file = fileOf(code);
      const bool isUsers = isUserFile(file);
      const int line = PyCode_Addr2Line(
          const_cast<PyCodeObject*>(&code), links[at]->tb_lasti); // NOLINT(*-const-cast)
      stack.push_back(
          {std::move(file), std::string(textOf(code.co_name)), std::max(line, 0), isUsers});
    }
  }
  return stack;
}

std::string typeOf(PyObject* error) {
  const std::string_view type = Py_TYPE(error)->tp_name;
  return printable(type.substr(type.rfind('.') + 1), 100);
}

// Records an exception, and returns its key. `inner` has the frames that its traceback lacks.
uint64_t noteException(
    const Runtime& runtime,
    py::handle error,
    Fate fate,
    const Text& text,
    Stack inner,
    const Text& thread) {
  constexpr size_t kMostFrames = 128;
  if (!PyExceptionInstance_Check(error.ptr())) {
    throw py::type_error("not an exception");
  }
  noteVariablesBehind(error.ptr());
  SeenException seen{
      .fate = fate,
      .type = typeOf(error.ptr()),
      .text = printable(text, 300),
      .thread = printable(thread, 60),
      .stack = stackAlong(tracebackOf(error.ptr()), kMostFrames, std::move(inner)),
      .callsBefore = runtime.recorder->callsMade()};
  const uint64_t key = mix(mixText(stackKey(seen.stack), seen.type), static_cast<uint64_t>(fate));
  runtime.recorder->journal.noteException(key, std::move(seen));
  return key;
}

// Returns true for an exception that was already counted in this function: Python reports it again
// at each `with` and `finally` that it passes. The GIL guards the static state.
bool isPassingThrough(const PyObject* error, uint64_t key, long offset) {
  static std::tuple<const PyObject*, uint64_t, long> first;
  const auto& [firstError, firstKey, firstOffset] = first;
  if (error == firstError && key == firstKey && offset != firstOffset) {
    return true;
  }
  first = {error, key, offset};
  return false;
}

void noteCaught(const PyCodeObject& handler, long offset, PyObject* error) {
  constexpr size_t kMostFrames = 64;
  const PyTracebackObject* trace = tracebackOf(error);
  if (trace == nullptr || PyErr_GivenExceptionMatches(error, PyExc_Exception) == 0 ||
      PyErr_GivenExceptionMatches(error, PyExc_StopIteration) != 0) {
    return;
  }
  const std::string_view file = textOf(handler.co_filename);
  const auto recorder =
      isProgramFile(file, isUserFile(file)) ? Runtime::current().recorder : nullptr;
  if (!recorder) {
    return;
  }
  const PyTracebackObject* origin = trace;
  while (origin->tb_next != nullptr) {
    origin = origin->tb_next;
  }
  const uint64_t key =
      mix(mix(reinterpret_cast<uintptr_t>(&codeAt(*origin)), origin->tb_lasti),
          mix(reinterpret_cast<uintptr_t>(Py_TYPE(error)), reinterpret_cast<uintptr_t>(&handler)));
  const uint64_t calls = recorder->callsMade();
  if (!isPassingThrough(error, mix(key, calls), offset) &&
      !recorder->journal.noteRepeat(key, calls)) {
    noteVariablesBehind(error);
    recorder->journal.noteException(
        key, {.fate = Fate::Caught,
              .type = typeOf(error),
              .text = plainTextOf(error),
              .stack = stackAlong(trace, kMostFrames),
              .callsBefore = calls});
  }
}

// sys.monitoring calls this at every exception handler, so it must be fast and never raise.
PyObject* onExceptionHandled(
    PyObject* /*self*/, PyObject* const* arguments, Py_ssize_t count) noexcept {
  try {
    if (count == 3 && PyCode_Check(arguments[0]) && PyLong_Check(arguments[1]) &&
        PyExceptionInstance_Check(arguments[2])) {
      noteCaught(
          *reinterpret_cast<PyCodeObject*>(arguments[0]), PyLong_AsLong(arguments[1]),
          arguments[2]);
    }
  } catch (const std::bad_alloc&) { // NOLINT(bugprone-empty-catch): a report only loses a detail
  }
  Py_RETURN_NONE;
}

// Python calls this before and after each collection of garbage, with "start" or "stop".
PyObject* noteCollection(
    PyObject* /*self*/, PyObject* const* arguments, Py_ssize_t count) noexcept {
  const bool starts = count > 0 && PyUnicode_Check(arguments[0]) && textOf(arguments[0]) == "start";
  processHost().isCollectingGarbage.store(starts, std::memory_order_relaxed);
  Py_RETURN_NONE;
}

// Before 3.13, f_locals would copy all of a frame's variables, and so keep its tensors alive.
py::object variableOf(py::handle frame, const py::str& name, const py::object& unbound) {
  if (!PyFrame_Check(frame.ptr())) {
    throw py::type_error("not a frame");
  }
  PyObject* value = cpython::variableOf(*reinterpret_cast<PyFrameObject*>(frame.ptr()), name.ptr());
  if (value == nullptr) {
    PyErr_Clear();
    return unbound;
  }
  return py::reinterpret_steal<py::object>(value);
}

void dropSecrets(FrameState& frame) {
  std::erase_if(frame.variables, [](const Variable& each) { return isSecretName(each.name); });
}

void noteLastFrames(const Runtime& runtime, std::vector<FrameState> frames) {
  std::ranges::for_each(frames, dropSecrets);
  runtime.recorder->journal.noteLastFrames(std::move(frames));
}

void withdrawException(const Runtime& runtime, uint64_t key) {
  runtime.recorder->journal.withdrawException(key);
}

void noteStep(const Runtime& runtime) {
  runtime.recorder->journal.noteStep();
}

} // namespace

RankContext printableContext(RankContext context) {
  for (std::string* text : {&context.withoutGradient, &context.awaitedLock}) {
    *text = printable(*text, 300);
  }
  std::ranges::for_each(context.exceptions, makePrintable);
  for (GradientBucket& bucket : context.buckets) {
    bucket.name = printable(bucket.name);
  }
  std::ranges::for_each(context.frames, dropSecrets);
  for (ModuleState& module : context.modules) {
    for (ModuleTensor& tensor : module.tensors) {
      tensor.name = printable(tensor.name);
    }
  }
  return context;
}

void bindRankContext(py::module_& module) {
  py::enum_<Fate>(module, "Fate")
      .value("HANDLING", Fate::Handling)
      .value("KILLED_THREAD", Fate::KilledThread)
      .value("IN_FUTURE", Fate::InFuture)
      .value("OUT_OF_MEMORY", Fate::OutOfMemory);
  py::enum_<Measure>(module, "Measure")
      .value("FLAG", Measure::Flag)
      .value("INTEGER", Measure::Integer)
      .value("LENGTH", Measure::Length)
      .value("SHAPE", Measure::Shape)
      .value("TEXT", Measure::Text)
      .value("FRACTION", Measure::Fraction)
      .value("OTHER", Measure::Other);
  module.def("is_user_file", [](const Text& file) { return isUserFile(file); });
  module.def("is_library_file", [](const Text& file) { return isLibraryFile(file); });
  module.def("note_last_frames", whileRunning(noteLastFrames));
  module.def("note_exception", whileRunning(noteException));
  module.def("withdraw_exception", whileRunning(withdrawException));
  module.def("note_step", whileRunning(noteStep));
  module.def("is_in_backward", [] {
    const auto recorder = Runtime::current().recorder;
    return !recorder || recorder->journal.backwardPassesRunning > 0;
  });
  module.def(
      "variable_of", variableOf, py::arg("frame"), py::arg("name"), py::arg("unbound") = py::none(),
      py::pos_only());
  static std::array<PyMethodDef, 3> methods{
      {{"on_exception_handled", asMethod(onExceptionHandled), METH_FASTCALL, nullptr},
       {"note_collection", asMethod(noteCollection), METH_FASTCALL, nullptr}}};
  if (PyModule_AddFunctions(module.ptr(), methods.data()) != 0) {
    throw py::error_already_set();
  }
}

} // namespace watchdog

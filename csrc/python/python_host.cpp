#include "python/python_host.h"

#include <pthread.h>

#include <csignal>

#include "base/errand.h"
#include "python/error_classes.h"
#include "python/frames.h"
#include "python/gil.h"

namespace py = pybind11;

namespace watchdog {

PyObject* errorClass(std::string_view name) {
  // Late in Python's shut-down, the modules are empty. Until then they keep the class.
  const py::object errors = py::getattr(PythonHost::instance().module(), "errors", py::none());
  const py::object found = py::getattr(errors, std::string(name).c_str(), py::none());
  return found.is_none() ? PyExc_RuntimeError : found.ptr();
}

PythonHost& PythonHost::instance() {
  static auto* const host = new PythonHost;
  return *host;
}

void PythonHost::attach(py::handle module, uint64_t mainThread) {
  module_ = module.inc_ref();
  mainThread_ = mainThread;
  closed_ = false;
  entering_ = 0; // a fork may have inherited a count
}

void PythonHost::close() {
  closed_ = true;
  const GilReleased released;
  pollUntil(300, [&] { return entering_ <= 0; });
}

template <typename Work>
void PythonHost::withGil(const Work& work) {
  ++entering_;
  if (closed_) {
    --entering_;
    return;
  }
  // Not a scope guard: if Python ends this thread, nothing may touch the GIL during the unwinding.
  const PyGILState_STATE state = PyGILState_Ensure();
  std::string failure;
  try {
    work();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  PyGILState_Release(state);
  --entering_;
  if (!failure.empty()) {
    throw std::runtime_error(failure);
  }
}

std::vector<Host::ThreadStack> PythonHost::stacks() {
  return readThreadStacks();
}

std::optional<WorkerState> PythonHost::workerAt(int pid) {
  return readWorker(pid);
}

bool PythonHost::isFinalizing() {
#if PY_VERSION_HEX >= 0x030D0000
  return Py_IsFinalizing() != 0;
#else
  return _Py_IsFinalizing() != 0;
#endif
}

void PythonHost::signalMainThread() {
  if (handlesSignal_ && !isFinalizing()) {
    pthread_kill(mainThread_, SIGURG);
  }
}

std::optional<std::vector<Host::NamedThread>> PythonHost::threads() {
  std::optional<std::vector<NamedThread>> named;
  withGil([&] {
    named.emplace();
    for (const py::handle each : module_.attr("threads")()) {
      const auto fields = each.cast<py::tuple>();
      named->push_back(
          {fields[0].cast<uint64_t>(), fields[1].cast<int>(), fields[2].cast<bool>(),
           fields[3].cast<std::string>()});
    }
  });
  return named;
}

void PythonHost::log(const std::string& text, std::atomic<bool>& taken) {
  withGil([&] {
    if (!taken.exchange(true)) {
      module_.attr("log")(py::bytes(text));
    }
  });
}

void PythonHost::rescue(const std::string& reportJson) {
  withGil([&] { module_.attr("rescue")(reportJson); });
}

void PythonHost::raiseIn(uint64_t ident, std::string_view errorClassName) {
  withGil([&] {
    if (module_.attr("must_be_forced")(ident).cast<bool>()) {
      PyThreadState_SetAsyncExc(ident, errorClass(errorClassName));
    }
  });
}

} // namespace watchdog

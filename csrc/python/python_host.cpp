// Implements the core's Host for CPython, mostly by calling watchdog/_runtime/host.py.
#include <cxxabi.h>
#include <pthread.h>
#include <unistd.h>

#include <csignal>

#include "core/base/detached.h"
#include "core/base/process.h"
#include "core/base/text.h"
#include "core/host/host.h"
#include "core/sample/native_threads.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace watchdog {
namespace {

struct {
  py::handle module;
  std::atomic<uint64_t> mainThread{0};
  // This is CPython's own handler for SIGURG, or null unless that calls our Python handler.
  std::atomic<void (*)(int)> signalHandler{nullptr};
  std::atomic<bool> isClosed{false};
  std::atomic<bool> allowsLooks{false}; // A closed host may still be looked at by a thread of ours.
  std::atomic<int> entering{0};
} attached;

// Making a thread state takes a lock of Python's without the GIL. Before 3.12, a child that is
// forked meanwhile waits for that lock for ever, so a fork waits for us, and we for the fork.
class ForkGuard {
 public:
  ForkGuard() {
    for (++inside_; forking_ > 0; ++inside_) {
      --inside_;
      sleepFor(1);
    }
  }
  ~ForkGuard() {
    --inside_;
  }
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;

  static void install() {
    const auto before = [] {
      ++forking_;
      // The fork's wait is limited, as under tracemalloc the other thread needs the forker's GIL.
      pollUntil(kForkPatience, [] { return inside_ <= 0; });
    };
    [[maybe_unused]] static const bool installed =
        PY_MINOR_VERSION < 12 &&
        pthread_atfork(before, [] { --forking_; }, [] { forking_ = inside_ = 0; }) == 0;
  }

 private:
  static inline std::atomic<int> forking_{0};
  static inline std::atomic<int> inside_{0};
};

PyThreadState* makeThreadState() {
  const ForkGuard guard;
  PyThreadState* state = PyThreadState_New(PyInterpreterState_Main());
  return state != nullptr ? state : throw std::bad_alloc();
}

void (*handlerOfSignal())(int) {
  struct sigaction action = {};
  return sigaction(SIGURG, nullptr, &action) == 0 ? action.sa_handler : nullptr;
}

bool mainThreadBlocksSignal() {
  const uint64_t mask = numberAfter(readFile("/proc/self/status"), "\nSigBlk:", 16);
  return ((mask >> (SIGURG - 1U)) & 1U) != 0;
}

void setHandlesSignal(bool handles) {
  // A later enable() must not take a native library's handler for Python's.
  if (!handles || attached.signalHandler == nullptr) {
    attached.signalHandler = handles ? handlerOfSignal() : nullptr;
  }
}

void enterPython(bool onlyLooks, const std::function<void()>& work) {
  ++attached.entering;
  if (attached.isClosed && !(onlyLooks && attached.allowsLooks)) {
    --attached.entering;
    return;
  }
  // A scope guard would touch the GIL while Python ends this thread by unwinding it.
  PyThreadState* state = makeThreadState();
  PyEval_RestoreThread(state);
  ++processHost().gilTurns;
  std::string failure;
  try {
    work();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  PyThreadState_Clear(state);
  PyThreadState_DeleteCurrent();
  --attached.entering;
  if (!failure.empty()) {
    throw std::runtime_error(failure);
  }
}

void awaitOwnThreads() {
  const GilReleased released;
  pollUntil(kLeavePythonTime, [&] { return attached.entering <= 0; });
}

class PythonHost final : public Host {
 public:
  SiteId currentSite(Sites& sites) override {
    return watchdog::currentSite(sites);
  }

  void* releaseGil() override {
    const PyThreadState* own = Py_IsInitialized() != 0 ? PyGILState_GetThisThreadState() : nullptr;
#if PY_VERSION_HEX >= 0x030D0000
    const bool held = own != nullptr && own == PyThreadState_GetUnchecked();
#else
    const bool held = own != nullptr && own == _PyThreadState_UncheckedGet();
#endif
    return held ? PyEval_SaveThread() : nullptr;
  }

  // Python ends a daemon thread that wants the GIL back during shut-down by unwinding it, which
  // from a destructor aborts the process. This parks the thread instead.
  void retakeGil(void* released) override {
    try {
      PyEval_RestoreThread(static_cast<PyThreadState*>(released));
    } catch (const abi::__forced_unwind&) {
      while (true) {
        pause();
      }
    }
  }

  std::vector<ThreadStack> stacks(const std::vector<uint64_t>& inFull) override {
    if (canReadFrames()) {
      return readThreadStacks(inFull);
    }
    const auto read = [] {
      std::optional<std::vector<ThreadStack>> stacks;
      withGil([&] { stacks = readThreadStacksWithGil(); });
      return stacks;
    };
    // A placeholder thread keeps the rules from concluding that no other thread could make a call.
    const std::vector<ThreadStack> unread{{.stack = {{.file = "<stacks not read>"}}}};
    static OneAtATime python;
    return python.ask("watchdog-gil", kGilPatience / 2, read)
        .value_or(std::nullopt)
        .value_or(unread);
  }

  // Taking the GIL for each sample would slow the job, so without a known layout nothing is read.
  std::function<Stack()> stackReader(uint64_t ident) override {
    return canReadFrames() ? stackReaderOf(ident) : [] { return Stack{}; };
  }

  std::optional<WorkerState> workerAt(int pid) override {
    return readWorker(pid);
  }

  uint64_t mainThread() override {
    return attached.mainThread;
  }

  bool isFinalizing() override {
#if PY_VERSION_HEX >= 0x030D0000
    return Py_IsFinalizing() != 0;
#else
    return _Py_IsFinalizing() != 0;
#endif
  }

  bool canSignalMainThread() override {
    return attached.signalHandler != nullptr && attached.signalHandler == handlerOfSignal() &&
           !mainThreadBlocksSignal();
  }

  void signalMainThread() override {
    if (attached.signalHandler != nullptr && !isFinalizing()) {
      pthread_kill(attached.mainThread, SIGURG);
    }
  }

  void signalMainThreadQuietly() override {
    if (attached.signalHandler != nullptr && !isFinalizing()) {
      PyErr_SetInterruptEx(SIGURG); // This needs no GIL.
    }
  }

  int connectToDeviceReader(const std::string& gpu) override {
    int connection = -1;
    withGil([&] { connection = inPython("connect_to_device_reader")(gpu).cast<int>(); });
    return connection;
  }

  void prepareForAbort() override {
    isPuttingUpGuards = true;
    withGil([&] { inPython("prepare_for_abort")(); });
  }

  std::optional<std::vector<NamedThread>> threads() override {
    std::optional<std::vector<NamedThread>> named;
    enterPython(true, [&] { named = inPython("threads")().cast<decltype(named)>(); });
    if (named) {
      for (NamedThread& each : *named) {
        // After os.fork(), some versions of Python still list the parent's id for the main thread.
        each.tid = each.ident == mainThread() ? tidOf(each.ident) : each.tid;
      }
      addNativeThreads(*named);
    }
    return named;
  }

  RankContext rankContext(bool withActivity) override {
    RankContext rankContext;
    withGil([&] { rankContext = inPython("rank_context")(withActivity).cast<RankContext>(); });
    return printableContext(std::move(rankContext));
  }

  InnerWaits innerWaits() override {
    InnerWaits waits;
    enterPython(true, [&] { waits = inPython("inner_waits")().cast<InnerWaits>(); });
    return waits;
  }

  std::vector<std::string> cachedLines(const Stack& frames) override {
    std::vector<std::string> lines;
    withGil([&] {
      for (const Frame& frame : frames) {
        lines.push_back(inPython("cached_line")(py::bytes(frame.file), frame.line).cast<Text>());
      }
    });
    return lines;
  }

  void log(const LogEntry& entry, std::atomic<bool>& taken) override {
    withGil([&] {
      if (!taken.exchange(true)) {
        inPython("log")(py::bytes(entry.text), entry.event, entry.reportJson, entry.isPrinted);
      }
    });
  }

  void rescue(const std::string& reportJson) override {
    withGil([&] { inPython("rescue")(reportJson); });
  }

  void raiseIn(
      uint64_t ident, std::string_view errorClass, const std::atomic<bool>* isOver) override {
    withGil([&] {
      if ((isOver == nullptr || !*isOver) && inPython("must_be_forced")(ident).cast<bool>()) {
        PyThreadState_SetAsyncExc(ident, inPython("errors").attr(py::str(errorClass)).ptr());
      }
    });
  }

  void raiseInTask(uint64_t ident, std::string_view errorClass) override {
    withGil([&] {
      if (inPython("is_in_task")(ident).cast<bool>()) {
        PyThreadState_SetAsyncExc(ident, inPython("errors").attr(py::str(errorClass)).ptr());
      }
    });
  }
};

} // namespace

void attachHost(py::handle module, uint64_t mainThread) {
  ForkGuard::install();
  attached.module = module.inc_ref();
  attached.mainThread = mainThread;
  attached.isClosed = false;
  attached.entering = 0; // A forked child may have inherited its parent's count.
}

void closeHost() {
  attached.isClosed = true;
  awaitOwnThreads();
  // A later exit hook may hang, so looks go on. Python frees the arguments of all exit hooks once
  // the last has returned, and before it ends any thread.
  const py::capsule endOfHooks([] {
    attached.allowsLooks = false;
    awaitOwnThreads();
  });
  py::module_::import("atexit").attr("register")(py::type::of(py::str()), endOfHooks);
  attached.allowsLooks = true;
}

void withGil(const std::function<void()>& work) {
  enterPython(false, work);
}

py::object inPython(const char* name) {
  return attached.module.attr(name);
}

void bindHost(py::module_& module) {
  static auto* const host = new PythonHost;
  setProcessHost(*host);
  module.def("set_handles_signal", setHandlesSignal);
  module.def("can_signal_main_thread", [] { return host->canSignalMainThread(); });
  // Python does not know of a handler that a native library has installed since it started.
  module.def("is_signal_free", [] { return handlerOfSignal() == SIG_DFL; });
}

} // namespace watchdog

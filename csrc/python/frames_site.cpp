// A thread's own frames stand still and keep their code alive, so this file reads them directly.

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>

#include "core/base/hash.h"
#include "core/base/timing.h"
#include "python/frames_decoder.h"

namespace watchdog {
namespace {

// After its exit hooks, Python frees the frames of daemon threads, even those running without the
// GIL. Our hook therefore waits for threads that are reading theirs, and lets no more begin.
class OwnFramesGuard {
 public:
  OwnFramesGuard() {
    ++readers_;
  }
  OwnFramesGuard(const OwnFramesGuard&) = delete;
  OwnFramesGuard& operator=(const OwnFramesGuard&) = delete;
  ~OwnFramesGuard() {
    --readers_;
  }

  bool mayRead() const {
    const pthread_t exiting = exiting_;
    return (exiting == pthread_t{} || exiting == pthread_self()) && !cpython::isFinalizing();
  }

  static PyObject* onExit(PyObject* /*self*/, PyObject* /*unused*/) {
    exiting_ = pthread_self();
    const GilReleased released; // A reader may be waiting for the GIL.
    for (int millis = 0; millis < kExitStepTime && readers_ > 0; ++millis) {
      usleep(1000);
    }
    Py_RETURN_NONE;
  }

  static void inForkedChild() {
    readers_ = 0;
  }

 private:
  static inline std::atomic<int> readers_{0};
  static inline std::atomic<pthread_t> exiting_{};
};

[[gnu::noinline]] SiteId siteThroughPublicApi(Sites& sites) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  Stack stack = publicStack(PyEval_GetFrame());
  PyGILState_Release(gil);
  return stack.empty() ? 0 : sites.intern(stackKey(stack), [&] { return stack; });
}

#if WATCHDOG_KNOWS_FRAMES

constexpr size_t kMostOwnLinks = 2 * kMostStackFrames; // Each frame may have a shim frame.

uint64_t bitsOf(const void* address) {
  return reinterpret_cast<uintptr_t>(address);
}

uint64_t foldedProduct(uint64_t left, uint64_t right) {
  const auto product =
      static_cast<__uint128_t>(left ^ 0x9e3779b97f4a7c15ULL) * (right ^ 0xbf58476d1ce4e5b9ULL);
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64U);
}

#if PY_MINOR_VERSION >= 12

// Returns a hash that tells a code object from a freed one that had the same address.
uint64_t identityOf(const PyCodeObject& code) {
  return code.co_version;
}

#else

// Hashes only the size, and the first and last words, to stay quick.
uint64_t glanceAt(const void* data, size_t size) {
  uint64_t first = 0;
  uint64_t last = 0;
  if (size < sizeof first) {
    std::memcpy(&first, data, size);
  } else {
    std::memcpy(&first, data, sizeof first);
    std::memcpy(&last, past(data, size - sizeof last), sizeof last);
  }
  return foldedProduct(first, last) + size;
}

// Returns a hash that tells a code object from a freed one that had the same address. Code run by
// exec() is freed with its file name and line table, so there we hash their contents.
uint64_t identityOf(const PyCodeObject& code) {
  uint64_t file = bitsOf(code.co_filename);
  uint64_t table = bitsOf(code.co_linetable);
  if ((code.co_flags & CO_OPTIMIZED) == 0) [[unlikely]] {
    PyObject* name = code.co_filename;
    file += glanceAt(PyUnicode_DATA(name), PyUnicode_GET_LENGTH(name) * PyUnicode_KIND(name));
    table += glanceAt(PyBytes_AS_STRING(code.co_linetable), PyBytes_GET_SIZE(code.co_linetable));
  }
  return bitsOf(code.co_name) + std::rotl(file, 16) + std::rotl(table, 32) +
         std::rotl(static_cast<uint64_t>(code.co_firstlineno), 48);
}

#endif

// Hashes the thread's frames. The multiplications are independent, to keep each call cheap.
uint64_t fingerprintOf(const cpython::RawFrame* frame) {
  uint64_t sum = 0;
  for (size_t left = kMostOwnLinks; frame != nullptr && left > 0; --left) {
    if (const PyCodeObject* code = cpython::codeOf(*frame)) {
      const auto offset = static_cast<uint64_t>(cpython::offsetInCode(*frame));
      sum = 5 * sum + foldedProduct(bitsOf(code) + std::rotl(offset, 47), identityOf(*code));
    }
    frame = cpython::callerOf(*frame);
  }
  return mix(0, sum);
}

[[gnu::noinline]] Stack readOwnStack(const cpython::RawFrame* innermost) {
  const Memory memory;
  FrameDecoder decoder(memory);
  FrameDecoder::Chain chain;
  decoder.follow(innermost, kMostOwnLinks, chain);
  Stack stack;
  decoder.decode(chain, stack);
  return stack;
}

#endif

} // namespace

void guardSitesAtExit() {
  pthread_atfork(nullptr, nullptr, OwnFramesGuard::inForkedChild);
  static PyMethodDef method{"stop_reading_frames", OwnFramesGuard::onExit, METH_NOARGS, nullptr};
  PyObject* hook = PyCFunction_New(&method, nullptr);
  PyObject* atexit = hook != nullptr ? PyImport_ImportModule("atexit") : nullptr;
  PyObject* result =
      atexit != nullptr ? PyObject_CallMethod(atexit, "register", "O", hook) : nullptr;
  if (result == nullptr) {
    PyErr_Clear(); // Without the hook, mayRead() still catches nearly every exit.
  }
  Py_XDECREF(result);
  Py_XDECREF(atexit);
  Py_XDECREF(hook);
}

SiteId currentSite(Sites& sites) {
  const OwnFramesGuard guard;
  const PyThreadState* state = guard.mayRead() ? PyGILState_GetThisThreadState() : nullptr;
  if (state == nullptr) {
    return 0;
  }
#if WATCHDOG_KNOWS_FRAMES
  if (canReadFrames()) [[likely]] {
    const cpython::RawFrame* innermost = *cpython::innermostSlot(state, *state);
    const auto read = [innermost] { return readOwnStack(innermost); };
    return innermost != nullptr ? sites.intern(fingerprintOf(innermost), read) : 0;
  }
#endif
  return siteThroughPublicApi(sites);
}

} // namespace watchdog

#pragma once

#include <Python.h>
#include <cxxabi.h>
#include <unistd.h>

#include <optional>

namespace watchdog {

// Python ends a daemon thread that wants the GIL back during shut-down by unwinding it, which from
// pybind11's gil_scoped_release aborts the process. This parks the thread instead.
class GilReleased {
 public:
  GilReleased() : state_(PyEval_SaveThread()) {}
  ~GilReleased() {
    try {
      PyEval_RestoreThread(state_);
    } catch (const abi::__forced_unwind&) {
      while (true) {
        pause();
      }
    }
  }
  // For code that torch calls sometimes with the GIL and sometimes without.
  static std::optional<GilReleased> ifHeld() {
    const PyThreadState* own = Py_IsInitialized() != 0 ? PyGILState_GetThisThreadState() : nullptr;
#if PY_VERSION_HEX >= 0x030D0000
    const bool held = own != nullptr && own == PyThreadState_GetUnchecked();
#else
    const bool held = own != nullptr && own == _PyThreadState_UncheckedGet();
#endif
    return held ? std::optional<GilReleased>(std::in_place) : std::optional<GilReleased>();
  }
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;

 private:
  PyThreadState* state_;
};

} // namespace watchdog

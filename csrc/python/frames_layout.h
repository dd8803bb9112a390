#pragma once

// These functions find the fields of CPython's frames. They follow no pointer, so work on a copy.

#include <Python.h>

// On a Python newer than 3.15, frames are read only through the public API.
#ifndef WATCHDOG_KNOWS_FRAMES
#define WATCHDOG_KNOWS_FRAMES (PY_MINOR_VERSION <= 15)
#endif

#if PY_MINOR_VERSION == 10
#include <frameobject.h>
#elif WATCHDOG_KNOWS_FRAMES
#define Py_BUILD_CORE
#if PY_MINOR_VERSION < 14
#include <internal/pycore_frame.h>
#else
#include <internal/pycore_interpframe_structs.h>
#endif
#undef Py_BUILD_CORE
#endif

#include <cstddef>
#include <cstdint>

#include "python/frames.h"

namespace watchdog::cpython {

#if WATCHDOG_KNOWS_FRAMES

constexpr int64_t kInstructionBytes = 2;

// Returns the object in a frame's slot. From 3.14, the slot's lowest bit marks a borrowed object.
inline const PyObject* objectIn(uintptr_t slot) {
  return reinterpret_cast<const PyObject*>(slot & ~uintptr_t{1});
}

#if PY_MINOR_VERSION == 10

using RawFrame = PyFrameObject;
constexpr size_t kLocalsOffset = offsetof(RawFrame, f_localsplus);

inline const RawFrame* callerOf(const RawFrame& frame) {
  return frame.f_back;
}
inline const PyCodeObject* codeOf(const RawFrame& frame) {
  return frame.f_code;
}
// The offset is in bytes, and negative before the first instruction.
inline int64_t offsetInCode(const RawFrame& frame) {
  return frame.f_lasti * kInstructionBytes;
}
inline bool hasStarted(const RawFrame& /*frame*/, const PyCodeObject& /*code*/) {
  return true;
}

#else

using RawFrame = _PyInterpreterFrame;
constexpr size_t kLocalsOffset = offsetof(RawFrame, localsplus);

inline const RawFrame* callerOf(const RawFrame& frame) {
  return frame.previous;
}

// Returns null for the shim frame that marks a call from C.
inline const PyCodeObject* codeOf(const RawFrame& frame) {
#if PY_MINOR_VERSION == 11
  return frame.f_code;
#elif PY_MINOR_VERSION == 12
  return frame.owner == FRAME_OWNED_BY_CSTACK ? nullptr : frame.f_code;
#elif PY_MINOR_VERSION == 13
  return frame.owner == FRAME_OWNED_BY_CSTACK
             ? nullptr
             : reinterpret_cast<const PyCodeObject*>(frame.f_executable);
#else
  return frame.owner >= FRAME_OWNED_BY_INTERPRETER
             ? nullptr
             : reinterpret_cast<const PyCodeObject*>(objectIn(frame.f_executable.bits));
#endif
}

// The offset is in bytes, and negative before the first instruction.
inline int64_t offsetInCode(const RawFrame& frame) {
#if PY_MINOR_VERSION < 13
  const auto instruction = reinterpret_cast<uintptr_t>(frame.prev_instr);
#else
  const auto instruction = reinterpret_cast<uintptr_t>(frame.instr_ptr);
#endif
  return static_cast<int64_t>(
      instruction - reinterpret_cast<uintptr_t>(codeOf(frame)) -
      offsetof(PyCodeObject, co_code_adaptive));
}

// Python hides a frame that is still being set up.
inline bool hasStarted(const RawFrame& frame, const PyCodeObject& code) {
  return frame.owner == FRAME_OWNED_BY_GENERATOR ||
         offsetInCode(frame) >= code._co_firsttraceable * kInstructionBytes;
}

#endif

// Returns where a thread keeps its innermost frame. `state` is the state at `address`, or a copy.
inline const RawFrame* const* innermostSlot(
    [[maybe_unused]] const PyThreadState* address, [[maybe_unused]] const PyThreadState& state) {
#if PY_MINOR_VERSION == 10
  const auto slot = reinterpret_cast<uintptr_t>(address) + offsetof(PyThreadState, frame);
#elif PY_MINOR_VERSION < 13
  const auto slot = reinterpret_cast<uintptr_t>(state.cframe) + offsetof(_PyCFrame, current_frame);
#else
  const auto slot = reinterpret_cast<uintptr_t>(address) + offsetof(PyThreadState, current_frame);
#endif
  return reinterpret_cast<const RawFrame* const*>(slot);
}

#endif // WATCHDOG_KNOWS_FRAMES

// Returns a new reference to a local variable of a live frame, or null, perhaps with a Python error
// set. The caller must hold the GIL.
inline PyObject* variableOf(PyFrameObject& frame, PyObject* name) {
#if PY_MINOR_VERSION >= 12
  return PyFrame_GetVar(&frame, name);
#else
  if (!canReadFrames()) {
    return nullptr;
  }
#if PY_MINOR_VERSION == 10
  PyObject* value = nullptr;
  PyObject** slot = frame.f_localsplus;
  const PyCodeObject& code = *frame.f_code;
  for (PyObject* names : {code.co_varnames, code.co_cellvars, code.co_freevars}) {
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(names); ++at, ++slot) {
      value = PyUnicode_Compare(PyTuple_GET_ITEM(names, at), name) == 0 ? *slot : value;
    }
  }
#else
  const Py_ssize_t at = PySequence_Index(frame.f_frame->f_code->co_localsplusnames, name);
  const bool isCleared = frame.f_frame->stacktop == 0;
  PyObject* value = at >= 0 && !isCleared ? frame.f_frame->localsplus[at] : nullptr;
#endif
  return Py_XNewRef(value != nullptr && PyCell_Check(value) ? PyCell_GET(value) : value);
#endif
}

inline bool isFinalizing() {
#if PY_MINOR_VERSION < 13
  return _Py_IsFinalizing() != 0;
#else
  return Py_IsFinalizing() != 0;
#endif
}

} // namespace watchdog::cpython

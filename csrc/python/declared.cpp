#include "adapters/portable/declared_lane.h"
#include "adapters/portable/nccl_profiler.h"
#include "core/deliver/hold.h"
#include "core/wording/explain.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace watchdog {
namespace {

// A declared communicator keeps its calls on the host apart from those on CUDA streams, because the
// two kinds need not interleave in the same order on all ranks.
struct DeclaredLanes {
  std::shared_ptr<DeclaredLane> onHost;
  std::shared_ptr<DeclaredLane> onStreams;
  std::shared_ptr<Recorder> recorder;
};

std::optional<DeclaredLanes> declare(
    const Runtime& runtime, WorldId world, const Text& name, Rank rank, Rank size, bool byName) {
  const auto& recorder = runtime.recorder;
  const auto open = [&](Traits traits) {
    traits.add(Trait::Declared);
    if (byName) {
      traits.add(Trait::MatchesByName);
    }
    const auto abort = [world] { withGil([&] { inPython("abort")(world); }); };
    return DeclaredLane::open(recorder, {world, name, rank, size, traits, abort});
  };
  const auto onHost = open(
      {Trait::EndsOnlyInWait, Trait::CanReleaseWaiter, Trait::NoticesLostPeer, Trait::BuffersSends,
       Trait::ComparesNothing});
  const auto onStream = open({Trait::OrderedByStream, Trait::BuffersSends, Trait::ComparesNothing});
  processHost().quarantine.noteNewLanes({onStream});
  return DeclaredLanes{onHost, onStream, recorder};
}

// This is the state of the object that Communicator.call returns. That object uses Python's C API,
// because pybind11 would cost more than all the rest of a call.
struct CallState {
  std::shared_ptr<DeclaredLane> lane; // This is null once the call has ended.
  Ticket ticket;
  Signature signature;
  std::optional<DeviceStream> stream;
  uint64_t outerTicket = 0; // The thread was already waiting for this call, if `with` blocks nest.
  Micros waitedFrom = INT64_MAX;
  bool mayGiveUp = false;
};

struct CallObject {
  PyObject base;
  CallState state;
};

PyTypeObject* callType = nullptr;

CallState& stateOf(PyObject* call) {
  return reinterpret_cast<CallObject*>(call)->state;
}

// Sets the HangError as Python's error, and returns null. `replaced` is the library's own error.
PyObject* raiseVerdict(DeclaredLane& lane, Incident& incident, py::handle replaced = Py_None) {
  const SiteId site = currentSite(lane.recorder->sites);
  {
    const GilReleased released;
    beginRaise(*lane.recorder, incident, site);
  }
  const py::object error =
      inPython("errors").attr("error_from")(toJson(incident.verdict.report), replaced);
  PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
  return nullptr;
}

template <typename Work>
PyObject* forPython(const Work& work) {
  try {
    return work();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

void unblock(const CallState& call, Recorder& recorder) {
  if (call.waitedFrom != INT64_MAX && recorder.active) {
    uint64_t own = call.ticket.bits;
    recorder.thread().blockedOn.compare_exchange_strong(own, call.outerTicket);
  }
}

void finishCall(CallState& call, bool wasLaunched) {
  if (const auto lane = std::exchange(call.lane, nullptr)) {
    if (call.stream && wasLaunched && lane->recorder->active) {
      lane->endOnStream(call.ticket, streamEvents()->recordEnd(*call.stream, call.ticket));
    } else {
      lane->end(call.ticket, call.waitedFrom);
    }
    unblock(call, *lane->recorder);
  }
}

// Returns the incident that explains the library's error, or null if that error is to stand.
std::shared_ptr<Incident> causeOf(CallState& call, py::handle error) {
  DeclaredLane& lane = *call.lane;
  ++lane.recorder->failedWaits;
  const bool isOurs = py::isinstance(error, inPython("errors").attr("HangError"));
  if (!lane.hasFailed()) {
    lane.loseCount();
  }
  if (isOurs || !py::isinstance(error, PyExc_Exception)) {
    return nullptr;
  }
  const GilReleased released;
  // awaitCause() does not get the error's text, or the job's own timeout would count as a hang.
  return awaitCause(*lane.recorder, lane, call.ticket, call.signature, "the library has raised");
}

PyObject* enterCall(PyObject* self, PyObject* /*none*/) {
  return forPython([&]() -> PyObject* {
    CallState& call = stateOf(self);
    if (call.lane && call.lane->recorder->active) {
      if (const auto incident = call.lane->failureOf(call.signature)) {
        return raiseVerdict(*call.lane, *incident);
      }
      ThreadRecord& thread = call.lane->recorder->thread();
      thread.waitIsTimed.store(call.mayGiveUp, std::memory_order_relaxed);
      call.outerTicket = thread.blockedOn.exchange(call.ticket.bits);
      call.waitedFrom = steadyMicros();
      call.lane->recorder->alarmClock->onBegin(call.ticket.bits, call.waitedFrom);
    }
    return Py_NewRef(self);
  });
}

PyObject* exitCall(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return forPython([&]() -> PyObject* {
    CallState& call = stateOf(self);
    const auto lane = call.lane;
    const bool hasRaised = count > 1 && arguments[1] != Py_None;
    // After an abort, a library may return as if all were well.
    const auto incident = !lane       ? nullptr
                          : hasRaised ? causeOf(call, arguments[1])
                                      : lane->failureOf(call.signature);
    finishCall(call, !hasRaised);
    return incident ? raiseVerdict(*lane, *incident, hasRaised ? arguments[1] : Py_None)
                    : Py_NewRef(Py_None);
  });
}

PyObject* markDone(PyObject* self, PyObject* /*none*/) {
  return forPython([&] {
    finishCall(stateOf(self), true);
    return Py_NewRef(Py_None);
  });
}

void freeCall(PyObject* self) {
  finishCall(stateOf(self), false);
  stateOf(self).~CallState();
  PyObject_Free(self);
  Py_DECREF(callType);
}

PyTypeObject* makeCallType() {
  static std::array<PyMethodDef, 4> methods{
      {{"__enter__", enterCall, METH_NOARGS, nullptr},
       {"__exit__", asMethod(exitCall), METH_FASTCALL, nullptr},
       {"done", markDone, METH_NOARGS, nullptr},
       {}}};
  static std::array<PyType_Slot, 3> slots{
      {{Py_tp_methods, methods.data()}, {Py_tp_dealloc, reinterpret_cast<void*>(freeCall)}, {}}};
  static PyType_Spec spec{
      "watchdog.Call", sizeof(CallObject), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
  return reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
}

// Python has checked the arguments, which `_Begin` in watchdog/_native.pyi lists.
PyObject* beginCall(PyObject* capsule, PyObject* const* arguments, Py_ssize_t /*count*/) {
  return forPython([&]() -> PyObject* {
    const auto& lanes = *static_cast<DeclaredLanes*>(PyCapsule_GetPointer(capsule, nullptr));
    const auto number = [&](int at) { return PyLong_AsLongLong(arguments[at]); };
    CallState call{
        .signature =
            {.op = opNamed(textOf(arguments[0])),
             .dtype = static_cast<uint8_t>(number(1)),
             .reduceOp = reduceOpNamed(textOf(arguments[2])),
             .peer = static_cast<Rank>(number(3)),
             .count = number(4),
             .bytes = number(5)},
        .mayGiveUp = arguments[9] == Py_True};
    const bool isOnStream = arguments[7] != Py_None;
    const auto& lane = isOnStream ? lanes.onStreams : lanes.onHost;
    if (isOnStream && streamEvents() != nullptr) {
      call.stream = {number(7), static_cast<int>(number(8))};
    }
    if (PyErr_Occurred() != nullptr) {
      return nullptr;
    }
    // A forked child inherits its parent's communicators, and must not record calls in them.
    const bool isWatched = lanes.recorder == Runtime::current().recorder && !lane->closed &&
                           !(call.stream && streamEvents()->isCapturing(*call.stream));
    if (isWatched && lanes.recorder->thread().isRescuing) {
      throw std::runtime_error(
          "watchdog: the on_hang callback may not make a call, because the other ranks cannot "
          "answer");
    }
    if (const auto incident = isWatched ? lane->failureOf(call.signature) : nullptr) {
      return raiseVerdict(*lane, *incident);
    }
    if (isWatched) {
      const Ticket behind = call.stream ? streamEvents()->lastCall(*call.stream) : Ticket{};
      const std::string_view name = arguments[6] != Py_None ? textOf(arguments[6]) : "";
      call.ticket =
          lane->begin(call.signature, name, call.stream ? 0 : kEntered | kStarted, behind);
      call.lane = lane;
    }
    // A send on a CUDA stream may meet a receive on the host, so both lanes count every transfer.
    if (isWatched && isTransfer(call.signature.op)) {
      DeclaredLane& other = isOnStream ? *lanes.onHost : *lanes.onStreams;
      other.end(other.begin(call.signature, "", kEntered | kStarted), INT64_MAX);
    }
    CallObject* made = PyObject_New(CallObject, callType);
    if (made != nullptr) {
      new (&made->state) CallState(std::move(call));
    }
    return reinterpret_cast<PyObject*>(made);
  });
}

py::object beginnerOf(const DeclaredLanes& lanes) {
  static PyMethodDef definition{"begin", asMethod(beginCall), METH_FASTCALL, nullptr};
  const py::capsule own(
      new DeclaredLanes(lanes), [](void* held) { delete static_cast<DeclaredLanes*>(held); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, own.ptr()));
}

void profileNccl(bool profiles) {
  const auto recorder = profiles ? Runtime::current().recorder : nullptr;
  if (!recorder) {
    stopProfiling();
    return;
  }
  startProfiling(recorder, [](const ProfiledCommunicator& made) {
    withGil([&] {
      inPython("meet_on_nccl")(
          made.world, made.hash, py::bytes(made.name), made.rank, made.size, made.hosts);
    });
  });
}

} // namespace

void bindDeclared(py::module_& module) {
  callType = makeCallType();
  py::class_<DeclaredLanes>(module, "DeclaredLanes")
      .def("beginner", beginnerOf)
      .def(
          "lose_count",
          [](const DeclaredLanes& lanes) {
            lanes.onHost->loseCount();
            lanes.onStreams->loseCount();
          })
      .def("close", [](const DeclaredLanes& lanes) {
        if (lanes.recorder == Runtime::current().recorder) {
          lanes.onHost->closed = lanes.onStreams->closed = true;
          lanes.recorder->update([](auto&) {}); // This wakes the monitor to tell the peers.
        }
      });
  module.def("declare", whileRunning(declare));
  module.def("dtype_named", [](const std::string& name) { return dtypeNamed(name); });
  module.def("profile_nccl", profileNccl);
}

} // namespace watchdog

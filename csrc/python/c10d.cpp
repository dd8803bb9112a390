// Opens the c10d adapter, and binds its functions. They exist only after load_adapter().
#include <dlfcn.h>

#include "adapters/portable/c10d_functions.h"
#include "core/monitor/closing.h"
#include "python/bindings.h"
#include "python/steps.h"

namespace py = pybind11;

namespace watchdog {
namespace {

const C10dFunctions* adapter = nullptr;
PyObject* errorsModule = nullptr;

PythonObject findErrorClass(const std::string& name, bool isBackendError) {
  // Python empties the module late in its shutdown, so the class may be missing by then.
  PyObject* classes = PyModule_GetDict(errorsModule);
  classes = isBackendError ? PyDict_GetItemString(classes, "AS_BACKEND_ERRORS") : classes;
  PyObject* found = classes != nullptr && PyDict_Check(classes)
                        ? PyDict_GetItemString(classes, name.c_str())
                        : nullptr;
  return found != nullptr ? found : PyExc_RuntimeError;
}

// Holds a CUDA graph's recorded calls for Python, which keeps it as an attribute of the graph.
struct CapturedCalls {
  std::shared_ptr<GraphPlan> plan;
};

// Says which type Python passes for a parameter of the adapter's, and converts it.
template <typename Parameter>
struct FromPython {
  using Given = Parameter;
  static Parameter convert(Given given) {
    // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): The argument outlives the call.
    return given;
  }
};

template <>
struct FromPython<c10d::ProcessGroup&> {
  using Given = py::handle;
  static c10d::ProcessGroup& convert(Given group) {
    return adapter->unboxGroup(group.attr("boxed")().ptr());
  }
};

template <>
struct FromPython<const GraphPlan*> {
  using Given = const CapturedCalls*;
  static const GraphPlan* convert(Given calls) {
    return calls != nullptr ? calls->plan.get() : nullptr;
  }
};

// Binds a function that calls the adapter, whose exceptions only torch knows how to translate.
template <typename Result, typename... Parameters>
void defineForAdapter(py::module_& module, const char* name, Result (*function)(Parameters...)) {
  module.def(name, [function](typename FromPython<Parameters>::Given... given) {
    try {
      return function(FromPython<Parameters>::convert(given)...);
    } catch (const py::error_already_set&) {
      throw;
    } catch (const std::exception&) {
      adapter->setPythonError(std::current_exception());
      throw py::error_already_set();
    }
  });
}

// Takes over the reference to `boxed`, and returns None for null.
py::object unboxed(const char* className, PythonObject boxed) {
  const auto owned = py::reinterpret_steal<py::object>(static_cast<PyObject*>(boxed));
  return owned ? py::module_::import("torch.distributed").attr(className).attr("unbox")(owned)
               : py::none();
}

py::object glooStoreOf(c10d::ProcessGroup& group) {
  const py::object carrier = unboxed("ProcessGroup", adapter->groupOnGlooStore(group));
  return carrier.is_none() ? carrier : carrier.attr("get_group_store")();
}

py::object closeBlock(c10d::ProcessGroup& group, py::handle endCoalescing) {
  py::object
      given; // A Work that was made in Python must outlive the call, to be returned as it is.
  const auto end = [&] {
    const py::gil_scoped_acquire acquire;
    given = endCoalescing();
    return given.is_none() ? nullptr : adapter->nccl->unboxWork(given.attr("boxed")().ptr());
  };
  return unboxed("Work", adapter->nccl->closeBlock(group, end));
}

std::optional<CapturedCalls> endCapture() {
  auto plan = adapter->nccl->endCapture();
  return plan ? std::optional(CapturedCalls{std::move(plan)}) : std::nullopt;
}

void replay(const GraphPlan* plan, py::handle launch) {
  adapter->nccl->replay(plan, [&] {
    const py::gil_scoped_acquire acquire;
    launch();
  });
}

// Returns how many sends and receives a Flight Recorder hook has counted. Torch cannot box a hook,
// so pybind11's conduit gives its address, or None if torch was built for another C++ ABI.
std::optional<size_t> recordedTransfers(py::handle hook) {
  const std::type_info* type = adapter->nccl->hookType;
  if (type == nullptr || !py::hasattr(hook, "_pybind11_conduit_v1_")) {
    return std::nullopt;
  }
  const py::object address = hook.attr("_pybind11_conduit_v1_")(
      py::bytes("system_libstdcpp_gxx_abi_1xxx_use_cxx11_abi_1"),
      py::capsule(type, typeid(std::type_info).name()), py::bytes("raw_pointer_ephemeral"));
  if (address.is_none()) {
    return std::nullopt;
  }
  return adapter->nccl->recordedTransfers(address.cast<py::capsule>().get_pointer());
}

void defineNccl(py::module_& module, const NcclFunctions& nccl) {
  const py::class_<CapturedCalls> registered(py::handle(), "CapturedCalls");
  defineForAdapter(module, "shut_down_nccl", nccl.shutDown);
  defineForAdapter(module, "hold_off_abort", nccl.holdOffAbort);
  defineForAdapter(module, "allow_abort", nccl.allowAbort);
  defineForAdapter(module, "lose_count", nccl.loseCount);
  defineForAdapter(module, "open_block", nccl.openBlock);
  defineForAdapter(module, "close_block", closeBlock);
  defineForAdapter(module, "prepare_capture", nccl.prepareCapture);
  defineForAdapter(module, "begin_capture", nccl.beginCapture);
  defineForAdapter(module, "end_capture", endCapture);
  defineForAdapter(module, "lose_count_in_graph", nccl.loseCountInGraph);
  defineForAdapter(module, "replay", replay);
  defineForAdapter(module, "set_estimating", nccl.setEstimating);
  defineForAdapter(module, "await_stuck_call", nccl.awaitStuckCall);
  defineForAdapter(module, "spare_stream", nccl.spareStream);
  defineForAdapter(module, "note_device", nccl.noteDevice);
  defineForAdapter(module, "recorded_transfers", recordedTransfers);
  registered.inc_ref(); // No module holds the class, so this reference keeps it alive.
}

void defineGroups(py::module_& module) {
  using Group = c10d::ProcessGroup;
  module.def("use_error_classes", [](py::handle errors) { errorsModule = errors.inc_ref().ptr(); });
  defineForAdapter(module, "missing_torch_names", adapter->missingNames);
  defineForAdapter(module, "torchs_text_for_interrupt", adapter->torchsTextForInterrupt);
  defineForAdapter(module, "watch_group", adapter->watchGroup);
  defineForAdapter(module, "watch_outside_group", adapter->watchOutsideGroup);
  defineForAdapter(module, "watched_devices", adapter->watchedDevices);
  defineForAdapter(module, "failed_devices", adapter->failedDevices);
  defineForAdapter(module, "is_drained", adapter->isDrained);
  defineForAdapter(module, "swap_backends", adapter->swapBackends);
  defineForAdapter(module, "gloo_store_of", glooStoreOf);
  defineForAdapter(
      module, "announce_shutdown", +[](Group& group, bool wholeWorld) {
        return announceShutdown(adapter->lanesOf(group), wholeWorld);
      });
  defineForAdapter(
      module, "is_draining", +[](Group& group) { return isDraining(adapter->lanesOf(group)); });
  defineForAdapter(
      module, "take_failure", +[](Group& group) { return takeFailure(adapter->lanesOf(group)); });
}

} // namespace

void bindC10d(py::module_& module) {
  module.def("load_adapter", [self = module.ptr()](const std::string& path) {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* entry = library != nullptr ? dlsym(library, "watchdogOpenC10d") : nullptr;
    if (entry == nullptr) {
      throw py::import_error(dlerror()); // NOLINT(concurrency-mt-unsafe): it is per thread
    }
    adapter = reinterpret_cast<decltype(&watchdogOpenC10d)>(entry)(findErrorClass);
    auto core = py::reinterpret_borrow<py::module_>(self);
    defineGroups(core);
    bindSteps(core);
    if (adapter->nccl != nullptr) {
      defineNccl(core, *adapter->nccl);
    }
  });
}

} // namespace watchdog

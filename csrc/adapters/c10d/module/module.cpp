// The adapter's functions that the Python package calls. watchdog/_native.pyi has their types.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "adapters/c10d/common/errors.h"
#include "adapters/c10d/common/torch_private.h"
#include "adapters/c10d/module/groups.h"
#include "adapters/c10d/module/kernel.h"
#include "adapters/portable/gloo_crash.h"
#include "core/monitor/closing.h"
#include "core/monitor/runtime.h"
#ifdef WATCHDOG_NCCL
#include "adapters/c10d/module/nccl_bindings.h"
#endif

namespace watchdog {
namespace {

// Watches the calls of torch.distributed.
class C10dAdapter final : public Adapter {
 public:
  void start(std::shared_ptr<Recorder> recorder, Notify notify) override {
    setGroups(std::make_shared<Groups>(std::move(recorder), std::move(notify)));
    setIntercepting(true);
  }
  void stopRaising() override {
    stopCatchingGlooCrashes();
  }
  void stop() override {
    setIntercepting(false);
    setGroups(nullptr);
    stopCatchingGlooCrashes();
  }
  void abandon() override {
    setGroups(nullptr, true);
  }
};

void watchGroup(c10d::ProcessGroup& group, Rank self, bool isDefault, bool mayHaveMissedTransfers) {
  if (const auto groups = currentGroups()) {
    groups->watch(group, {self, isDefault, mayHaveMissedTransfers});
    processHost().quarantine.noteNewLanes(groups->lanesOf(group));
  }
}

// Returns whether any of its backends is watched.
bool watchOutsideGroup(
    c10d::ProcessGroup& group, WorldId world, const std::string& name, bool isHandMade, bool late) {
  if (const auto groups = currentGroups()) {
    groups->watch(group, {group.getRank(), false, late, world, name, isHandMade});
    processHost().quarantine.noteNewLanes(groups->lanesOf(group));
  }
  return !lanesOfGroup(group).empty();
}

// Null without a Gloo backend.
c10::intrusive_ptr<c10d::Store> glooStoreOf(const c10d::ProcessGroup& group) {
  for (const auto& [type, backend] : torch_private::backends(group)) {
    const c10d::Backend& each = *backend;
    if (typeid(each) == typeid(c10d::ProcessGroupGloo) && isAvailable(Feature::Gloo)) {
      return torch_private::gloo::store(static_cast<const c10d::ProcessGroupGloo&>(each));
    }
  }
  return nullptr;
}

} // namespace
} // namespace watchdog

PYBIND11_MODULE(_c10d, module) {
  using namespace watchdog;
  using Group = c10d::ProcessGroup;
  module.def("use_error_classes", [](py::handle errors) { useErrorClasses(errors.ptr()); });
  module.def("torchs_text_for_interrupt", [] {
    const auto recorder = Runtime::current().recorder;
    const auto incident = recorder ? recorder->incidentInScope() : nullptr;
    return incident ? torchsTextForInterrupt(*recorder, *incident) : "";
  });
  module.def("missing_torch_names", missingNames);
  module.def("watch_group", watchGroup);
  module.def("watch_outside_group", watchOutsideGroup);
  module.def("gloo_store_of", glooStoreOf);
  module.def("announce_shutdown", [](const Group& group, bool wholeWorld) {
    return announceShutdown(lanesOfGroup(group), wholeWorld);
  });
  module.def("is_draining", [](const Group& group) { return isDraining(lanesOfGroup(group)); });
  module.def("take_failure", [](const Group& group) { return takeFailure(lanesOfGroup(group)); });
#ifdef WATCHDOG_NCCL
  bindNccl(module);
#endif
  if (isAvailable(Feature::Calls)) {
    static C10dAdapter adapter;
    Runtime::add(adapter);
  }
}

#include "core/base/detached.h"
#include "core/base/text.h"
#include "core/host/host.h"
#include "core/monitor/closing.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace watchdog {
namespace {

// An Invitation tells other ranks how to reach this one, and Python passes it through the store. It
// holds a host, a port and the two halves of a token.
using Invitation = std::tuple<std::string, uint16_t, uint64_t, uint64_t>;

std::optional<Invitation> openWorld(
    const Runtime& runtime, Identity self, WorldId world, bool late, bool mayBeHome) {
  const GilReleased released;
  if (world == kDefaultWorld) {
    leaveDestroyedWorld(runtime);
    runtime.recorder->update([&](auto& processState) {
      processState.rank = self.rank;
      processState.late = late;
    });
  }
  self.world = printable(self.world, 60);
  Interfaces interfaces;
  if (!self.address.host.empty() && !self.address.host.starts_with("127.")) {
    interfaces = askBounded("watchdog-host", kTaskTime, workingInterfaces).value_or(Interfaces{});
    self.interfaceName = interfaceWith(self.address.host, interfaces);
  }
  const auto own =
      runtime.monitor->openWorld({std::move(self), world, late, mayBeHome, std::move(interfaces)});
  if (!own) {
    return std::nullopt;
  }
  return Invitation{own->address.host, own->address.port, own->token.high, own->token.low};
}

bool follow(const Runtime& runtime, WorldId world, const Invitation& invitation) {
  const auto& [host, port, high, low] = invitation;
  const GilReleased released;
  return runtime.monitor->follow({{host, port}, {high, low}}, world);
}

bool isInWorld(const Runtime& runtime, WorldId world) {
  const GilReleased released;
  return runtime.monitor->isIn(world);
}

void leaveWorld(const Runtime& runtime, WorldId world) {
  const GilReleased released;
  runtime.monitor->leaveWorld(world);
}

void noteGroupMade(const Runtime& runtime, const Text& name, RankSet members) {
  runtime.recorder->noteFormed(
      {printable(name, 100), std::move(members), currentSite(runtime.recorder->sites)});
}

void loseSplitCount(const Runtime& runtime) {
  runtime.recorder->update([](auto& processState) { processState.countsSplits = false; });
}

} // namespace

void bindWorld(py::module_& module) {
  module.def("open_world", whileRunning(openWorld));
  module.def("follow", whileRunning(follow));
  module.def("close_world", closeWorld);
  module.def("leave_world", whileRunning(leaveWorld));
  module.def("is_in_world", whileRunning(isInWorld));
  module.def("note_group_made", whileRunning(noteGroupMade));
  module.def("lose_split_count", whileRunning(loseSplitCount));
}

} // namespace watchdog

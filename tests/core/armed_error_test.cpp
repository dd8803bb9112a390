#include "core/deliver/armed_error.h"

#include <catch2/catch.hpp>

#include "monitor_rig.h"

using namespace watchdog;
using namespace watchdog::monitor_rig;

namespace {

// Lets a test act at the moment at which a thread begins to wait.
class WatchedHost : public FakeHost {
 public:
  void* releaseGil() override {
    onWait();
    return nullptr;
  }

  std::function<void()> onWait;
};

} // namespace

TEST_CASE("A held thread also waits for an error that is armed meanwhile", "[monitor]") {
  static auto* const host = new WatchedHost; // The process keeps its host.
  setProcessHost(*host);
  const Recorder recorder({});
  const auto first = std::make_shared<Incident>(Verdict{});
  const auto second = std::make_shared<Incident>(Verdict{});
  ArmedError error;
  error.arm(first, false);
  host->onWait = [&] {
    second->released = first->released.load();
    error.arm(second, false);
    first->released = true;
  };

  error.hold(recorder);
  host->onWait = [] {};
  CHECK(error.take(0) == second);
  CHECK(second->released);
}

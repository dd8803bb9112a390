#include "intercept/errors.h"

#include <torch/csrc/Exceptions.h>

#include <algorithm>
#include <deque>
#include <mutex>

#include "deliver/hold.h"
#include "explain/explain.h"
#include "intercept/intercept.h"
#include "python/error_classes.h"
#include "python/gil.h"

namespace watchdog {
namespace {

// Torch translates a subclass of its own PyTorchError everywhere, autograd included.
class HangException : public torch::PyTorchError {
 public:
  explicit HangException(const Report& report)
      : PyTorchError(report.message), cause_(report.cause) {}

  PyObject* python_type() override {
    return errorClass(errorClassName(cause_));
  }

 private:
  Cause cause_;
};

struct Thrown {
  static constexpr size_t kMost = 16;
  std::mutex mutex;
  std::deque<std::shared_ptr<Incident>> incidents;
};

Thrown& thrown() {
  static auto* const instance = new Thrown;
  return *instance;
}

} // namespace

std::exception_ptr raiseOf(
    const Recorder& recorder, const std::shared_ptr<Incident>& incident, SiteId site) {
  {
    // Until the release, on_hang needs the GIL.
    const auto released = incident->released ? std::optional<GilReleased>() : GilReleased::ifHeld();
    beginRaise(recorder, *incident, site);
  }
  auto& [mutex, incidents] = thrown();
  const std::lock_guard lock(mutex);
  std::erase(incidents, incident);
  incidents.push_front(incident);
  incidents.resize(std::min(incidents.size(), Thrown::kMost));
  return std::make_exception_ptr(HangException(incident->verdict.report));
}

std::shared_ptr<Incident> thrownIncident(std::string_view message) {
  auto& [mutex, incidents] = thrown();
  const std::lock_guard lock(mutex);
  const auto found = std::find_if(incidents.begin(), incidents.end(), [&](const auto& each) {
    return each->verdict.report.message == message;
  });
  return found != incidents.end() ? *found : nullptr;
}

std::string textOf(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& torchError) {
    return torchError.what_without_backtrace();
  } catch (const std::exception& other) {
    return other.what();
  } catch (...) {
    return "unknown error";
  }
}

} // namespace watchdog

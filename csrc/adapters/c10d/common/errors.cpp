#include "adapters/c10d/common/errors.h"

#include <torch/csrc/Exceptions.h>

#include "core/base/text.h"
#include "core/deliver/hold.h"
#include "core/host/host.h"

namespace watchdog {
namespace {

PyObject* errorsModule = nullptr;

// Torch translates a subclass of its own PyTorchError everywhere, autograd included.
class HangException : public torch::PyTorchError {
 public:
  HangException(const std::string& message, Cause cause) : PyTorchError(message), cause_(cause) {}

  PyObject* python_type() override {
    // Late in Python's shut-down, the module is empty. Until then it keeps the class.
    const std::string name(textsOf(cause_).errorClass);
    PyObject* found = PyDict_GetItemString(PyModule_GetDict(errorsModule), name.c_str());
    return found != nullptr ? found : PyExc_RuntimeError;
  }

 private:
  Cause cause_;
};

} // namespace

void useErrorClasses(PyObject* module) {
  errorsModule = Py_NewRef(module);
}

std::exception_ptr raiseOf(
    Recorder& recorder,
    const std::shared_ptr<Incident>& incident,
    SiteId site,
    std::string_view torchsText) {
  std::optional<GilReleased> released;
  if (!incident->released) {
    released.emplace(); // until then, on_hang needs the GIL
  }
  beginRaise(recorder, *incident, site);
  noteThrown(incident);
  const Report& report = incident->verdict.report;
  const std::string more =
      torchsText.empty() ? "" : cat("\nTorch's error: ", printable(torchsText, 4000));
  return std::make_exception_ptr(HangException(report.message + more, report.cause));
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

#include <fcntl.h>

#include <algorithm>

#include "core/base/detached.h"
#include "core/deliver/hold.h"
#include "core/host/host.h"
#include "core/wording/explain.h"
#include "python/bindings.h"

namespace watchdog {
namespace {

void catchUp() {
  if (const Runtime runtime = Runtime::current(); runtime && !isPuttingUpGuards) {
    awaitMissedVerdict(*runtime.recorder);
  }
}

bool isInQuarantine() {
  catchUp();
  return processHost().quarantine.isOn();
}

// If an NCCL abort may have spoiled tensors, returns its report and a line on what was refused.
std::optional<std::pair<std::string, std::string>> refusal(const Text& refused) {
  const auto incident = isInQuarantine() ? processHost().quarantine.incident() : nullptr;
  if (!incident) {
    return std::nullopt;
  }
  if (const Runtime runtime = Runtime::current()) {
    const SiteId site = processHost().currentSite(runtime.recorder->sites);
    const GilReleased released;
    // A refusal on another thread than the main one does not count as raising the error. Such a
    // thread may write a heartbeat file and be refused again and again, whatever the job does.
    if (runtime.recorder->thread().ident == processHost().mainThread() ||
        incident->exitReason != nullptr) {
      beginRaise(*runtime.recorder, *incident, site);
    } else {
      awaitRelease(*runtime.recorder, *incident);
    }
  }
  return std::pair(toJson(incident->verdict.report), wordRefusal(refused));
}

bool isSaving() {
  const Runtime runtime = Runtime::current();
  const GilReleased released;
  return runtime && runtime.monitor->delivery().saves().lookNow();
}

// Returns true if a save is under way, during which the signal handler must not raise.
bool deferInterrupt() {
  const Runtime runtime = Runtime::current();
  const bool defers = runtime && isSaving();
  if (defers) {
    runtime.monitor->delivery().armedError.defer();
  }
  return defers;
}

// Waits for saves on other threads, which the main thread's exit after our error would cut short.
void awaitSaves() {
  const auto incident = Runtime::latestIncident();
  const Millis deadline = steadyMillis() + kLongestSave;
  while (incident && incident->raised && !incident->isSurvived && steadyMillis() < deadline &&
         isSaving()) {
    const GilReleased released;
    sleepFor(kLookForSavesEvery);
  }
}

// This audit hook notes that a save is under way when a checkpoint is opened for writing, since a
// small file closes too soon to be seen in /proc. It is native as every audited event calls it.
int noteOpenedFile(const char* event, PyObject* arguments, void* suffixes) {
  if (std::string_view(event) != "open" || PyTuple_Size(arguments) != 3) {
    return 0;
  }
  PyObject* path = PyTuple_GetItem(arguments, 0);
  const long flags = PyLong_AsLong(PyTuple_GetItem(arguments, 2));
  const bool writes = (flags & O_ACCMODE) != O_RDONLY && (flags & O_APPEND) == 0;
  const char* text = writes && PyUnicode_Check(path) ? PyUnicode_AsUTF8(path) : nullptr;
  PyErr_Clear();
  if (writes) {
    // A rank that was frozen first learns of any verdict that it missed. Otherwise it could
    // truncate a checkpoint here, and then be refused the save.
    catchUp();
  }
  const std::string_view name = text != nullptr ? text : "";
  const auto endsIt = [&](const std::string& suffix) { return name.ends_with(suffix); };
  if (std::ranges::any_of(*static_cast<const std::vector<std::string>*>(suffixes), endsIt)) {
    processHost().saveProgressedAt = steadyMillis();
  }
  return 0;
}

// Python cannot remove an audit hook, so the suffixes are never freed.
void watchFiles(std::vector<std::string> suffixes) {
  static auto* const kept = new std::vector(std::move(suffixes));
  if (PySys_AddAuditHook(noteOpenedFile, kept) != 0) {
    PyErr_Clear(); // Another hook forbids new ones.
  }
}

} // namespace

void bindSaves(pybind11::module_& module) {
  module.def("is_in_quarantine", isInQuarantine);
  module.def("refusal", refusal);
  module.def("lift_quarantine", [] { processHost().quarantine.lift(); });
  module.def("note_save_progress", [] { processHost().saveProgressedAt = steadyMillis(); });
  module.def("defer_interrupt", deferInterrupt);
  module.def("watch_files", watchFiles);
  module.def("await_saves", awaitSaves);
}

} // namespace watchdog

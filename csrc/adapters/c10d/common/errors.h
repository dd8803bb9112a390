#pragma once

#include <exception>
#include <memory>
#include <string>

#include "adapters/portable/c10d_functions.h"
#include "core/record/recorder.h"

namespace watchdog {

class BackendLane;

// Says how to find Python's HangError classes. Call it before any collective is intercepted.
void useErrorClasses(FindErrorClass find);

// Waits until all ranks are ready to raise, and returns the exception to throw. Python gets a
// HangError that is also of torch's class, with torch's wording as one more line. `torchsText` is
// that wording, if torch has raised first.
std::exception_ptr raiseOf(
    const BackendLane& lane,
    const std::shared_ptr<Incident>& incident,
    SiteId site,
    std::string_view torchsText = {});

// Returns the "Torch's error" line for a thread that we interrupt outside a call, or "". Without us
// its next call on the failed group would raise, and the job's handlers expect that text.
std::string torchsTextForInterrupt(const Recorder& recorder, const Incident& incident);

// Throws the hang's error if an NCCL abort may have spoiled tensors. `recorder` may be null.
void refuseInQuarantine(Recorder* recorder, std::string_view refused);

std::string textOf(const std::exception_ptr& error);

} // namespace watchdog

#pragma once

#include <Python.h>

#include <exception>
#include <memory>
#include <string>

#include "core/record/recorder.h"

namespace watchdog {

class BackendLane;

// Takes watchdog/_errors.py. With the GIL, before any call is watched.
void useErrorClasses(PyObject* module);

// Waits until the incident may be raised, notes that it is, and returns what to throw. It reaches
// Python as the HangError of its cause, which is also of torch's class and has torch's text as one
// more line. `torchsText` is that text, if torch has raised first.
std::exception_ptr raiseOf(
    const BackendLane& lane,
    const std::shared_ptr<Incident>& incident,
    SiteId site,
    std::string_view torchsText = {});

// The line to add for a thread that is interrupted outside a call. Under torch it would have come
// to a call on the failed group, and its handlers are written for that error.
std::string torchsTextForInterrupt(const Recorder& recorder, const Incident& incident);

// Throws the error that began the quarantine, if that is on. `recorder` is null after disable().
void refuseInQuarantine(Recorder* recorder, std::string_view refused);

std::string textOf(const std::exception_ptr& error);

} // namespace watchdog

#pragma once

#include <Python.h>

#include <exception>
#include <memory>
#include <string>

#include "core/record/recorder.h"

namespace watchdog {

// Takes watchdog/_errors.py. With the GIL, before any call is watched.
void useErrorClasses(PyObject* module);

// Waits until the incident may be raised, notes that it is, and returns what to throw. It reaches
// Python as the HangError of its cause, with `torchsText` as one more line.
std::exception_ptr raiseOf(
    Recorder& recorder,
    const std::shared_ptr<Incident>& incident,
    SiteId site,
    std::string_view torchsText = {});

std::string textOf(const std::exception_ptr& error);

} // namespace watchdog

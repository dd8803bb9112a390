#pragma once

#include <memory>
#include <string>

#include "record/recorder.h"

namespace watchdog {

// Both run on the thread that is about to raise.

// The backend has raised for this call. Holds its error for a moment, in case the watchdog can
// name the cause; returns null if not, and the backend's error then stands.
std::shared_ptr<Incident> awaitCause(
    Recorder& recorder, Lane& lane, Ticket ticket, const Signature& call, const std::string& error);

// Returns when every rank has been told and has run its rescue.
void awaitRelease(const Recorder& recorder, const Incident& incident);

// The longest that a backend's error is held.
constexpr Millis kCausePatience = 3000;

} // namespace watchdog

#pragma once

#include <memory>
#include <string>

#include "core/record/recorder.h"

namespace watchdog {

// Waits for the diagnosis of a backend's error. Null means that the backend's own error is raised.
std::shared_ptr<Incident> awaitCause(
    Recorder& recorder, Lane& lane, Ticket ticket, const Signature& call, const std::string& error);

// If this process has just been frozen, waits until the monitor has read its messages. The other
// ranks may have aborted NCCL meanwhile, and the quarantine must begin before any read or save.
void awaitMissedVerdict(Recorder& recorder);
// Waits until every rank has been told of the verdict and has run on_hang.
void awaitRelease(const Recorder& recorder, const Incident& incident);
// Waits for the monitor to end the process, after any save. `exitReason` must be set.
[[noreturn]] void awaitExit(const Recorder& recorder, Incident& incident);
// Waits until all ranks may raise, then starts refusing saves. It never returns if we must exit.
void beginRaise(Recorder& recorder, Incident& incident, SiteId site);

// These remember a thrown incident and find it again by its message, for an adapter that can pass
// only the error's text to Python.
void noteThrown(const std::shared_ptr<Incident>& incident);
std::shared_ptr<Incident> thrownIncident(std::string_view message);

// Under action="warn", delays a backend's error, or the job would end before we log its cause.
void awaitNote(Recorder& recorder, const std::function<void()>& showError);

} // namespace watchdog

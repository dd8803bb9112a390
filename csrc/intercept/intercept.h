#pragma once

#include <pybind11/pytypes.h>

#include <memory>
#include <string_view>
#include <vector>

#include "record/recorder.h"

namespace watchdog {

// All that the rest of the extension sees of torch. A `group` is a Python ProcessGroup.

// Says a line of text through the host's log, without blocking.
using Notify = std::function<void(const std::string&)>;

void startIntercepting(std::shared_ptr<Recorder> recorder, Notify notify);
void stopIntercepting();
// In a forked child, where the parent's locks may be held for ever.
void abandonIntercepting();

// For a group of the default world. Any other is found at its first call, with unknown members.
void watchGroup(pybind11::handle group, Rank self, bool isDefault, bool mayHaveMissedTransfers);
std::vector<std::shared_ptr<Lane>> lanesOfGroup(pybind11::handle group);

// The recent incident that was thrown with this message, if any. Torch passes Python only the text.
std::shared_ptr<Incident> thrownIncident(std::string_view message);

} // namespace watchdog

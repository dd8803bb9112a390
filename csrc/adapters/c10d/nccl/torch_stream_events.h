#pragma once

#include "adapters/portable/stream_events.h"

namespace watchdog {

StreamEvents& torchStreamEvents();

} // namespace watchdog

#pragma once

#include <c10/core/DispatchKeySet.h>

namespace watchdog {

// Where our kernels stand in the dispatcher, and the keys to which they pass a call on.
constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;
constexpr c10::DispatchKeySet kAfterUs(c10::DispatchKeySet::FULL_AFTER, kKey);

// Puts our kernel in front of every c10d operator, or has the dispatcher skip it. With the GIL.
void setIntercepting(bool intercepts);

} // namespace watchdog

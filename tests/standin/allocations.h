// Device memory and pinned memory are both host memory; only their records tell them apart.
#pragma once

#include "runtime.h"

namespace standin {

// False for ordinary, pageable host memory. Needs the runtime's lock.
bool deviceCanReach(const void* address);

} // namespace standin

#include "adapters/c10d/nccl/nccl_backend.h"

#include <c10/util/env.h>
#include <nccl.h>

// This symbol is missing where NCCL has been linked statically into torch.
#pragma weak ncclBroadcast

namespace watchdog {

std::unique_ptr<NcclBackend> NcclBackend::of(c10d::Backend& backend) {
  auto legacy = asLegacyBackend(backend);
  return legacy ? std::move(legacy) : asNccl2Backend(backend);
}

Millis NcclBackend::ageOf(std::chrono::steady_clock::time_point start) {
  const auto age = std::chrono::steady_clock::now() - start;
  return std::chrono::duration_cast<std::chrono::milliseconds>(age).count();
}

void NcclBackend::renewLease(Millis age, std::chrono::milliseconds& timeout) {
  if (timeout.count() < age + kLease) {
    timeout = std::chrono::milliseconds(age + kLease);
  }
}

// Puts a non-blocking communicator into an error state, by making an invalid call whose error it
// then keeps. NCCL has no setter for that, and an abort would free it under a thread that polls it.
void NcclBackend::setAsyncError(ncclComm* nonBlocking) {
  constexpr int kInvalidRoot = -1;
  if (nonBlocking != nullptr && &ncclBroadcast != nullptr) {
    ncclBroadcast(nullptr, nullptr, 0, ncclInt8, kInvalidRoot, nonBlocking, nullptr);
  }
}

bool NcclBackend::sharesResources(int configured) {
  // NCCL copies its configuration files into the environment, so the variable covers those too.
  const auto variable = c10::utils::get_env("NCCL_COMM_SPLIT_SHARE_RESOURCES");
  return (variable && !variable->empty() ? std::strtol(variable->c_str(), nullptr, 0)
                                         : configured) == 1;
}

} // namespace watchdog

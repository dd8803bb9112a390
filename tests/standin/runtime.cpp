#include "runtime.h"

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

namespace standin {
namespace {

thread_local cudaError_t lastCudaError = cudaSuccess;

} // namespace

Lock lockRuntime() {
  return Lock(immortal<std::mutex>());
}

std::condition_variable& progress() {
  return immortal<std::condition_variable>();
}

cudaError_t runtimeCall(const std::function<void(Lock&)>& body) {
  try {
    Lock lock = lockRuntime();
    body(lock);
    return cudaSuccess;
  } catch (const CudaError& error) {
    if (error.code != cudaErrorNotReady) {
      lastCudaError = error.code;
    }
    return error.code;
  }
}

void startThread(const char* name, std::function<void()> body) {
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  }).detach();
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

} // namespace standin

cudaError_t cudaGetLastError() {
  return std::exchange(standin::lastCudaError, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return standin::lastCudaError;
}

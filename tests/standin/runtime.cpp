#include "runtime.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <csignal>
#include <thread>
#include <utility>

namespace standin {
namespace {

thread_local cudaError_t lastCudaError = cudaSuccess;
thread_local std::array<int, static_cast<size_t>(Counted::Kinds)> counts{};
std::atomic<cudaError_t> stickyError{cudaSuccess};

} // namespace

Lock lockRuntime() {
  return Lock(immortal<std::mutex>());
}

std::condition_variable& progress() {
  return immortal<std::condition_variable>();
}

cudaError_t deviceFault() {
  return stickyError;
}

void waitOnHost(Lock& lock, const std::function<bool()>& isOver) {
  progress().wait(lock, [&] { return deviceFault() != cudaSuccess || isOver(); });
  require(deviceFault() == cudaSuccess, deviceFault());
}

cudaError_t runtimeCall(const std::function<void(Lock&)>& body) {
  try {
    Lock lock = lockRuntime();
    require(deviceFault() == cudaSuccess, deviceFault());
    body(lock);
    return cudaSuccess;
  } catch (const CudaError& error) {
    if (error.code != cudaErrorNotReady) {
      lastCudaError = error.code;
    }
    return error.code;
  }
}

void count(Counted kind) {
  ++counts.at(static_cast<size_t>(kind));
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

// Tests call this through ctypes, to make the GPU fail as after an illegal address.
extern "C" void standinFailDevice(int error) {
  const standin::Lock lock = standin::lockRuntime();
  standin::stickyError = static_cast<cudaError_t>(error);
  standin::progress().notify_all();
}

extern "C" int standinCount(int kind) {
  return standin::counts.at(kind);
}

cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  standin::lastCudaError = cudaSuccess;
  return error;
}

cudaError_t cudaPeekAtLastError() {
  return standin::deviceFault() != cudaSuccess ? standin::deviceFault() : standin::lastCudaError;
}

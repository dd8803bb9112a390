#pragma once

#include <atomic>
#include <span>

namespace watchdog {

// Names a function of torch's that C++ extensions should call through a function of ours.
struct Redirection {
  const char* symbol = nullptr;
  void* replacement = nullptr;
  std::atomic<void*> original{nullptr}; // This is set before the replacement can be called.
};

// Applies the redirections to the libraries loaded since the previous call, apart from torch's own.
// Returns whether any of them imports one of the functions, and so may have called it already.
bool redirectImports(std::span<Redirection> redirections);

} // namespace watchdog

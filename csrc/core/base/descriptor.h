#pragma once

#include <functional>
#include <utility>

namespace watchdog {

// Owns a file descriptor that a forked child closes at once. A DataLoader worker that kept a copy
// of our socket would hide its rank's death from the peers.
class Descriptor {
 public:
  Descriptor() = default;
  // No fork can come between `open` and the registration of what it returns.
  explicit Descriptor(const std::function<int()>& open);
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const {
    return fd_;
  }
  explicit operator bool() const {
    return fd_ >= 0;
  }
  // Leaves it open until the process ends.
  void leak() {
    fd_ = -1;
  }

 private:
  int fd_ = -1;
};

} // namespace watchdog

#include "core/channel/network.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <system_error>

namespace watchdog {
namespace {

using Resolved = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// Only numeric addresses are accepted, because a name lookup could block the monitor.
Resolved resolve(const Address& address) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int failed =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  return {failed == 0 ? found : nullptr, freeaddrinfo};
}

Descriptor openSocket(int family) {
  return Descriptor([&] { return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

// A coordinator holds a socket for every rank. The job must not run out of descriptors for that,
// least of all the low ones that select() needs.
int makeRoomFor(int fd) {
  constexpr int kLowOnesToTake = 256;
  constexpr rlim_t kReserve = 512;
  rlimit limit{};
  if (fd < kLowOnesToTake || getrlimit(RLIMIT_NOFILE, &limit) != 0) {
    return fd;
  }
  const auto moveUp = [&] { return fcntl(fd, F_DUPFD_CLOEXEC, FD_SETSIZE); };
  int moved = moveUp();
  if ((moved < 0 || moved + kReserve > limit.rlim_cur) && limit.rlim_cur < limit.rlim_max) {
    limit.rlim_cur = std::min(limit.rlim_max, (2 * limit.rlim_cur) + FD_SETSIZE);
    setrlimit(RLIMIT_NOFILE, &limit);
    moved = moved < 0 ? moveUp() : moved;
  }
  close(fd);
  if (moved >= 0 && moved + kReserve > limit.rlim_cur) {
    close(std::exchange(moved, -1));
  }
  return moved;
}

Socket::State stateAfter(int error) {
  if (error == 0 || error == EINPROGRESS) {
    return error == 0 ? Socket::State::Open : Socket::State::Connecting;
  }
  return error == ECONNREFUSED ? Socket::State::Refused : Socket::State::Broken;
}

bool wouldBlock() {
  return errno == EAGAIN || errno == EINTR;
}

class TcpSocket : public Socket {
 public:
  TcpSocket(Descriptor file, State state) : file_(std::move(file)), state_(state) {
    const int on = 1;
    setsockopt(file_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  }
  int descriptor() const override {
    return file_.get();
  }
  State checkConnection() override {
    pollfd ready{.fd = file_.get(), .events = POLLOUT, .revents = 0};
    if (state_ == State::Connecting && poll(&ready, 1, 0) > 0) {
      int error = 0;
      socklen_t size = sizeof error;
      getsockopt(ready.fd, SOL_SOCKET, SO_ERROR, &error, &size);
      state_ = stateAfter(error);
    }
    return state_;
  }
  size_t send(std::string_view bytes) override {
    const ssize_t sent = ::send(file_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    return sent >= 0 ? sent : wouldBlock() ? 0 : bytes.size();
  }
  bool isAcknowledged() override {
    int waiting = 0;
    return ioctl(file_.get(), TIOCOUTQ, &waiting) == 0 && waiting == 0;
  }
  std::optional<size_t> receive(std::span<char> buffer) override {
    const ssize_t got = recv(file_.get(), buffer.data(), buffer.size(), 0);
    if (got > 0 || (got < 0 && wouldBlock())) {
      return std::max<ssize_t>(got, 0);
    }
    return std::nullopt;
  }
  std::unique_ptr<Socket> accept() override {
    Descriptor accepted([&] {
      return makeRoomFor(accept4(file_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    });
    return accepted ? std::make_unique<TcpSocket>(std::move(accepted), State::Open) : nullptr;
  }
  void leak() override {
    file_.leak();
  }

 private:
  Descriptor file_;
  State state_;
};

class EpollLoop : public EventLoop {
 public:
  explicit EpollLoop(Network& itsNetwork) : EventLoop(itsNetwork) {
    if (!epoll_) {
      throw std::system_error(errno, std::generic_category(), "epoll_create1");
    }
  }
  void watch(int descriptor, uint64_t tag, bool writes) override {
    epoll_event event{.events = EPOLLIN | (writes ? EPOLLOUT : 0U), .data = {.u64 = tag}};
    if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0) {
      epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, descriptor, &event);
    }
  }
  void forget(int descriptor) override {
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, descriptor, nullptr);
  }
  std::vector<uint64_t> wait(Millis limit) override {
    std::array<epoll_event, kMostEvents> events; // NOLINT(*-member-init): The kernel fills it.
    const int count = epoll_wait(epoll_.get(), events.data(), kMostEvents, static_cast<int>(limit));
    if (count < 0 && errno != EINTR) {
      throw std::system_error(
          errno, std::generic_category(), errno == EBADF ? kDescriptorWasClosed : "epoll_wait");
    }
    std::vector<uint64_t> tags;
    tags.reserve(std::max(count, 0));
    for (int at = 0; at < count; ++at) {
      tags.push_back(uint64_t{events[at].data.u64});
    }
    return tags;
  }

 private:
  Descriptor epoll_{[] { return epoll_create1(EPOLL_CLOEXEC); }};
};

} // namespace

Network& Network::real() {
  static constinit Network network;
  return network;
}

std::unique_ptr<EventLoop> Network::makeLoop() {
  return std::make_unique<EpollLoop>(*this);
}

std::unique_ptr<Socket> Network::listen(Address& address) {
  const Resolved resolved = resolve(address);
  Descriptor listener = resolved ? openSocket(resolved->ai_family) : Descriptor();
  sockaddr_in6 bound{}; // The port lies at the same place in IPv4 and IPv6 addresses.
  socklen_t size = sizeof bound;
  if (!listener || bind(listener.get(), resolved->ai_addr, resolved->ai_addrlen) != 0 ||
      ::listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    return nullptr;
  }
  address.port = ntohs(bound.sin6_port);
  return std::make_unique<TcpSocket>(std::move(listener), Socket::State::Open);
}

std::unique_ptr<Socket> Network::dial(const Address& address) {
  const Resolved resolved = resolve(address);
  Descriptor file = resolved ? openSocket(resolved->ai_family) : Descriptor();
  Socket::State state = Socket::State::Broken;
  if (file) {
    state =
        stateAfter(connect(file.get(), resolved->ai_addr, resolved->ai_addrlen) == 0 ? 0 : errno);
  }
  return std::make_unique<TcpSocket>(std::move(file), state);
}

Descriptor Network::listenOnHost(const std::string& name) {
  Descriptor listener = openSocket(AF_UNIX);
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  std::copy(name.begin(), name.end(), &address.sun_path[1]);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  const bool listens = bind(listener.get(), reinterpret_cast<sockaddr*>(&address), size) == 0 &&
                       ::listen(listener.get(), 4) == 0;
  return listens ? std::move(listener) : Descriptor();
}

} // namespace watchdog

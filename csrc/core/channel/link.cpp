#include "core/channel/link.h"

#include <array>

namespace watchdog {

Link::Link(EventLoop& loop, uint64_t tag, std::unique_ptr<Socket> socket)
    : loop_(&loop),
      tag_(tag),
      socket_(std::move(socket)),
      state_(socket_->checkConnection()),
      watchesWrites_(state_ == State::Connecting) {
  if (!isDown()) {
    loop_->watch(socket_->descriptor(), tag_, watchesWrites_);
  }
}

Link::~Link() {
  loop_->forget(socket_->descriptor());
}

void Link::moveTo(EventLoop& loop) {
  loop_->forget(socket_->descriptor());
  loop_ = &loop;
  loop_->watch(socket_->descriptor(), tag_, watchesWrites_);
}

void Link::send(Packet packet) {
  queuedBytes_ += packet->size();
  if (queuedBytes_ > 2 * kMostBytes) {
    state_ = State::Broken; // The peer has stopped reading.
  }
  if (!isDown()) {
    outgoing_.push_back(std::move(packet));
    flush();
  }
}

void Link::flush() {
  if (state_ != State::Open) {
    return;
  }
  while (!outgoing_.empty()) {
    const std::string_view rest = std::string_view(*outgoing_.front()).substr(sentOfFirst_);
    // After a failed write the link stays up, as the peer's last messages may still be unread.
    const size_t done = socket_->send(rest);
    if (done == 0 && !rest.empty()) {
      break;
    }
    queuedBytes_ -= done;
    sentOfFirst_ += done;
    if (done == rest.size()) {
      outgoing_.pop_front();
      sentOfFirst_ = 0;
    }
  }
  if (watchesWrites_ == outgoing_.empty()) {
    watchesWrites_ = !watchesWrites_;
    loop_->watch(socket_->descriptor(), tag_, watchesWrites_);
  }
}

// Hands over each complete message. Bytes are copied only for a message that has not fully arrived.
void Link::parse(std::string_view arrived, const std::function<void(Message)>& handle) {
  const bool continues = !incoming_.empty();
  std::string_view rest = continues ? std::string_view(incoming_.append(arrived)) : arrived;
  while (rest.size() >= kPacketHeader && !isDown()) {
    size_t size = 0;
    for (size_t at = 0; at < kPacketHeader; ++at) {
      size |= size_t{static_cast<uint8_t>(rest[at])} << (8 * at);
    }
    if (size <= mostBytes_ && rest.size() - kPacketHeader < size) {
      break;
    }
    auto message =
        size <= mostBytes_ ? decode(rest.substr(kPacketHeader, size), pool_) : std::nullopt;
    if (!message) {
      state_ = State::Broken;
      return;
    }
    rest.remove_prefix(kPacketHeader + size);
    handle(std::move(*message));
  }
  if (!continues || rest.size() < incoming_.size()) {
    // An assignment would keep the memory of a large message allocated.
    std::string(rest).swap(incoming_);
  }
}

void Link::serve(const std::function<void(Message)>& handle) {
  if (state_ == State::Connecting) {
    state_ = socket_->checkConnection();
  }
  flush();
  std::array<char, 1U << 16U> block; // NOLINT(*-member-init): filled by the kernel
  // We read to the end, so that the old reports of a rank that has disconnected never pass for
  // current ones. The bound keeps one peer from occupying the monitor's thread.
  for (int turn = 0; turn < 16 && state_ == State::Open; ++turn) {
    const auto got = socket_->receive(block);
    if (!got || *got == 0) {
      state_ = got ? state_ : State::Broken;
      return;
    }
    parse({block.data(), *got}, handle);
  }
}

} // namespace watchdog

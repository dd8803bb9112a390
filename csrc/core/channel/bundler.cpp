#include "core/channel/bundler.h"

#include <utility>

namespace watchdog {
namespace {

constexpr size_t kFullBundle = size_t{1} << 20U;

// Returns the common prefix's length in whole blocks, which memcmp compares far faster.
size_t commonStart(std::string_view one, std::string_view other) {
  constexpr size_t kBlock = 256;
  size_t same = 0;
  while (same + kBlock <= one.size() && one.substr(same, kBlock) == other.substr(same, kBlock)) {
    same += kBlock;
  }
  return same;
}

} // namespace

size_t Bundler::add(HubMember member, const Packet& packet) {
  const std::string_view body = bodyOf(packet);
  if (bytes_ + body.size() > kFullBundle) {
    seal();
  }
  const size_t repeated = commonStart(body, bodyOf(last_));
  bundle_.items.push_back({member, repeated, std::string(body.substr(repeated))});
  bytes_ += body.size();
  last_ = packet;
  return body.size() - repeated;
}

void Bundler::seal() {
  if (!bundle_.items.empty()) {
    full_.push_back(encode(std::exchange(bundle_, {})));
  }
  last_.reset();
  bytes_ = 0;
}

std::vector<Packet> Bundler::take() {
  seal();
  return std::exchange(full_, {});
}

void unpack(const Bundle& bundle, const std::function<void(HubMember, std::string_view)>& handle) {
  std::string body;
  for (const Bundle::Item& item : bundle.items) {
    body.resize(item.repeated);
    handle(item.member, body.append(item.rest));
  }
}

} // namespace watchdog

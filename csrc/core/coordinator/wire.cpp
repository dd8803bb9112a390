#include <algorithm>
#include <forward_list>
#include <type_traits>
#include <unordered_map>
#include <utility>

#include "core/coordinator/messages.h"
#include "core/coordinator/shared_pool.h"
#include "core/model/members.h"

namespace watchdog {
namespace {

// Stacks repeat their files and functions, so a text of at least this length is sent only once in a
// message, and then referred to by its number.
constexpr size_t kShortestShared = 12;
constexpr size_t kMostRepeatedBytes = size_t{64} << 20U;

template <typename Value>
concept IsShared = requires(Value value) { value.edit(); };

// The address of this variable identifies the type `Value` in a SharedPool.
template <typename Value>
char typeTag = 0;

class Writer {
 public:
  template <typename... Values>
  void operator()(const Values&... values) {
    (put(values), ...);
  }

  Packet finish() {
    const size_t size = bytes.size() - kPacketHeader;
    for (size_t at = 0; at < kPacketHeader; ++at) {
      bytes[at] = static_cast<char>(size >> (8 * at));
    }
    return std::make_shared<const std::string>(std::move(bytes));
  }

  std::string bytes = std::string(kPacketHeader, '\0');

 private:
  [[gnu::noinline]] void putNumber(uint64_t number) {
    for (; number >= 0x80; number >>= 7U) {
      bytes += static_cast<char>(number | 0x80U);
    }
    bytes += static_cast<char>(number);
  }

  void put(const std::string& text) {
    if (text.size() >= kShortestShared) {
      if (const auto [known, isNew] = shared_.try_emplace(text, shared_.size()); !isNew) {
        putNumber((2 * known->second) + 1);
        return;
      }
    }
    putNumber(2 * text.size());
    bytes += text;
  }

  template <typename Item>
  void put(const std::vector<Item>& items) {
    putNumber(items.size());
    for (const Item& item : items) {
      put(item);
    }
  }

  // A Shared part is sent as a text that refers to nothing outside it, so that equal parts have
  // equal bytes in every message.
  template <typename Value>
  void putShared(const Shared<Value>& shared) {
    if (!shared.isSet()) {
      putNumber(0);
      return;
    }
    Writer part;
    part.bytes.clear();
    part.put(*shared);
    put(parts_.emplace_front(std::move(part.bytes)));
  }

  template <typename Value>
  void put(const Value& value) {
    if constexpr (IsShared<Value>) {
      putShared(value);
    } else if constexpr (std::is_class_v<Value>) {
      visitMembers(value, *this);
    } else if constexpr (std::is_signed_v<Value>) {
      putNumber(static_cast<uint64_t>(value) + 1); // This makes -1, the usual "none", one byte.
    } else {
      putNumber(static_cast<uint64_t>(value));
    }
  }

  std::unordered_map<std::string_view, uint64_t> shared_;
  std::forward_list<std::string> parts_; // The keys of `shared_` may point into these.
};

// A Reader trusts no length in a message, and allocates little before it has read the bytes.
class Reader {
 public:
  Reader(std::string_view bytes, SharedPool& pool) : rest_(bytes), pool_(pool) {}

  template <typename... Values>
  void operator()(Values&... values) {
    (get(values), ...);
  }

  bool isWhole() const {
    return valid_ && rest_.empty();
  }

 private:
  static constexpr uint64_t kMostReserved = 64;

  // Most numbers take one byte.
  uint64_t getNumber() {
    if (rest_.empty() || static_cast<uint8_t>(rest_.front()) >= 0x80) {
      return getLongNumber();
    }
    const auto number = static_cast<uint8_t>(rest_.front());
    rest_.remove_prefix(1);
    return number;
  }

  [[gnu::noinline]] uint64_t getLongNumber() {
    uint64_t number = 0;
    for (unsigned shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<uint8_t>(rest_.front());
      rest_.remove_prefix(1);
      number |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) {
        return number;
      }
    }
    valid_ = false;
    return 0;
  }

  void addRepeated(size_t bytes) {
    repeated_ += bytes;
    valid_ = valid_ && repeated_ <= kMostRepeatedBytes;
  }

  [[gnu::noinline]] std::string_view getText() {
    const uint64_t head = getNumber();
    const uint64_t number = head / 2;
    if (head % 2 == 1) {
      addRepeated(number < shared_.size() ? shared_[number].size() : kMostRepeatedBytes + 1);
      return valid_ ? shared_[number] : "";
    }
    valid_ = valid_ && number <= rest_.size();
    const std::string_view text = rest_.substr(0, valid_ ? number : 0);
    if (text.size() >= kShortestShared) {
      shared_.push_back(text);
    }
    rest_.remove_prefix(text.size());
    return text;
  }

  void get(std::string& text) {
    if (const std::string_view sent = getText(); !sent.empty() || !text.empty()) {
      text = std::string(sent);
    }
  }

  // The strings that a Shared part repeats count towards the whole message's kMostRepeatedBytes,
  // even if the pool already has that part.
  template <typename Value>
  void getShared(Shared<Value>& shared) {
    const std::string_view bytes = getText();
    if (bytes.empty()) {
      return;
    }
    if (const auto* known = pool_.find(bytes, &typeTag<Value>)) {
      addRepeated(known->repeated);
      shared = Shared<Value>(std::static_pointer_cast<Value>(known->value));
      return;
    }
    const auto value = std::make_shared<Value>();
    Reader part(bytes, pool_);
    part.repeated_ = repeated_;
    part.get(*value);
    valid_ = valid_ && part.isWhole();
    if (valid_) {
      pool_.add(bytes, {value, &typeTag<Value>, part.repeated_ - repeated_});
    }
    repeated_ = part.repeated_;
    shared = Shared<Value>(value);
  }

  template <typename Item>
  void get(std::vector<Item>& items) {
    const uint64_t count = getNumber();
    items.reserve(std::min(count, kMostReserved));
    for (uint64_t left = count; left > 0 && valid_; --left) {
      get(items.emplace_back());
    }
  }

  template <typename Value>
  void get(Value& value) {
    if constexpr (IsShared<Value>) {
      getShared(value);
    } else if constexpr (std::is_class_v<Value>) {
      visitMembers(value, *this);
      if constexpr (requires { value.isValid(); }) {
        valid_ = valid_ && value.isValid();
      }
    } else if constexpr (std::is_enum_v<Value>) {
      const uint64_t number = getNumber();
      valid_ = valid_ && number <= static_cast<uint64_t>(Value::Last);
      value = valid_ ? static_cast<Value>(number) : Value::Last;
    } else {
      value = static_cast<Value>(getNumber() - (std::is_signed_v<Value> ? 1 : 0));
    }
  }

  std::string_view rest_;
  SharedPool& pool_;
  bool valid_ = true;
  std::vector<std::string_view> shared_;
  size_t repeated_ = 0;
};

template <size_t kIndex = 0>
void decodeKind(size_t kind, Reader& reader, std::optional<Message>& message) {
  if constexpr (kIndex < std::variant_size_v<Message>) {
    if (kind != kIndex) {
      decodeKind<kIndex + 1>(kind, reader, message);
      return;
    }
    reader(std::get<kIndex>(message.emplace(std::in_place_index<kIndex>)));
  }
}

} // namespace

bool Bundle::isValid() const {
  size_t previous = 0;
  size_t repeated = 0;
  return std::ranges::all_of(items, [&](const Item& item) {
    repeated += item.repeated;
    return item.repeated <= std::exchange(previous, item.repeated + item.rest.size()) &&
           repeated <= kMostRepeatedBytes;
  });
}

Packet encode(const Message& message) {
  Writer writer;
  writer(message.index());
  std::visit(writer, message);
  return writer.finish();
}

Packet packetOf(std::string_view body) {
  Writer writer;
  writer.bytes += body;
  return writer.finish();
}

Packet addLanes(const Packet& verdict, const std::vector<LaneId>& lanes) {
  constexpr size_t kLongestNumber = 10;
  Writer writer;
  writer.bytes.reserve(verdict->size() + (kLongestNumber * (lanes.size() + 1)));
  // The encoded verdict's last byte is its count of failed groups, 0, which the new list replaces.
  writer.bytes.assign(*verdict, 0, verdict->size() - 1);
  writer(lanes);
  return writer.finish();
}

std::optional<Message> decode(std::string_view body, SharedPool* pool) {
  SharedPool own; // Without a pool, a part that a message repeats would take memory each time.
  Reader reader(body, pool != nullptr ? *pool : own);
  size_t kind = 0;
  reader(kind);
  std::optional<Message> message;
  decodeKind(kind, reader, message);
  if (!reader.isWhole()) {
    message.reset();
  }
  return message;
}

} // namespace watchdog

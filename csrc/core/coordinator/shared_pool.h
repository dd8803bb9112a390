#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>

namespace watchdog {

// Remembers what the Shared parts of messages were decoded to, by their bytes. Most ranks of a job
// send the same stacks and calls, which the coordinator then neither decodes nor stores again.
class SharedPool {
 public:
  struct Entry {
    std::shared_ptr<void> value;
    const void* type = nullptr; // The same bytes may also encode a value of another type.
    // The value's repeated strings, which are sent only once, add this many bytes when decoded.
    size_t repeated = 0;
  };

  const Entry* find(std::string_view bytes, const void* type) const;
  // Now and then, this also forgets the values that nothing else holds.
  void add(std::string_view bytes, Entry entry);
  size_t size() const {
    return entries_.size();
  }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  std::unordered_multimap<std::string, Entry, Hash, std::equal_to<>> entries_;
  size_t weight_ = 0;
  size_t weightInUse_ = 0; // This was `weight_` just after unused values were last dropped.
};

} // namespace watchdog

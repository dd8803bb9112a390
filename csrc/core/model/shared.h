#pragma once

#include <initializer_list>
#include <memory>
#include <vector>

namespace watchdog {

// Shared holds a value that is often the same on many ranks, or absent. Its copies point at one
// value until they are edited, and the coordinator decodes equal ones only once: see SharedPool.
template <typename Value>
class Shared {
 public:
  Shared() = default;
  Shared(Value value) : value_(std::make_shared<Value>(std::move(value))) {}
  explicit Shared(std::shared_ptr<Value> value) : value_(std::move(value)) {}

  bool isSet() const {
    return value_ != nullptr;
  }
  // Returns a default value if none is set.
  const Value& operator*() const {
    return isSet() ? *value_ : *kDefault;
  }
  const Value* operator->() const {
    return &**this;
  }
  // The reference may be written through only until this object is next copied.
  Value& edit() {
    // Releasing the temporary copy orders our writes after the reads of another thread's copy.
    if (std::shared_ptr(value_).use_count() != 2) {
      value_ = std::make_shared<Value>(**this);
    }
    return *value_;
  }

 private:
  // This is a member, as a child forked while a local static is initialized would hang on its lock.
  static inline const Value* const kDefault = new Value;

  std::shared_ptr<Value> value_;
};

// A SharedList is read like a vector.
template <typename Item>
class SharedList : public Shared<std::vector<Item>> {
 public:
  using value_type = Item;
  using Shared<std::vector<Item>>::Shared;
  SharedList() = default;
  SharedList(std::initializer_list<Item> items) : Shared<std::vector<Item>>(std::vector(items)) {}

  auto begin() const {
    return (*this)->begin();
  }
  auto end() const {
    return (*this)->end();
  }
  size_t size() const {
    return (*this)->size();
  }
  bool empty() const {
    return size() == 0;
  }
  void push_back(Item item) {
    this->edit().push_back(std::move(item));
  }
  void clear() {
    *this = SharedList();
  }
};

} // namespace watchdog

#pragma once

#include <cstdint>
#include <string_view>

namespace watchdog {

// Ranks compare these values, so they must not depend on the process or the standard library.
constexpr uint64_t mix(uint64_t seed, uint64_t value) {
  // The seed is spread first, or two small numbers would cancel each other.
  uint64_t bits = (((seed + 1) * 0x9e3779b97f4a7c15ULL) + value) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 29U)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 32U);
}

constexpr uint64_t mixText(uint64_t seed, std::string_view text) {
  for (const char letter : text) {
    seed = mix(seed, static_cast<unsigned char>(letter));
  }
  return mix(seed, text.size());
}

} // namespace watchdog

#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/base/os.h"
#include "core/base/secrets.h"
#include "core/base/time.h"

namespace watchdog {

template <typename Part>
void append(std::string& text, const Part& part) {
  if constexpr (std::is_integral_v<Part> && !std::is_same_v<Part, char>) {
    text += std::to_string(part);
  } else {
    text += part;
  }
}

template <typename... Parts>
std::string cat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

inline bool contains(std::string_view text, std::string_view part) {
  // memmem is much faster than find(), which starts afresh at every slash of a path.
  return part.empty() ||
         (!text.empty() && memmem(text.data(), text.size(), part.data(), part.size()) != nullptr);
}

// Returns the rest of the text after each place where `word` stands as a whole identifier.
std::vector<std::string_view> afterWord(std::string_view text, std::string_view word);
bool isNameLetter(char letter);
// Returns the number after the first `label` in the text, or `absent` if it has no such label.
uint64_t numberAfter(std::string_view text, std::string_view label, int base, uint64_t absent = 0);

std::string join(const std::vector<std::string>& parts, std::string_view separator);
std::vector<std::string_view> split(std::string_view text, char separator);
std::string_view trim(std::string_view text);
std::string_view baseName(std::string_view path);

// Formats a time for people, as in "850 ms", "4.5 s" or "12 min".
std::string duration(Millis time);

// Makes text safe for one line of a terminal: valid UTF-8, no control characters, and at most
// `limit` bytes before the ellipsis. Text from outside needs printable(), which also hides secrets.
std::string clipped(std::string_view text, size_t limit);

// All text from outside, such as an exception or a line of source, must pass through here.
// Credentials are masked before the text is clipped, so nothing that we send or write holds one.
std::string printable(std::string_view text, size_t limit = 200, TextKind kind = TextKind::Prose);

// Returns about the first `limit` bytes of a file, or an empty string if it cannot be read.
inline std::string readFile(const std::string& path, size_t limit = size_t{1} << 22U) {
  return os().readFile(path, limit);
}

// Writes without taking the GIL or stdio's locks, which a stuck thread may hold.
inline void writeToStderr(std::string_view text) {
  os().writeToStderr(text);
}

} // namespace watchdog

#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "core/model/call.h"
#include "python/frames_layout.h"
#include "python/frames_memory.h"

namespace watchdog {

// Decodes Python's frames from copies. It touches no reference count and trusts no pointer.
class FrameDecoder {
 public:
  static constexpr size_t kMostFrames = 128;

  struct Link {
    const cpython::RawFrame* address = nullptr;
    cpython::RawFrame frame; // without its locals
  };
  // Innermost first, without shims.
  using Chain = std::vector<Link>;

  explicit FrameDecoder(const Memory& memory) : memory_(memory) {}

  // Follows at most `limit` links; false if one of them led nowhere.
  bool follow(const cpython::RawFrame* innermost, size_t limit, Chain& chain) const;

  // Stops at kMostFrames, or with false at the first frame that makes no sense.
  bool decode(const Chain& chain, Stack& stack);

  bool runs(const Link& link, std::string_view function);

  // The argument after `self` if it is an int that can be an index; otherwise -1.
  int64_t indexArgument(const Link& link);

 private:
  struct Code {
    bool valid = false;
    PyCodeObject object;
    Frame frame; // without a line
    std::string lineTable;
  };

  const Code& codeAt(const Link& link);
  bool isA(const PyObject& object, const PyTypeObject& type) const;
  bool readText(const PyObject* address, std::string& text) const;
  bool readBytes(const PyObject* address, std::string& bytes) const;
  int64_t readIndex(const PyObject* address) const;

  const Memory& memory_;
  std::unordered_map<const PyCodeObject*, Code> codes_;
};

} // namespace watchdog

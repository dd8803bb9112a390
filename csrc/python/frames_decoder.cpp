#include "python/frames_decoder.h"

#include <algorithm>

#if WATCHDOG_KNOWS_FRAMES

namespace watchdog {
namespace {

constexpr size_t kMostLetters = 4096;
constexpr size_t kMostTableBytes = size_t{1} << 22U;

void appendUtf8(std::string& text, uint32_t letter) {
  // Python keeps a file name's undecodable bytes as lone surrogates.
  const bool isEscapedByte = letter >= 0xdc80 && letter <= 0xdcff;
  if (letter < 0x80 || isEscapedByte) {
    text += static_cast<char>(letter);
    return;
  }
  if (letter > 0x10ffff || (letter >= 0xd800 && letter <= 0xdfff)) {
    letter = 0xfffd;
  }
  const unsigned following = letter < 0x800 ? 1 : letter < 0x10000 ? 2 : 3;
  text += static_cast<char>((0xff80U >> following) | (letter >> (6 * following)));
  for (unsigned left = following; left-- > 0;) {
    text += static_cast<char>(0x80U | ((letter >> (6 * left)) & 0x3fU));
  }
}

#if PY_MINOR_VERSION == 10

// The table holds pairs: the bytes of code covered, and the change of line.
int32_t lineAt(std::string_view table, uint32_t line, int64_t offset) {
  constexpr int8_t kNoLine = -128;
  for (size_t at = 0; at + 1 < table.size() && offset >= 0; at += 2) {
    const auto change = static_cast<int8_t>(table[at + 1]);
    line += change == kNoLine ? 0 : change;
    offset -= static_cast<uint8_t>(table[at]);
  }
  return static_cast<int32_t>(line);
}

#else

// Each byte holds six bits of the number, lowest first, and the lowest bit of all is the sign.
int32_t signedVarint(std::string_view bytes) {
  uint32_t value = 0;
  for (size_t at = 0; at < bytes.size() && at < 6; ++at) {
    value |= (bytes[at] & 0x3fU) << (6 * at);
    if ((bytes[at] & 0x40U) == 0) {
      break;
    }
  }
  const auto size = static_cast<int32_t>(value >> 1U);
  return (value & 1U) != 0 ? -size : size;
}

// Only the first byte of an entry has its top bit set. That byte holds the entry's form and how
// many instructions it covers. An instruction without a line gets that of the one before.
int32_t lineAt(std::string_view table, uint32_t line, int64_t offset) {
  for (size_t at = 0; at < table.size() && offset >= 0; ++at) {
    const auto first = static_cast<uint8_t>(table[at]);
    if (first < 0x80) {
      continue;
    }
    const unsigned form = (first >> 3U) & 0xfU;
    if (form == PY_CODE_LOCATION_INFO_NO_COLUMNS || form == PY_CODE_LOCATION_INFO_LONG) {
      line += signedVarint(table.substr(at + 1));
    } else if (form == PY_CODE_LOCATION_INFO_ONE_LINE1 || form == PY_CODE_LOCATION_INFO_ONE_LINE2) {
      line += form - PY_CODE_LOCATION_INFO_ONE_LINE0;
    }
    offset -= ((first & 7U) + 1) * cpython::kInstructionBytes;
  }
  return static_cast<int32_t>(line);
}

#endif

} // namespace

bool FrameDecoder::follow(const cpython::RawFrame* innermost, size_t limit, Chain& chain) const {
  for (Link link{.address = innermost}; link.address != nullptr && limit > 0; --limit) {
    if (!memory_.copy(link.address, &link.frame, cpython::kLocalsOffset)) {
      return false;
    }
    if (cpython::codeOf(link.frame) != nullptr) {
      useMainBytecode(link.frame);
      chain.push_back(link);
    }
    link.address = cpython::callerOf(link.frame);
  }
  return true;
}

// In a free-threaded Python, each thread runs its own copy of a function's bytecode. This points
// our copy of the frame at the same instruction in the code object, so that its line can be found.
void FrameDecoder::useMainBytecode([[maybe_unused]] cpython::RawFrame& frame) const {
#if defined(Py_GIL_DISABLED) && PY_MINOR_VERSION >= 14
  const PyCodeObject* code = cpython::codeOf(frame);
  const size_t entry = offsetof(_PyCodeArray, entries) + frame.tlbc_index * sizeof(char*);
  const void* copies = nullptr;
  uintptr_t copy = 0;
  if (memory_.read(past(code, offsetof(PyCodeObject, co_tlbc)), copies) &&
      memory_.read(past(copies, entry), copy)) {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(frame.instr_ptr) - copy;
    frame.instr_ptr = static_cast<_Py_CODEUNIT*>(
        const_cast<void*>(past(code, offsetof(PyCodeObject, co_code_adaptive) + offset)));
  }
#endif
}

bool FrameDecoder::decode(const Chain& chain, Stack& stack) {
  for (size_t at = 0; at < chain.size() && stack.size() < kMostStackFrames; ++at) {
    const Code& code = codeAt(chain[at]);
    if (!code.valid) {
      return false;
    }
    const cpython::RawFrame& frame = chain[at].frame;
    if (cpython::hasStarted(frame, code.object)) {
      stack.push_back(code.frame);
      stack.back().line =
          lineAt(code.lineTable, code.object.co_firstlineno, cpython::offsetInCode(frame));
    }
  }
  return true;
}

bool FrameDecoder::runs(const Link& link, std::string_view function) {
  const Code& code = codeAt(link);
  return code.valid && code.frame.function == function;
}

int64_t FrameDecoder::indexArgument(const Link& link) {
  const Code& code = codeAt(link);
  if (!code.valid || code.object.co_argcount < 2) {
    return -1;
  }
  size_t slot = 1;
#if PY_MINOR_VERSION == 10
  // An argument that a closure captures has moved to a cell, behind the other locals.
  Py_ssize_t argument = 0;
  PyVarObject cells;
  if (code.object.co_cell2arg != nullptr && memory_.read(code.object.co_cellvars, cells)) {
    for (Py_ssize_t cell = 0; cell < std::min<Py_ssize_t>(cells.ob_size, 256); ++cell) {
      if (memory_.read(past(code.object.co_cell2arg, cell * sizeof argument), argument) &&
          argument == 1) {
        slot = code.object.co_nlocals + cell;
      }
    }
  }
#endif
  uintptr_t bits = 0;
  if (!memory_.read(past(link.address, cpython::kLocalsOffset + slot * sizeof(void*)), bits)) {
    return -1;
  }
  const PyObject* value = cpython::objectIn(bits);
  PyCellObject cell;
  const bool isCell = memory_.read(value, cell) && isA(cell.ob_base, PyCell_Type);
  return readIndex(isCell ? cell.ob_ref : value);
}

const FrameDecoder::Code& FrameDecoder::codeAt(const Link& link) {
  const PyCodeObject* address = cpython::codeOf(link.frame);
  const auto [entry, isNew] = codes_.try_emplace(address);
  Code& code = entry->second;
  if (isNew) {
    code.valid = memory_.read(address, code.object) &&
                 isA(*reinterpret_cast<const PyObject*>(&code.object), PyCode_Type) &&
                 readText(code.object.co_filename, code.frame.file) &&
                 readText(code.object.co_name, code.frame.function) &&
                 readBytes(code.object.co_linetable, code.lineTable);
    code.frame.user = isUserFile(code.frame.file);
    code.frame.known = kindOfCode(address);
  }
  return code;
}

bool FrameDecoder::isA(const PyObject& object, const PyTypeObject& type) const {
  return object.ob_type == memory_.global(&type);
}

bool FrameDecoder::readText(const PyObject* address, std::string& text) const {
  PyASCIIObject head;
  unsigned long flags = 0;
  if (!memory_.read(address, head) ||
      !memory_.read(past(head.ob_base.ob_type, offsetof(PyTypeObject, tp_flags)), flags) ||
      (flags & Py_TPFLAGS_UNICODE_SUBCLASS) == 0) {
    return false;
  }
  const void* data =
      past(address, head.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject));
  if (!head.state.compact && !memory_.read(past(address, offsetof(PyUnicodeObject, data)), data)) {
    return false;
  }
  const size_t width = head.state.kind;
  std::string raw(std::min<size_t>(head.length, kMostLetters) * width, '\0');
  if ((width != 1 && width != 2 && width != 4) || !memory_.copy(data, raw.data(), raw.size())) {
    return false;
  }
  for (Py_ssize_t at = 0; at * width < raw.size(); ++at) {
    appendUtf8(text, PyUnicode_READ(static_cast<int>(width), raw.data(), at));
  }
  return true;
}

bool FrameDecoder::readBytes(const PyObject* address, std::string& bytes) const {
  PyVarObject head;
  if (!memory_.read(address, head) || !isA(head.ob_base, PyBytes_Type)) {
    return false;
  }
  bytes.resize(std::min<size_t>(head.ob_size, kMostTableBytes));
  return memory_.copy(past(address, offsetof(PyBytesObject, ob_sval)), bytes.data(), bytes.size());
}

int64_t FrameDecoder::readIndex(const PyObject* address) const {
  PyVarObject head; // The digits follow this header.
  if (!memory_.read(address, head) || !isA(head.ob_base, PyLong_Type)) {
    return -1;
  }
#if PY_MINOR_VERSION < 12
  const Py_ssize_t digits = head.ob_size;
#else
  // `ob_size` holds the number of digits above three flag bits, of which the second means negative.
  const Py_ssize_t digits = (head.ob_size & 2) != 0 ? -1 : head.ob_size >> 3;
#endif
  if (digits < 0) {
    return -1;
  }
  int64_t value = 0;
  for (Py_ssize_t at = digits; at-- > 0;) {
    digit part = 0;
    if (digits > 64 || value > (INT64_MAX >> PyLong_SHIFT) ||
        !memory_.read(past(address, sizeof head + at * sizeof part), part)) {
      return -1;
    }
    value = (value << PyLong_SHIFT) | part;
  }
  return value;
}

} // namespace watchdog

#endif

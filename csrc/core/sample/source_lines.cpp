#include "core/sample/source_lines.h"

#include <array>
#include <map>

#include "core/base/detached.h"
#include "core/base/text.h"

namespace watchdog {
namespace {

void addSourceLines(Stack& stack, std::map<std::string, std::string>& files) {
  for (Frame& frame : stack) {
    if ((!frame.user && &frame != stack.data()) || !frame.text.empty()) {
      continue;
    }
    const auto [file, isNew] = files.try_emplace(frame.file);
    if (isNew) {
      file->second = readFile(frame.file);
    }
    std::string_view rest = file->second;
    for (int32_t line = 1; line < frame.line && !rest.empty(); ++line) {
      const size_t end = rest.find('\n');
      rest.remove_prefix(end == std::string_view::npos ? rest.size() : end + 1);
    }
    frame.text = printable(trim(rest.substr(0, rest.find('\n'))), 160);
  }
}

} // namespace

void addSourceLines(Snapshot& snapshot) {
  auto withText = askBounded("watchdog-source", 200, [copy = snapshot]() mutable {
    std::map<std::string, std::string> files;
    addSourceLines(copy.crash.stack, files);
    for (Site& site : copy.sites) {
      addSourceLines(site.stack, files);
    }
    for (ThreadState& thread : copy.threads) {
      addSourceLines(thread.stack, files);
    }
    for (WorkerState& worker : copy.workers) {
      addSourceLines(worker.stack, files);
    }
    return std::move(copy);
  });
  if (withText) {
    snapshot = std::move(*withText);
  }
}

Hint<bool> seemsToWaitForDevice(const Stack& stack) {
  constexpr auto kCalls = std::to_array<std::string_view>(
      {".item()", ".cpu()", ".tolist()", "ynchronize(", ".cuda()", ".to(device)"});
  const auto isThere = [&](std::string_view call) { return contains(stack[0].text, call); };
  return Hint(
      !stack.empty() &&
      (stack[0].function == "synchronize" || std::any_of(kCalls.begin(), kCalls.end(), isThere)));
}

} // namespace watchdog

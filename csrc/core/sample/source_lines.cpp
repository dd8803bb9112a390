#include "core/sample/source_lines.h"

#include <array>
#include <map>

#include "core/base/detached.h"
#include "core/base/text.h"

namespace watchdog {
namespace {

constexpr size_t kLongestLine = 160;

void forEachStack(Snapshot& snapshot, const std::function<void(Stack&)>& visit) {
  visit(snapshot.crash.stack);
  for (Site& site : snapshot.sites) {
    visit(site.stack);
  }
  for (ThreadState& thread : snapshot.threads) {
    visit(thread.stack);
  }
  for (WorkerState& worker : snapshot.workers) {
    visit(worker.stack);
  }
  for (SeenException& seen : snapshot.background.exceptions) {
    visit(seen.stack);
  }
}

void addSourceLines(Stack& stack, std::map<std::string, std::string>& files) {
  for (Frame& frame : stack) {
    if ((!isProgram(frame) && &frame != stack.data()) || !frame.text.empty()) {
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
    frame.text = printable(trim(rest.substr(0, rest.find('\n'))), kLongestLine);
  }
}

} // namespace

void addSourceLines(Snapshot& snapshot) {
  auto withText = askBounded("watchdog-source", 200, [copy = snapshot]() mutable {
    std::map<std::string, std::string> files;
    forEachStack(copy, [&](Stack& stack) { addSourceLines(stack, files); });
    return std::move(copy);
  });
  if (withText) {
    snapshot = std::move(*withText);
  }
}

void addCachedLines(Host& host, Snapshot& snapshot) {
  std::vector<Frame*> lacking;
  Stack asked;
  forEachStack(snapshot, [&](Stack& stack) {
    for (Frame& frame : stack) {
      if (frame.user && frame.text.empty()) {
        lacking.push_back(&frame);
        asked.push_back(frame);
      }
    }
  });
  if (lacking.empty()) {
    return;
  }
  static OneAtATime python;
  const auto lines =
      python.ask("watchdog-gil", 100, [&host, asked] { return host.cachedLines(asked); });
  for (size_t at = 0; lines && at < std::min(lines->size(), lacking.size()); ++at) {
    lacking[at]->text = printable(trim((*lines)[at]), kLongestLine);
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

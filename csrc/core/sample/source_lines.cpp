#include "core/sample/source_lines.h"

#include <array>
#include <map>

#include "core/base/detached.h"
#include "core/base/text.h"

namespace watchdog {
namespace {

constexpr size_t kLongestLine = 160;

class Sources {
 public:
  const std::vector<std::string_view>& linesOf(const std::string& path) {
    const auto [file, isNew] = files_.try_emplace(path);
    if (isNew) {
      file->second.text = readFile(path);
      file->second.lines = split(file->second.text, '\n');
    }
    return file->second.lines;
  }

  // Returns "" if the file has no such line, as when it was edited after the job started.
  std::string_view lineOf(const std::string& path, int32_t number) {
    const auto& lines = linesOf(path);
    return number > 0 && number <= std::ssize(lines) ? lines[number - 1] : "";
  }

 private:
  struct File {
    std::string text;
    std::vector<std::string_view> lines;
  };
  std::map<std::string, File> files_;
};

std::string printableCode(std::string_view line) {
  return printable(trim(line), kLongestLine, TextKind::Source);
}

void addSourceLines(Stack& stack, Sources& sources) {
  for (Frame& frame : stack) {
    if ((isUsersOrLibrarys(frame) || &frame == stack.data()) && frame.text.empty()) {
      frame.text = printableCode(sources.lineOf(frame.file, frame.line));
    }
  }
}

std::string loopAbove(const Frame& frame, Sources& sources) {
  constexpr int32_t kFarthest = 32;
  for (int32_t number = frame.line - 1; number >= frame.line - kFarthest; --number) {
    const std::string_view line = trim(sources.lineOf(frame.file, number));
    if (line.starts_with("for ") || line.starts_with("def ")) {
      return line.starts_with("for ") ? printableCode(line) : "";
    }
  }
  return "";
}

// Empties the line's string literals, but for subscripts such as state["epoch"].
std::string withoutLiterals(std::string_view line) {
  if (contains(line, R"(""")") || contains(line, "'''")) {
    return R"("...")"; // The line may begin inside a literal.
  }
  std::string kept;
  for (size_t at = 0; at < line.size(); ++at) {
    const size_t start = at;
    if (line[start] != '"' && line[start] != '\'') {
      kept += line[at];
      continue;
    }
    do {
      at += line[at] == '\\' ? 2 : 1;
    } while (at < line.size() && line[at] != line[start]);
    const bool isKey = start > 1 && line[start - 1] == '[' && isNameLetter(line[start - 2]);
    kept += isKey ? line.substr(start, at - start + 1) : R"("...")";
  }
  return kept;
}

// Returns the line without the contents of its string literals, which may be credentials. Only an
// `if`, `elif` or `while` keeps them, because they may explain why ranks took different branches.
std::string nearbyCode(std::string_view line) {
  const std::string_view code = trim(line);
  const bool isCondition =
      code.starts_with("if ") || code.starts_with("elif ") || code.starts_with("while ");
  return isCondition ? printableCode(code) : printableCode(withoutLiterals(code));
}

// Reads the source around each frame's line. This has its own time limit, so that running out of
// time here does not lose the lines of the stacks themselves.
void addNearbyLines(std::vector<FrameState>& frames) {
  const auto read = [copy = frames]() mutable {
    Sources sources;
    for (FrameState& frame : copy) {
      for (SourceLine& line : frame.source) {
        const std::string_view text = sources.lineOf(frame.place.file, line.number);
        const size_t indent = text.find_first_not_of(" \t");
        line.text = std::string(indent < kLongestLine ? indent : 0, ' ') +
                    (line.number == frame.place.line ? printableCode(text) : nearbyCode(text));
      }
    }
    return std::move(copy);
  };
  if (auto withText = askBounded("watchdog-source", kReadPatience, read)) {
    frames = std::move(*withText);
  }
}

} // namespace

void addSourceLines(Snapshot& snapshot, bool withLoops) {
  auto withText =
      askBounded("watchdog-source", kReadPatience, [copy = snapshot, withLoops]() mutable {
        Sources sources;
        forEachStack(copy, [&](Stack& stack) { addSourceLines(stack, sources); });
        for (Site& site : copy.sites.edit()) {
          for (const Frame& frame : withLoops ? programFrames(site.stack) : Stack{}) {
            site.loops.push_back(loopAbove(frame, sources));
          }
        }
        return std::move(copy);
      });
  if (withText) {
    snapshot = std::move(*withText);
  }
  if (withText && !snapshot.rankContext->frames.empty()) {
    addNearbyLines(snapshot.rankContext.edit().frames);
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
  const auto lines = python.ask(
      "watchdog-gil", kSourceCachePatience, [&host, asked] { return host.cachedLines(asked); });
  for (size_t at = 0; lines && at < std::min(lines->size(), lacking.size()); ++at) {
    lacking[at]->text = printableCode((*lines)[at]);
  }
}

bool seemsToWaitForDevice(const Stack& stack) {
  constexpr auto kCalls = std::to_array<std::string_view>(
      {".item()", ".cpu()", ".tolist()", ".numpy()", "ynchronize(", ".cuda()", ".to(device)"});
  const auto isThere = [&](std::string_view call) { return contains(stack[0].text, call); };
  return !stack.empty() &&
         (stack[0].function == "synchronize" || std::ranges::any_of(kCalls, isThere));
}

} // namespace watchdog

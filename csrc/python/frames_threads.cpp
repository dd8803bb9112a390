// Reads the stacks of other threads and processes. Those change as we read, so we read only copies,
// and start again when a walk goes astray.

#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "core/model/torch_frames.h"
#include "python/frames_decoder.h"

// _PyRuntime's header is not valid C++ before 3.13, and its layout changes in patch releases.
extern "C" {
PyAPI_DATA(struct pyruntimestate) _PyRuntime; // NOLINT(bugprone-reserved-identifier)
}

namespace watchdog {

#if WATCHDOG_KNOWS_FRAMES

namespace {

constexpr size_t kNotFound = SIZE_MAX;
constexpr size_t kMostThreadStates = 4096;
constexpr size_t kMostForeignLinks = 2048;
// Each frame costs a system call to read, so the threads that are not read in full share a budget
// of this many frames. Each still gets kFewestLinks once the budget is spent.
constexpr size_t kLinksForOthers = 4096;
constexpr size_t kFewestLinks = 12;
constexpr ptrdiff_t kOutermostKept = 32;
constexpr int kListAttempts = 16;
constexpr int kStackAttempts = 4;

// These say where _PyRuntime points at the main interpreter, and where that points at its threads.
std::atomic<size_t> interpreterOffset{kNotFound};
std::atomic<size_t> threadListOffset{kNotFound};

size_t findPointer(const void* object, size_t from, size_t limit, const void* wanted) {
  for (size_t offset = from; offset < limit; offset += sizeof(void*)) {
    if (*static_cast<const void* const*>(past(object, offset)) == wanted) {
      return offset;
    }
  }
  return kNotFound;
}

struct ListedThread {
  const PyThreadState* address = nullptr;
  uint64_t ident = 0;
};

// Returns false if a thread that ended meanwhile broke the walk.
bool walkThreads(
    const Memory& memory, const void* interpreter, std::vector<ListedThread>& threads) {
  const PyThreadState* address = nullptr;
  if (!memory.read(past(interpreter, threadListOffset), address)) {
    return false;
  }
  while (address != nullptr && threads.size() < kMostThreadStates) {
    PyThreadState state;
    if (!memory.read(address, state) || state.interp != interpreter ||
        (!threads.empty() && state.prev != threads.back().address)) {
      return false;
    }
    threads.push_back({.address = address, .ident = state.thread_id});
    address = state.next;
  }
  return true;
}

// Lists the newest thread first, so the main thread is last.
std::vector<ListedThread> listThreads(const Memory& memory) {
  const void* interpreter = nullptr;
  if (interpreterOffset == kNotFound || threadListOffset == kNotFound ||
      !memory.read(past(memory.global(&_PyRuntime), interpreterOffset), interpreter) ||
      interpreter == nullptr) {
    return {};
  }
  // A freed thread state can look like the end of the list, so we walk until two walks agree.
  std::vector<ListedThread> best;
  for (int attempt = 0; attempt < kListAttempts; ++attempt) {
    std::vector<ListedThread> threads;
    if (walkThreads(memory, interpreter, threads) && !threads.empty()) {
      if (!best.empty() && best.back().address == threads.back().address) {
        return threads;
      }
      best = std::move(threads);
    }
  }
  return best;
}

struct ForeignStack {
  FrameDecoder::Chain chain;
  Stack stack;
};

ForeignStack readStack(
    const Memory& memory, FrameDecoder& decoder, const ListedThread& thread, size_t mostLinks) {
  ForeignStack best;
  for (int attempt = 0; attempt < kStackAttempts; ++attempt) {
    PyThreadState state;
    const cpython::RawFrame* innermost = nullptr;
    if (!memory.read(thread.address, state) || state.thread_id != thread.ident ||
        !memory.read(
            static_cast<const void*>(cpython::innermostSlot(thread.address, state)), innermost)) {
      break;
    }
    ForeignStack seen;
    const bool whole = decoder.follow(innermost, mostLinks, seen.chain);
    // We keep the outermost frames too, as the job's own may lie beyond a library's deep recursion.
    if (const auto surplus = std::ssize(seen.chain) - ptrdiff_t{kMostStackFrames}; surplus > 0) {
      const auto outer = seen.chain.end() - kOutermostKept;
      seen.chain.erase(outer - surplus, outer);
    }
    if (decoder.decode(seen.chain, seen.stack) && whole) {
      return seen;
    }
    if (seen.stack.size() > best.stack.size()) {
      best = std::move(seen);
    }
  }
  return best;
}

// Returns the index of the sample that a DataLoader worker is loading, or -1. Datasets wrap other
// datasets, and only the outermost __getitem__ was given the loader's index.
int64_t findSample(FrameDecoder& decoder, const FrameDecoder::Chain& chain) {
  const FrameDecoder::Link* outermost = nullptr;
  for (const FrameDecoder::Link& link : chain) {
    if (decoder.runs(link, kWorkerLoopFunction)) {
      break; // The outer frames are those of the parent, at the time of the fork.
    }
    outermost = decoder.runs(link, "__getitem__") ? &link : outermost;
  }
  return outermost != nullptr ? decoder.indexArgument(*outermost) : -1;
}

} // namespace

// Finds the offsets of the thread list by searching for the pointers that the public API returns.
void findThreadList() {
  constexpr size_t kRuntimeReach = 2048;
  constexpr size_t kInterpreterReach = 16384; // Every version's interpreter state is larger.
  PyInterpreterState* interpreter = PyInterpreterState_Main();
  // The pointer to the main interpreter follows that to the newest one.
  const size_t newest = findPointer(&_PyRuntime, 0, kRuntimeReach, PyInterpreterState_Head());
  if (newest != kNotFound) {
    interpreterOffset =
        findPointer(&_PyRuntime, newest + sizeof(void*), kRuntimeReach, interpreter);
  }
  // We try several times, since a native thread can change the list without holding the GIL.
  for (int attempt = 0; attempt < kListAttempts && threadListOffset == kNotFound; ++attempt) {
    const PyThreadState* head = PyInterpreterState_ThreadHead(interpreter);
    const size_t offset = findPointer(interpreter, 0, kInterpreterReach, head);
    threadListOffset = head == PyInterpreterState_ThreadHead(interpreter) ? offset : kNotFound;
  }
}

std::vector<Host::ThreadStack> readThreadStacks(const std::vector<uint64_t>& inFull) {
  const Memory memory(getpid());
  FrameDecoder decoder(memory);
  const std::vector<ListedThread> threads = listThreads(memory);
  std::vector<Host::ThreadStack> stacks;
  size_t linksLeft = kLinksForOthers;
  // The oldest thread is read first, as one that has yet to start has no ident, or its creator's.
  for (auto thread = threads.rbegin(); thread != threads.rend(); ++thread) {
    const auto isIt = [&](const Host::ThreadStack& each) { return each.ident == thread->ident; };
    const bool matters = std::ranges::count(inFull, thread->ident) > 0;
    ForeignStack seen = readStack(
        memory, decoder, *thread,
        matters ? kMostForeignLinks : std::clamp(linksLeft, kFewestLinks, kMostStackFrames));
    linksLeft -= matters ? 0 : std::min(linksLeft, seen.chain.size());
    Stack& stack = seen.stack;
    const auto known = std::find_if(stacks.begin(), stacks.end(), isIt);
    if (known == stacks.end() && thread->ident != 0) {
      stacks.push_back({.ident = thread->ident, .stack = std::move(stack)});
    } else if (known != stacks.end() && known->stack.empty()) {
      known->stack = std::move(stack);
    }
  }
  return stacks;
}

std::function<Stack()> stackReaderOf(uint64_t ident) {
  const auto memory = std::make_shared<const Memory>(getpid());
  ListedThread thread;
  for (const ListedThread& each : listThreads(*memory)) {
    thread = each.ident == ident ? each : thread;
  }
  return [memory, decoder = std::make_shared<FrameDecoder>(*memory), thread] {
    return readStack(*memory, *decoder, thread, kMostForeignLinks).stack;
  };
}

std::optional<WorkerState> readWorker(int pid) {
  if (pid <= 0 || !canReadFrames()) {
    return std::nullopt;
  }
  const Memory memory(pid);
  const std::vector<ListedThread> threads = listThreads(memory);
  if (threads.empty()) {
    return std::nullopt;
  }
  FrameDecoder decoder(memory);
  ForeignStack main = readStack(memory, decoder, threads.back(), kMostForeignLinks);
  return WorkerState{
      .pid = pid, .sample = findSample(decoder, main.chain), .stack = std::move(main.stack)};
}

#else

std::vector<Host::ThreadStack> readThreadStacks(const std::vector<uint64_t>& /*inFull*/) {
  return {};
}

std::function<Stack()> stackReaderOf(uint64_t /*ident*/) {
  return [] { return Stack{}; };
}

std::optional<WorkerState> readWorker(int /*pid*/) {
  return std::nullopt;
}

#endif

} // namespace watchdog

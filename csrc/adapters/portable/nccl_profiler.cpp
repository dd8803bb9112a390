#include "adapters/portable/nccl_profiler.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "adapters/portable/declared_lane.h"
#include "core/base/detached.h"
#include "core/base/fault.h"
#include "core/base/process.h"
#include "core/base/text.h"

namespace watchdog {

// ---- These mirror version 5 of NCCL's profiler interface, for which the wheels have no header.

// NCCL starts this event at a launch and stops it when the launch returns, on the same thread.
constexpr int kGroupEvent = 1U << 8U;
constexpr int kCollectiveEvent = 1U << 9U;

struct ProfilerEvent {
  uint64_t type;
  void* parent;
  int rank;
  // Only the event of a collective has the fields below.
  const char* function;
  size_t count;
  const char* datatype;
  int root;
  void* stream;
  bool isCaptured;
};

struct ProfilerPlugin {
  const char* name;
  int (*init)(void**, uint64_t, int*, const char*, int, int, int, void*);
  int (*startEvent)(void*, void**, const ProfilerEvent*);
  int (*stopEvent)(void*);
  int (*recordEventState)(void*, int, void*);
  int (*finalize)(void*);
};

namespace {

Signature signatureOf(const ProfilerEvent& event) {
  struct Datatype {
    std::string_view nccl;
    std::string_view torch;
    int64_t bytes;
  };
  constexpr auto kDatatypes = std::to_array<Datatype>(
      {{"ncclInt8", "int8", 1},
       {"ncclUint8", "uint8", 1},
       {"ncclInt32", "int32", 4},
       {"ncclUint32", "uint32", 4},
       {"ncclInt64", "int64", 8},
       {"ncclUint64", "uint64", 8},
       {"ncclFloat16", "float16", 2},
       {"ncclFloat32", "float32", 4},
       {"ncclFloat64", "float64", 8},
       {"ncclBfloat16", "bfloat16", 2},
       {"ncclFloat8e4m3", "float8_e4m3fn", 1},
       {"ncclFloat8e5m2", "float8_e5m2", 1}});
  constexpr auto kFunctions = std::to_array<std::pair<std::string_view, Op>>(
      {{"AllReduce", Op::AllReduce},
       {"AllGather", Op::AllGather},
       {"ReduceScatter", Op::ReduceScatter},
       {"Broadcast", Op::Broadcast},
       {"Reduce", Op::Reduce}});
  const auto* function =
      std::ranges::find(kFunctions, event.function, &decltype(kFunctions)::value_type::first);
  const auto* datatype = std::ranges::find(kDatatypes, event.datatype, &Datatype::nccl);
  const Datatype type = datatype != kDatatypes.end() ? *datatype : Datatype{"", "", 1};
  const Op op = function != kFunctions.end() ? function->second : Op::Unknown;
  const auto count = static_cast<int64_t>(event.count);
  return {
      .op = op,
      .dtype = dtypeNamed(type.torch),
      .reduceOp = Signature::kUnrecorded,
      .peer = isRooted(op) ? event.root : kNoRank,
      .count = count,
      .bytes = count * type.bytes};
}

// ---- These functions tell torch's communicators, which the c10d adapter watches, from all others.

// Returns the innermost library on this thread's stack that is neither NCCL's nor ours.
std::string_view callingLibrary() {
  std::array<void*, 32> frames{};
  const int count = backtrace(frames.data(), frames.size());
  Dl_info own{};
  dladdr(reinterpret_cast<void*>(&callingLibrary), &own);
  for (int at = 0; at < count; ++at) {
    if (Dl_info info{}; dladdr(frames.at(at), &info) != 0 && info.dli_fbase != own.dli_fbase &&
                        !baseName(info.dli_fname).starts_with("libnccl")) {
      return baseName(info.dli_fname);
    }
  }
  return "";
}

bool isTorch(std::string_view library) {
  return library.starts_with("libtorch");
}

// Guesses whether torch is creating the communicator. NCCL may do that on a thread of its own,
// whose stack does not tell. The first collective corrects a wrong guess.
bool seemsToBeTorchs(Recorder& recorder) {
  const std::string_view library = callingLibrary();
  if (!library.starts_with("libstdc++") && !library.starts_with("libc.") &&
      !library.starts_with("libpthread")) {
    return isTorch(library);
  }
  return std::ranges::any_of(recorder.threads(), [](const auto& thread) {
    return thread->blockedOn != 0 ||
           thread->regionsOf(WaitKind::Init) + thread->regionsOf(WaitKind::NewGroup) > 0;
  });
}

// ---- NCCL calls the plugin through the functions below.

struct Profiling {
  std::shared_ptr<Recorder> recorder;
  std::function<void(ProfiledCommunicator)> meet;
  int pid = getpid();
};
// This is never freed, because NCCL's threads may be reading it.
std::atomic<const Profiling*> profiling{nullptr};

// A communicator's state needs no lock, as NCCL lets only one thread use it at a time.
struct Context {
  const Profiling* owner = nullptr;
  ProfiledCommunicator communicator;
  std::shared_ptr<DeclaredLane> lane;
  Ticket latest;
  bool hasCalled = false;

  void open() {
    constexpr Traits kTraits = {Trait::HidesEnds, Trait::OnlyWarns, Trait::ComparesNothing};
    lane = DeclaredLane::open(
        owner->recorder,
        {communicator.world, communicator.name, communicator.rank, communicator.size, kTraits, {}});
    startDetached("watchdog-meet", [meet = owner->meet, which = communicator] { meet(which); });
  }
  void close() {
    if (const auto closing = std::exchange(lane, nullptr)) {
      closing->mark({latest, latest ? 1U : 0U}, kDone);
      closing->closed = true;
    }
  }
};

// This is the communicator of the call that this thread is launching.
thread_local std::shared_ptr<DeclaredLane> launching;

void noteCollective(Context& context, const ProfilerEvent& event) {
  if (!std::exchange(context.hasCalled, true)) {
    if (isTorch(callingLibrary())) {
      context.close();
    } else if (!context.lane) {
      context.open();
    }
  }
  // A call captured in a CUDA graph runs only in replays, which NCCL does not report to a profiler.
  const Signature call =
      context.lane && !event.isCaptured ? signatureOf(event) : Signature{.op = Op::Unknown};
  if (call.op == Op::Unknown) {
    return;
  }
  const Ticket earlier = std::exchange(context.latest, context.lane->begin(call, "", kEntered));
  context.lane->mark({earlier, earlier ? 1U : 0U}, kDone);
  context.owner->recorder->thread().blockedOn = context.latest.bits;
  launching = context.lane;
}

// NCCL must never see an error of ours.
template <typename Work>
int harmlessly(const Work& work) {
  try {
    work();
  } catch (const std::exception& error) {
    reportFault("NCCL's profiler", error.what());
  }
  return 0;
}

std::string nameOf(uint64_t hash) {
  std::array<char, 8> digits{};
  return cat(
      "nccl-",
      std::string_view(
          digits.data(), std::to_chars(digits.begin(), digits.end(), hash % (1U << 24U), 16).ptr));
}

int init(
    void** context,
    uint64_t hash,
    int* events,
    const char* name,
    int hosts,
    int size,
    int rank,
    void* /*log*/) {
  *context = nullptr;
  *events = kGroupEvent | kCollectiveEvent;
  return harmlessly([&] {
    const Profiling* owner = profiling;
    if (owner == nullptr || owner->pid != getpid() || size < 2) {
      return;
    }
    auto* made = new Context{
        owner,
        {randomNumber() | 1U, hash, name != nullptr && *name != 0 ? name : nameOf(hash), rank, size,
         hosts}};
    *context = made;
    // Watching starts before the first call, so that a rank which never makes it can be named.
    if (!seemsToBeTorchs(*owner->recorder)) {
      made->open();
    }
  });
}

int startEvent(void* context, void** handle, const ProfilerEvent* event) {
  // NCCL calls stopEvent() only for an event with a handle, so only a launch's event gets one.
  *handle = event->type == kGroupEvent ? static_cast<void*>(handle) : nullptr;
  auto* own = static_cast<Context*>(context);
  if (event->type != kCollectiveEvent || own == nullptr || !own->owner->recorder->active) {
    return 0;
  }
  return harmlessly([&] { noteCollective(*own, *event); });
}

int stopEvent(void* /*handle*/) {
  return harmlessly([] {
    if (const auto lane = std::exchange(launching, nullptr); lane && lane->recorder->active) {
      lane->recorder->thread().blockedOn = 0;
    }
  });
}

int recordEventState(void* /*handle*/, int /*state*/, void* /*details*/) {
  return 0;
}

int finalize(void* context) {
  const std::unique_ptr<Context> own(static_cast<Context*>(context));
  if (own) {
    own->close();
  }
  return 0;
}

} // namespace

void startProfiling(
    std::shared_ptr<Recorder> recorder, std::function<void(ProfiledCommunicator)> meet) {
  if (const Profiling* running = profiling; running == nullptr || running->recorder != recorder) {
    profiling = new Profiling{std::move(recorder), std::move(meet)};
  }
}

void stopProfiling() {
  profiling = nullptr;
}

// NOLINTNEXTLINE(readability-identifier-naming): NCCL looks for this name
extern "C" __attribute__((visibility("default"))) const ProfilerPlugin ncclProfiler_v5 = {
    "collective-watchdog", init, startEvent, stopEvent, recordEventState, finalize};

} // namespace watchdog

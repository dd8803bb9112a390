#include "core/sample/profiler.h"

#include <system_error>
#include <thread>

#include "core/base/detached.h"
#include "core/base/hash.h"
#include "core/base/process.h"
#include "core/model/torch_frames.h"
#include "core/sample/activity.h"
#include "core/sample/inspector.h"
#include "core/sample/timeline_builder.h"

namespace watchdog {
namespace {

bool isInCompiler(const Frame& frame) {
  const auto holdsIt = [&](std::string_view file) { return frame.file.ends_with(file); };
  return std::ranges::any_of(kCompilerFiles, holdsIt);
}

Doing doingOf(const ThreadRecord& thread, const Stack& stack, const Host& host) {
  const KnownCode innermost = stack.empty() ? KnownCode::None : stack.front().known;
  if (thread.blockedOn != 0 || isInDebugger(stack)) {
    return Doing::Call;
  }
  if (thread.gpuWaits % 2 == 1 || thread.isCopying || innermost == KnownCode::AwaitsDevice ||
      innermost == KnownCode::AwaitsStream) {
    return Doing::Gpu;
  }
  if (host.isCollectingGarbage) {
    return Doing::Garbage;
  }
  if (thread.regionsOf(WaitKind::Loader) > 0) {
    return Doing::Loader;
  }
  return std::ranges::any_of(stack, isInCompiler) ? Doing::Compiler : Doing::Code;
}

RunState runStateAt(const std::string& folder) {
  const Activity activity = activityAt(folder);
  if (activity == Activity::OnLock || activity == Activity::Unknown) {
    return RunState::OnLock;
  }
  return activity == Activity::Running ? RunState::Runnable : RunState::Asleep;
}

// Returns the main thread if it has made any call, even if a background thread has made more.
// Otherwise the thread of the latest call is taken for the training thread.
uint32_t trainingThreadOf(const Timeline& timeline, Recorder& recorder, Host& host) {
  for (const auto& thread : recorder.threads()) {
    if (thread->ident == host.mainThread() &&
        std::ranges::count(timeline.calls, thread->id, &TimedCall::thread) > 0) {
      return thread->id;
    }
  }
  return timeline.calls.empty() ? 0 : timeline.calls.back().thread;
}

// Relabels as Doing::Call the samples in which the thread slept on a lock during one of its calls.
// No hook tells us when a thread waits for a call's future, as in DDP's backward pass.
void markWaitsForFutures(Timeline& timeline) {
  for (StackSample& sample : timeline.samples) {
    const auto holdsIt = [&](const TimedCall& call) {
      return call.began <= sample.at && sample.at < call.ended && call.thread == timeline.thread &&
             !timeline.groupOf(call).isOnGpu;
    };
    if (sample.doing == Doing::Code && sample.state == RunState::OnLock &&
        std::ranges::any_of(timeline.calls, holdsIt)) {
      sample.doing = Doing::Call;
    }
  }
}

class StackSampler {
 public:
  StackSampler(const ThreadRecord& thread, Host& host, TimelineBuilder& builder)
      : thread_(thread), host_(host), builder_(builder), read_(host.stackReader(thread.ident)) {}

  // Samples the stack once every `gap`, at a varying offset, so as not to keep step with the job.
  // `sleepUntil` returns false if the samples are no longer wanted.
  void run(Micros from, Micros until, Micros gap, const std::function<bool(Micros)>& sleepUntil) {
    sleepUntil(from);
    const CpuTime before = cpuTimeAt(folder_);
    for (int64_t turn = 0; from + ((turn + 1) * gap) <= until; ++turn) {
      const Micros start = from + (turn * gap);
      if (steadyMicros() < start + gap) {
        if (!sleepUntil(start + static_cast<Micros>(mix(0, turn) % gap))) {
          return;
        }
        takeSample();
      }
    }
    const CpuTime after = cpuTimeAt(folder_);
    builder_.timeline.ran = after.ran - before.ran;
    builder_.timeline.starved = after.starved - before.starved;
    builder_.timeline.cpus = std::thread::hardware_concurrency();
  }

 private:
  void takeSample() {
    StackSample sample{.at = steadyMicros(), .state = runStateAt(folder_)};
    // A thread that is blocked in a call is never the cause, so its stack is not worth reading.
    Stack stack = thread_.blockedOn == 0 ? read_() : Stack{};
    sample.doing = doingOf(thread_, stack, host_);
    std::erase_if(stack, [](const Frame& each) { return !isProgram(each); });
    sample.place = builder_.addPlace(std::move(stack));
    builder_.timeline.samples.push_back(sample);
    if (sample.doing == Doing::Loader && sample.state != RunState::Runnable) {
      lookAtWorkers();
    }
  }

  // Finding the workers means listing the host's processes, so few samples may do that.
  void lookAtWorkers() {
    constexpr int kSamplesPerLook = 3;
    constexpr int kMostLooks = 6;
    ++waitsForWorkers_;
    if (waitsForWorkers_ % kSamplesPerLook == 0 &&
        waitsForWorkers_ <= kSamplesPerLook * kMostLooks) {
      for (const WorkerState& worker : findBusyWorkers(host_)) {
        if (Stack stack = programFrames(worker.stack); !stack.empty()) {
          builder_.timeline.workerPlaces.push_back(builder_.addPlace(std::move(stack)));
        }
      }
    }
  }

  const ThreadRecord& thread_;
  Host& host_;
  TimelineBuilder& builder_;
  const std::function<Stack()> read_;
  const std::string folder_ = taskFolder(thread_.tid);
  int waitsForWorkers_ = 0;
};

} // namespace

void Profiler::begin(const TimelineRequest& request, Micros offset) {
  answer_ = std::make_shared<Answer>();
  const auto work = [recorder = recorder_, &host = host_, world = world_, request, offset,
                     wanted = std::weak_ptr(answer_)] {
    const auto sleepUntil = [&](Micros end) {
      while (steadyMicros() < end && !wanted.expired()) {
        os().sleep(std::clamp<Micros>(end - steadyMicros(), 1, kCalmTick * kMicrosPerMilli));
      }
      return !wanted.expired();
    };
    TimelineBuilder builder(*recorder, world, offset);
    for (const auto& thread : recorder->threads()) {
      if (request.sampleGap > 0 && thread->id == request.thread) {
        StackSampler(*thread, host, builder)
            .run(request.from - offset, request.until - offset, request.sampleGap, sleepUntil);
      }
    }
    sleepUntil(request.sampleGap > 0 ? request.until - offset : 0);
    if (const auto answer = wanted.lock()) {
      builder.addCalls(request.from - offset, request.mostCalls);
      Timeline& timeline = builder.timeline;
      timeline.request = request.id;
      timeline.until = std::min(timeline.until, request.until - offset);
      timeline.thread =
          request.thread != 0 ? request.thread : trainingThreadOf(timeline, *recorder, host);
      markWaitsForFutures(timeline);
      answer->timeline = builder.finish();
      answer->isReady = true;
      recorder->wakeMonitor();
    }
  };
  try {
    startDetached("watchdog-sample", work);
  } catch (const std::system_error&) {
    answer_.reset(); // The coordinator does without a rank that cannot start a thread.
  }
}

std::optional<Timeline> Profiler::takeAnswer() {
  if (!answer_ || !answer_->isReady) {
    return std::nullopt;
  }
  return std::move(std::exchange(answer_, nullptr)->timeline);
}

} // namespace watchdog

#include "capture.h"

#include <algorithm>
#include <utility>

namespace standin {
namespace {

struct CaptureTable {
  std::vector<std::shared_ptr<Capture>> active;
  unsigned long long lastId = 0;
};

thread_local cudaStreamCaptureMode threadMode = cudaStreamCaptureModeGlobal;

void failCapturesThat(const std::function<bool(const Capture&)>& forbids) {
  bool allowed = true;
  for (const auto& capture : immortal<CaptureTable>().active) {
    if (forbids(*capture)) {
      capture->invalidated = true;
      allowed = false;
    }
  }
  require(allowed, cudaErrorStreamCaptureUnsupported);
}

bool originFollowsAllWork(Capture& capture) {
  Frontier& end = capture.members.at(capture.origin);
  return std::ranges::all_of(capture.members, [&](auto& member) {
    const Stream* stream = member.first.get();
    return end[stream] == member.second[stream];
  });
}

cudaError_t endCapture(const std::shared_ptr<Capture>& capture) {
  cudaError_t result = cudaSuccess;
  if (capture->mode != cudaStreamCaptureModeRelaxed &&
      capture->thread != std::this_thread::get_id()) {
    result = cudaErrorStreamCaptureWrongThread;
  } else if (capture->invalidated) {
    result = cudaErrorStreamCaptureInvalidated;
  } else if (!originFollowsAllWork(*capture)) {
    result = cudaErrorStreamCaptureUnjoined;
  }
  for (const auto& [stream, frontier] : capture->members) {
    stream->capture = nullptr;
  }
  capture->members.clear();
  capture->origin = nullptr;
  std::erase(immortal<CaptureTable>().active, capture);
  return result;
}

Capture& beginCapture(cudaStream_t handle, cudaGraph_t graph, cudaStreamCaptureMode mode) {
  auto stream = findStream(handle);
  require(stream->kind != Stream::Kind::Legacy, cudaErrorStreamCaptureUnsupported);
  require(!stream->capture, cudaErrorIllegalState);
  auto capture = std::make_shared<Capture>();
  capture->id = ++immortal<CaptureTable>().lastId;
  capture->mode = mode;
  capture->thread = std::this_thread::get_id();
  capture->origin = stream;
  capture->graph = graph != nullptr ? graph : graphHandles().add(std::make_shared<Graph>());
  capture->members[stream] = {};
  stream->capture = capture;
  return *immortal<CaptureTable>().active.emplace_back(std::move(capture));
}

cudaStreamCaptureStatus statusOf(const Capture* capture) {
  return capture == nullptr     ? cudaStreamCaptureStatusNone
         : capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                : cudaStreamCaptureStatusActive;
}

template <typename T, typename Value>
void storeIfWanted(T* output, Value value) {
  if (output != nullptr) {
    *output = value;
  }
}

} // namespace

void Capture::add(const Stream& stream, std::vector<Operation> operations) {
  require(!invalidated, cudaErrorStreamCaptureInvalidated);
  for (auto& [member, frontier] : members) {
    if (member.get() == &stream) {
      ++frontier[&stream];
    }
  }
  for (Operation& operation : operations) {
    if (operation.isMemoryOperation && isConditionalBody) {
      fail(cudaErrorNotSupported);
    }
    graphHandles().at(graph)->add(std::move(operation));
  }
}

void Capture::join(const std::shared_ptr<Stream>& stream, const Frontier& frontier) {
  require(!invalidated, cudaErrorStreamCaptureInvalidated);
  stream->capture = origin->capture;
  Frontier& own = members[stream];
  for (const auto& [other, count] : frontier) {
    own[other] = std::max(own[other], count);
  }
}

void Capture::fail(cudaError_t code) {
  invalidated = true;
  throw CudaError{code};
}

void forbidUnsafeCall() {
  if (threadMode == cudaStreamCaptureModeRelaxed) {
    return;
  }
  failCapturesThat([](const Capture& capture) {
    if (capture.thread == std::this_thread::get_id()) {
      return capture.mode != cudaStreamCaptureModeRelaxed;
    }
    return capture.mode == cudaStreamCaptureModeGlobal && threadMode == cudaStreamCaptureModeGlobal;
  });
}

void forbidCapturing(const Stream& stream) {
  if (stream.capture) {
    stream.capture->fail(cudaErrorStreamCaptureUnsupported);
  }
}

void forbidCapturingOnDevice(int device) {
  failCapturesThat([&](const Capture& capture) { return capture.origin->device == device; });
}

} // namespace standin

using namespace standin;

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, threadMode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return runtimeCall([&](Lock&) { beginCapture(handle, nullptr, mode); });
}

// Torch captures into an existing graph only for the body of a conditional node.
cudaError_t cudaStreamBeginCaptureToGraph(
    cudaStream_t handle,
    cudaGraph_t graph,
    const cudaGraphNode_t* /*dependencies*/,
    const cudaGraphEdgeData* /*edges*/,
    size_t /*dependencyCount*/,
    cudaStreamCaptureMode mode) {
  return runtimeCall([&](Lock&) { beginCapture(handle, graph, mode).isConditionalBody = true; });
}

cudaError_t cudaStreamUpdateCaptureDependencies(
    cudaStream_t handle,
    cudaGraphNode_t* /*dependencies*/,
    const cudaGraphEdgeData* /*edges*/,
    size_t /*dependencyCount*/,
    unsigned /*flags*/) {
  return runtimeCall(
      [&](Lock&) { require(findStream(handle)->capture != nullptr, cudaErrorIllegalState); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  return runtimeCall([&](Lock&) {
    storeIfWanted(graph, nullptr);
    auto stream = findStream(handle);
    auto capture = stream->capture;
    require(capture != nullptr, cudaErrorIllegalState);
    if (capture->origin != stream) {
      capture->fail(cudaErrorStreamCaptureUnmatched);
    }
    if (const cudaError_t result = endCapture(capture); result != cudaSuccess) {
      if (!capture->isConditionalBody) {
        graphHandles().remove(capture->graph);
      }
      throw CudaError{result};
    }
    storeIfWanted(graph, capture->graph);
  });
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t handle,
    cudaStreamCaptureStatus* status,
    unsigned long long* id,
    cudaGraph_t* graph,
    const cudaGraphNode_t** dependencies,
    const cudaGraphEdgeData** edges,
    size_t* dependencyCount) {
  count(Counted::CaptureQuery);
  return runtimeCall([&](Lock&) {
    auto capture = findStream(handle)->capture;
    *status = statusOf(capture.get());
    if (!capture) {
      return;
    }
    storeIfWanted(id, capture->id);
    storeIfWanted(graph, capture->graph);
    storeIfWanted(dependencies, nullptr);
    storeIfWanted(edges, nullptr);
    storeIfWanted(dependencyCount, 0);
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return runtimeCall([&](Lock&) { *status = statusOf(findStream(handle)->capture.get()); });
}

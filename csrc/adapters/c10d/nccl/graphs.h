#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "adapters/c10d/common/backend_lane.h"
#include "adapters/c10d/nccl/pending_kernel.h"

namespace watchdog {

// Marks a stream's current point in a graph capture. Another stream can be made to wait for that
// point, which adds an edge to the graph, and no node.
class CapturePoint {
 public:
  explicit CapturePoint(const c10::cuda::CUDAStream& stream);
  // Returns whether the stream's later work now comes after this place.
  bool precede(const c10::cuda::CUDAStream& stream) const;

 private:
  std::shared_ptr<CUevent_st> event_;
};

// Lists the calls in one CUDA graph. A replay bypasses the dispatcher, so we record its calls from
// this list, and nodes that we add to the graph write its progress to host memory.
//
// Each node costs a system-wide fence, so most calls get just one, at their start. Their end shows
// at the next node that must come after them. Only a call that can end before all members have made
// it gets a node at its end too, because it would otherwise seem to wait for the missing ones.
class GraphPlan : public std::enable_shared_from_this<GraphPlan> {
 public:
  // These three bracket a CUDA graph capture. Call prepare() before it begins, begin() once it has,
  // and end() before it ends. For a graph without collectives, end() returns null.
  static void prepare();
  static void begin();
  static std::shared_ptr<GraphPlan> end();
  // Stops following the graph captures that are under way, when the watchdog is turned off.
  static void abandonAll();
  static std::shared_ptr<GraphPlan> on(const c10::cuda::CUDAStream& stream);
  // Notes that a call was captured on a stream that has no plan. Any graph that is being captured
  // now may end up containing that call.
  static void noteUnseenCall(const std::shared_ptr<Recorder>& recorder);

  explicit GraphPlan(const c10::cuda::CUDAStream& origin) : origin_(origin) {}
  ~GraphPlan();
  GraphPlan(const GraphPlan&) = delete;
  GraphPlan& operator=(const GraphPlan&) = delete;

  // Adds a call that is about to be launched from `stream`. `runsOn` is the stream that is expected
  // to run it, if that is known and the call runs in order with the group's other collectives.
  void add(
      const std::shared_ptr<NcclLane>& lane,
      Invocation& call,
      const c10::cuda::CUDAStream& stream,
      std::optional<c10::cuda::CUDAStream> runsOn);
  // Notes that the calls added for this group have been launched from `stream`, and run on `runsOn`
  // if that is known. Returns the Work that the caller should get.
  WorkPtr launched(
      const NcclLane& lane,
      WorkPtr work,
      const c10::cuda::CUDAStream& stream,
      const std::optional<c10::cuda::CUDAStream>& runsOn);
  void noteAwaited(size_t call, const c10::cuda::CUDAStream& stream);
  // Returns whether the graph was captured before the last disable(), so its groups are forgotten.
  bool isStale() const;
  // Stops comparing the calls of the graph's groups, because code that we do not see may replay it.
  void loseCount() const;
  void replay(const std::function<void()>& launch) const;

 private:
  struct Planned {
    std::weak_ptr<NcclLane> lane;
    Request request;
    SiteId site = 0;
    std::optional<size_t> behind;
    Milestones milestones;
  };
  // Each captured stream writes its progress to a counter of its own, as streams run concurrently.
  struct Branch {
    uint32_t* word = nullptr; // The counter is null if the GPU cannot write to host memory.
    uint32_t steps = 0;
    std::optional<size_t> lastAwaited;
    std::vector<size_t> ended; // These calls end before the stream's next node.
    std::optional<c10::cuda::CUDAStream> unjoined; // The capture must yet wait for this stream.
  };
  // Marks where a captured call ends, if we have added no node to show that end.
  struct OpenEnd {
    size_t call;
    c10::cuda::CUDAStream stream;
    CapturePoint end;
  };
  // Holds what the capture knows of one process group.
  struct Sequence {
    std::vector<size_t> unlaunched;
    // This stream holds the start node of the call about to be launched, and is expected to run it.
    // Null means that the call's stream is unknown, so the node is on the caller's stream.
    cudaStream_t startsOn = nullptr;
    std::optional<OpenEnd> last;
  };

  // nccl2 gives a stream another id than the job does, so only its handle identifies it.
  Branch& branchOf(const c10::cuda::CUDAStream& stream) {
    return branches_[stream.stream()];
  }
  Milestone addMilestone(const c10::cuda::CUDAStream& stream);
  bool fork(const c10::cuda::CUDAStream& stream, const c10::cuda::CUDAStream& runsOn);
  void showLastEnd(Sequence& sequence, const c10::cuda::CUDAStream& next);
  void joinBranches();

  const c10::cuda::CUDAStream origin_; // The capture began on this stream.

  // Autograd's threads take part in a capture too. This lock is taken before that of Captures.
  std::mutex mutex_;
  std::optional<std::weak_ptr<Recorder>> recorder_; // This is set once the graph holds a call.
  std::vector<Planned> calls_;
  std::map<cudaStream_t, Branch> branches_;
  std::map<const NcclLane*, Sequence> sequences_;
};

} // namespace watchdog

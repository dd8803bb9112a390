// A stream is a queue that a thread works through in order. All of this needs the runtime's lock.
#pragma once

#include <deque>
#include <vector>

#include "runtime.h"

namespace standin {

struct Capture;
struct Stream;

// A Marker is reached once a stream has finished its first `position` operations.
struct Marker {
  std::shared_ptr<Stream> stream; // A marker without a stream is always reached.
  uint64_t position = 0;

  bool reached() const;
};

// Runs one communicator's kernels in launch order, whichever streams they are on.
struct LaunchOrder {
  uint64_t launched = 0;
  uint64_t finished = 0;
  int graphs = 0; // Counts the captured kernels that a live graph could still launch.
};

struct Operation {
  std::function<void()> run{}; // This runs without the lock, and is empty for a placeholder.
  std::vector<Marker> after{};
  std::shared_ptr<LaunchOrder> order{};
  uint64_t turn = 0; // The launch assigns this place within `order`.
  bool isMemoryOperation = false;
};

struct Stream {
  enum class Kind : uint8_t { Legacy, Blocking, NonBlocking };

  Kind kind = Kind::NonBlocking;
  int device = 0;
  int priority = 0;
  std::deque<Operation> queue;
  uint64_t launched = 0;
  uint64_t finished = 0;
  bool hasWorker = false;
  std::shared_ptr<Capture> capture;
};

// The null handle means the legacy stream of the calling thread's device.
std::shared_ptr<Stream> findStream(cudaStream_t handle);

// Queues the operations as one launch, or adds them to the stream's capture.
// Blocks while the launch queue is full.
void launch(Lock& lock, const std::shared_ptr<Stream>& stream, std::vector<Operation> operations);

// Queues or captures one operation, which without `run` only takes a place in the stream.
void launch(Lock& lock, cudaStream_t handle, std::function<void()> run = {});

Marker tailOf(const std::shared_ptr<Stream>& stream);

// These functions block the host, and count as synchronising calls while they do.
void synchronize(Lock& lock, const Marker& marker);
void synchronizeStream(Lock& lock, cudaStream_t handle);
void synchronizeDevice(Lock& lock, int device);

bool anyThreadSynchronizes();

} // namespace standin

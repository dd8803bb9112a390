// NCCL's kernels. The calls of one ncclGroupStart/ncclGroupEnd block make progress together.
#pragma once

#include <span>

#include "communicators.h"

namespace standin {

// Far from any right answer in every type, yet not a NaN that would give itself away.
constexpr char kGarbage = 0x5A;

// Does what it can without blocking. Returns the ranks that it still waits for: none when done.
using Poll = std::function<std::vector<int>()>;

// One collective, send or receive.
struct Transfer {
  std::function<Poll(Communicator&)> start; // called each time that the kernel runs
  std::span<char> output; // what an abort fills with garbage
};

// Launches the transfer at the end of the thread's open group, or at once outside one.
void submit(const std::shared_ptr<Communicator>& comm, cudaStream_t stream, Transfer transfer);

// The same for work that the host does.
void atGroupEnd(std::function<void()> action);

} // namespace standin

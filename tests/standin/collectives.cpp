// Every collective is the same exchange: all ranks give their input, and each works out its output.
#include "groups.h"
#include "reductions.h"

namespace standin {
namespace {

using Inputs = std::vector<std::string>;

struct Collective {
  // What ranks must agree on, or hang. Data type and operator are left out: NCCL never checks them.
  const char* name;
  size_t bytes;
  int root = 0;

  std::string_view input{};
  std::span<char> output{};
  std::function<void(std::span<char> output, const Inputs& inputs)> finish{};
};

std::string_view inputAt(const void* buffer, size_t bytes) {
  return {static_cast<const char*>(buffer), bytes};
}

std::span<char> outputAt(void* buffer, size_t bytes) {
  return {static_cast<char*>(buffer), bytes};
}

// Puts an equal piece of each rank's input, from `offset` on, side by side.
void concatenate(std::span<char> output, const Inputs& inputs, size_t offset) {
  const size_t piece = output.size() / inputs.size();
  for (size_t rank = 0; rank < inputs.size(); ++rank) {
    inputs[rank].copy(output.data() + rank * piece, piece, offset);
  }
}

Poll startCollective(Communicator& comm, const Collective& call) {
  const std::string topic = "collective-" + std::to_string(comm.collectives++);
  const std::string signature = std::string(call.name) + " of " + std::to_string(call.bytes) +
                                " bytes, root " + std::to_string(call.root) + "\n";
  comm.exchange.sendToAll(topic, std::string(signature).append(call.input));

  return [&call, signature, gathering = Gathering(comm.exchange, topic, comm.size)]() mutable {
    std::vector<int> awaited = gathering.collect();
    if (!awaited.empty()) {
      return awaited;
    }
    Inputs& inputs = gathering.messages();
    for (size_t rank = 0; rank < inputs.size(); ++rank) {
      if (!inputs[rank].starts_with(signature)) {
        awaited.push_back(static_cast<int>(rank)); // for ever: it made another call
      }
    }
    if (awaited.empty() && !call.output.empty()) {
      for (std::string& input : inputs) {
        input.erase(0, signature.size());
      }
      call.finish(call.output, inputs);
    }
    return awaited;
  };
}

ncclResult_t submitCollective(
    ncclComm_t handle,
    cudaStream_t stream,
    const std::function<Collective(const Communicator&)>& describe) {
  return ncclCall([&] {
    auto comm = findCommunicator(handle);
    const Collective call = describe(*comm);
    comm->requireRank(call.root);
    if (call.bytes > 0) { // NCCL drops empty calls
      auto start = [call](Communicator& running) { return startCollective(running, call); };
      submit(comm, stream, {std::move(start), call.output});
    }
  });
}

} // namespace
} // namespace standin

using namespace standin;

ncclResult_t ncclAllReduce(
    const void* input,
    void* output,
    size_t count,
    ncclDataType_t type,
    ncclRedOp_t op,
    ncclComm_t handle,
    cudaStream_t stream) {
  return submitCollective(handle, stream, [&](const Communicator&) {
    Collective call{"all_reduce", byteSize(count, type)};
    call.input = inputAt(input, call.bytes);
    call.output = outputAt(output, call.bytes);
    call.finish = [reduce = reductionFor(type, op)](auto out, auto& in) { reduce(out, in, 0); };
    return call;
  });
}

ncclResult_t ncclReduce(
    const void* input,
    void* output,
    size_t count,
    ncclDataType_t type,
    ncclRedOp_t op,
    int root,
    ncclComm_t handle,
    cudaStream_t stream) {
  return submitCollective(handle, stream, [&](const Communicator& comm) {
    Collective call{"reduce", byteSize(count, type), root};
    call.input = inputAt(input, call.bytes);
    call.output = outputAt(output, comm.rank == root ? call.bytes : 0);
    call.finish = [reduce = reductionFor(type, op)](auto out, auto& in) { reduce(out, in, 0); };
    return call;
  });
}

ncclResult_t ncclReduceScatter(
    const void* input,
    void* output,
    size_t count,
    ncclDataType_t type,
    ncclRedOp_t op,
    ncclComm_t handle,
    cudaStream_t stream) {
  return submitCollective(handle, stream, [&](const Communicator& comm) {
    Collective call{"reduce_scatter", byteSize(count, type)};
    call.input = inputAt(input, call.bytes * comm.size);
    call.output = outputAt(output, call.bytes);
    call.finish = [reduce = reductionFor(type, op), own = call.bytes * comm.rank](
                      auto out, auto& in) { reduce(out, in, own); };
    return call;
  });
}

ncclResult_t ncclAllGather(
    const void* input,
    void* output,
    size_t count,
    ncclDataType_t type,
    ncclComm_t handle,
    cudaStream_t stream) {
  return submitCollective(handle, stream, [&](const Communicator& comm) {
    Collective call{"all_gather", byteSize(count, type)};
    call.input = inputAt(input, call.bytes);
    call.output = outputAt(output, call.bytes * comm.size);
    call.finish = [](auto out, auto& in) { concatenate(out, in, 0); };
    return call;
  });
}

ncclResult_t ncclGather(
    const void* input,
    void* output,
    size_t count,
    ncclDataType_t type,
    int root,
    ncclComm_t handle,
    cudaStream_t stream) {
  return submitCollective(handle, stream, [&](const Communicator& comm) {
    Collective call{"gather", byteSize(count, type), root};
    call.input = inputAt(input, call.bytes);
    call.output = outputAt(output, comm.rank == root ? call.bytes * comm.size : 0);
    call.finish = [](auto out, auto& in) { concatenate(out, in, 0); };
    return call;
  });
}

ncclResult_t ncclAlltoAll(
    const void* input,
    void* output,
    size_t count,
    ncclDataType_t type,
    ncclComm_t handle,
    cudaStream_t stream) {
  return submitCollective(handle, stream, [&](const Communicator& comm) {
    Collective call{"all_to_all", byteSize(count, type)};
    call.input = inputAt(input, call.bytes * comm.size);
    call.output = outputAt(output, call.bytes * comm.size);
    call.finish = [own = call.bytes * comm.rank](auto out, auto& in) { concatenate(out, in, own); };
    return call;
  });
}

ncclResult_t ncclBroadcast(
    const void* input,
    void* output,
    size_t count,
    ncclDataType_t type,
    int root,
    ncclComm_t handle,
    cudaStream_t stream) {
  return submitCollective(handle, stream, [&](const Communicator& comm) {
    Collective call{"broadcast", byteSize(count, type), root};
    const bool isRoot = comm.rank == root;
    call.input = inputAt(input, isRoot ? call.bytes : 0);
    call.output = outputAt(output, isRoot && input == output ? 0 : call.bytes);
    call.finish = [root](auto out, auto& in) { in[root].copy(out.data(), out.size()); };
    return call;
  });
}

ncclResult_t ncclBcast(
    void* buffer,
    size_t count,
    ncclDataType_t type,
    int root,
    ncclComm_t handle,
    cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, handle, stream);
}

// Sends and receives, matched in order for each pair of ranks and direction.
#include "groups.h"
#include "reductions.h"

namespace standin {
namespace {

// NCCL buffers a little between two ranks, so a small send ends before its receive starts.
constexpr size_t kLargestBufferedSend = 64 << 10;
constexpr uint64_t kBufferedSends = 8;

// With the size in the name, a receive of another size never finds the message. NCCL moves a small
// one in whole words, and torch 2.9's pipelines count on that.
std::string messageTopic(uint64_t number, size_t bytes) {
  constexpr size_t kWord = 8;
  return "message-" + std::to_string(number) + "-of-" + std::to_string(std::max(bytes, kWord));
}

Poll startSend(Communicator& comm, int peer, std::string_view message) {
  Communicator::Link& link = comm.links[peer];
  const std::string topic = messageTopic(link.sends++, message.size());
  comm.exchange.send(topic, peer, message);
  link.unread.push_back(topic);

  const size_t mayStayUnread = message.size() <= kLargestBufferedSend ? kBufferedSends : 0;
  return [&comm, &link, peer, mayStayUnread] {
    std::erase_if(link.unread, [&](auto& sent) { return comm.exchange.delivered(sent, peer); });
    return link.unread.size() > mayStayUnread ? std::vector{peer} : std::vector<int>{};
  };
}

Poll startReceive(Communicator& comm, int peer, std::span<char> output) {
  const std::string topic = messageTopic(comm.links[peer].receives++, output.size());
  return [&comm, peer, output, topic] {
    const auto message = comm.exchange.receive(topic, peer);
    if (!message) {
      return std::vector{peer};
    }
    message->copy(output.data(), output.size());
    return std::vector<int>{};
  };
}

} // namespace
} // namespace standin

using namespace standin;

ncclResult_t ncclSend(
    const void* buffer,
    size_t count,
    ncclDataType_t type,
    int peer,
    ncclComm_t handle,
    cudaStream_t stream) {
  return ncclCall([&] {
    auto comm = findCommunicator(handle);
    comm->requireRank(peer);
    if (count > 0) {
      const std::string_view message(static_cast<const char*>(buffer), byteSize(count, type));
      auto start = [=](Communicator& running) { return startSend(running, peer, message); };
      submit(comm, stream, {start, {}});
    }
  });
}

ncclResult_t ncclRecv(
    void* buffer,
    size_t count,
    ncclDataType_t type,
    int peer,
    ncclComm_t handle,
    cudaStream_t stream) {
  return ncclCall([&] {
    auto comm = findCommunicator(handle);
    comm->requireRank(peer);
    if (count > 0) {
      const std::span output(static_cast<char*>(buffer), byteSize(count, type));
      auto start = [=](Communicator& running) { return startReceive(running, peer, output); };
      submit(comm, stream, {start, output});
    }
  });
}

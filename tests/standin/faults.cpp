#include "faults.h"

#include <cstdlib>
#include <string_view>

namespace standin {
namespace {

bool isSet(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::string_view(value) == "1";
}

} // namespace

const Faults& faults() {
  static const Faults chosen{
      .abortHangs = isSet("FAKE_ABORT_HANGS"),
      .abortReleasesPeers = isSet("FAKE_ABORT_RELEASES_PEERS"),
      .graphHoldsCommunicator = isSet("FAKE_GRAPH_HOLDS_COMM"),
      .graphsRefuseWrites = isSet("FAKE_GRAPHS_REFUSE_WRITES"),
      .mismatchCompletes = isSet("FAKE_MISMATCH_COMPLETES"),
      .queryBlocks = isSet("FAKE_QUERY_BLOCKS"),
      .remoteError = isSet("FAKE_REMOTE_ERROR"),
      .splitSharesResources = isSet("NCCL_COMM_SPLIT_SHARE_RESOURCES"),
  };
  return chosen;
}

} // namespace standin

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
      .queryBlocks = isSet("FAKE_QUERY_BLOCKS"),
      .rejectSharedDevice = isSet("FAKE_REJECT_SHARED_DEVICE"),
      .remoteError = isSet("FAKE_REMOTE_ERROR"),
  };
  return chosen;
}

} // namespace standin

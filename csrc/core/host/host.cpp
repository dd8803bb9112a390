#include "core/host/host.h"

namespace watchdog {
namespace {

Host* hostOfProcess = nullptr;

} // namespace

Host& processHost() {
  return *hostOfProcess;
}

void setProcessHost(Host& host) {
  hostOfProcess = &host;
}

} // namespace watchdog

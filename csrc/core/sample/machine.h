#pragma once

#include <functional>
#include <memory>

#include "core/base/descriptor.h"
#include "core/base/detached.h"
#include "core/coordinator/messages.h"
#include "core/host/host.h"
#include "core/record/recorder.h"
#include "core/sample/interfaces.h"

namespace watchdog {

// A MachineLook is evidence that helper threads are gathering, one thread for each source.
class MachineLook {
 public:
  // Starts to read a source, unless `previous` shows that its last read is still blocked.
  void add(DoneFlag& previous, std::function<Evidence()> read);
  // Waits for the reads until kHostPatience after this object was made, and returns the evidence of
  // those that have finished.
  Evidence await() const;

 private:
  Millis began_ = steadyMillis();
  std::vector<std::pair<DoneFlag, std::shared_ptr<Evidence>>> reads_;
};

// Gathers evidence about the host that this process runs on. Only the monitor's thread uses it.
class Machine {
 public:
  // Remembers the network interfaces that work now, to tell later which have failed. A job on one
  // host has none to watch.
  void watchInterfaces(const Interfaces& working) {
    interfaces_ = working.empty() ? interfaces_ : working;
  }
  // Connects to the program that reads the GPU's health, as soon as the rank has a GPU. That
  // program can then tell later what has changed.
  void watchGpu(Host& host, const Recorder::ProcessState& state);
  // Starts whichever reads the inquiry asks of this rank.
  MachineLook look(const Inquiry& inquiry, Rank rank);
  // Returns the evidence for a rank that is ending with a failed GPU, and cannot be asked later.
  const Evidence& afterGpuFault();

 private:
  void addDevices(bool asksNccl, MachineLook& look);

  Interfaces interfaces_;
  std::shared_ptr<Descriptor> deviceReader_; // This socket is usable once `connecting_` is done.
  DoneFlag connecting_;
  DoneFlag readingThreads_;
  DoneFlag readingKernel_;
  DoneFlag readingDevices_;
  std::optional<Evidence> afterGpuFault_;
};

} // namespace watchdog

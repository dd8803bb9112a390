#include "core/sample/machine.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "core/base/text.h"
#include "core/sample/blocked_io.h"

namespace watchdog {
namespace {

// A Pressure names one of the kernel's pressure stall (PSI) files. Each gives the share of the last
// 10 s in which all tasks that had work were stalled on its resource.
struct Pressure {
  const char* file;
  const char* tasks;
  const char* resource;
  uint64_t leastPercent; // A lower share is not reported, as any busy host may reach it.
};
constexpr std::array kPressures{
    Pressure{"/proc/pressure/memory", "the host", "memory", 20},
    Pressure{"/sys/fs/cgroup/memory.pressure", "the job's container", "memory", 20},
    Pressure{"/proc/pressure/io", "the host", "I/O", 60}};

void addPressure(Evidence& evidence) {
  std::string_view reported;
  for (const auto& [file, tasks, resource, leastPercent] : kPressures) {
    const uint64_t percent = numberAfter(readFile(file), "full avg10=", 10);
    if (percent >= leastPercent && std::exchange(reported, resource) != resource) {
      evidence.push_back(
          {.kind = "pressure",
           .text =
               cat("all tasks of ", tasks, " waited for ", resource, " for ", percent,
                   "% of the last 10 s")});
    }
  }
}

// Asks the program in watchdog/_devices, whose server.py describes the protocol.
Evidence askDeviceReader(const Descriptor& reader, bool asksNccl) {
  const std::string request = cat(kDevicesAnswerTime, asksNccl ? " nccl\n" : "\n");
  send(reader.get(), request.data(), request.size(), MSG_NOSIGNAL);
  std::string answer = "\n";
  std::array<char, 4096> block{};
  while (!answer.ends_with("\n\n")) {
    const ssize_t got = recv(reader.get(), block.data(), block.size(), 0);
    if (got <= 0) {
      return {};
    }
    answer.append(block.data(), static_cast<size_t>(got));
  }
  Evidence evidence;
  for (const std::string_view line : split(answer, '\n')) {
    if (const auto fields = split(line, '\t'); fields.size() == 4) {
      evidence.push_back(
          {.kind = printable(fields[0]),
           .severity = fields[1] == "fault"        ? Severity::Fault
                       : fields[1] == "disruption" ? Severity::Disruption
                                                   : Severity::Note,
           .device = printable(fields[2]),
           .text = printable(fields[3], 300)});
    }
  }
  return evidence;
}

} // namespace

void MachineLook::add(DoneFlag& previous, std::function<Evidence()> read) {
  if (isDone(previous)) {
    const auto found = std::make_shared<Evidence>();
    previous = startFlagged("watchdog-host", [found, read = std::move(read)] { *found = read(); });
    reads_.emplace_back(previous, found);
  }
}

Evidence MachineLook::await() const {
  Evidence evidence;
  for (const auto& read : reads_) {
    if (pollUntil(began_ + kHostPatience - steadyMillis(), [&] { return isDone(read.first); })) {
      evidence.insert(evidence.end(), read.second->begin(), read.second->end());
    }
  }
  return evidence;
}

void Machine::watchGpu(Host& host, const Recorder::ProcessState& state) {
  if (!deviceReader_ && state.settings.hasGpuDriver && !state.gpu.empty()) {
    deviceReader_ = std::make_shared<Descriptor>();
    connecting_ = startFlagged("watchdog-host", [&host, gpu = state.gpu, reader = deviceReader_] {
      const int connection = host.connectToDeviceReader(gpu);
      *reader = Descriptor([connection] { return connection; });
    });
  }
}

void Machine::addDevices(bool asksNccl, MachineLook& look) {
  if (deviceReader_ && isDone(connecting_) && *deviceReader_) {
    look.add(readingDevices_, [reader = deviceReader_, asksNccl] {
      return askDeviceReader(*reader, asksNccl);
    });
  }
}

MachineLook Machine::look(const Inquiry& inquiry, Rank rank) {
  MachineLook look;
  if (!inquiry.hostReaders.empty() && inquiry.witnesses.contains(rank)) {
    look.add(readingThreads_, [rank] { return findBlockedIo(rank); });
  }
  if (inquiry.hostReaders.contains(rank)) {
    look.add(readingKernel_, [atStart = interfaces_] {
      Evidence evidence = failuresOf(atStart);
      addPressure(evidence);
      return evidence;
    });
    addDevices(inquiry.asksNccl && rank == inquiry.hostReaders.lowest(), look);
  }
  return look;
}

const Evidence& Machine::afterGpuFault() {
  if (!afterGpuFault_) {
    MachineLook look;
    addDevices(false, look);
    afterGpuFault_ = look.await();
  }
  return *afterGpuFault_;
}

} // namespace watchdog

#include "core/sample/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <optional>

#include "core/base/process.h"
#include "core/base/text.h"

namespace watchdog {
namespace {

struct InterfaceState {
  unsigned flags = 0;
  std::vector<std::string> addresses;

  bool has(unsigned flag) const {
    return (flags & flag) != 0;
  }
};
using InterfaceStates = std::map<std::string, InterfaceState>;

// Returns an IP address as digits, or "" for any other kind of address.
std::string digitsOf(const sockaddr* address) {
  constexpr std::string_view kMappedIpv4 = "::ffff:";
  std::array<char, NI_MAXHOST> digits{};
  if (address != nullptr && (address->sa_family == AF_INET || address->sa_family == AF_INET6)) {
    const socklen_t size =
        address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    getnameinfo(address, size, digits.data(), digits.size(), nullptr, 0, NI_NUMERICHOST);
  }
  const std::string_view text = digits.data();
  return cat(text.substr(text.starts_with(kMappedIpv4) ? kMappedIpv4.size() : 0));
}

// We ask the kernel and not sysfs, which may show the interfaces of another network namespace.
std::optional<InterfaceStates> readInterfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) {
    return std::nullopt;
  }
  InterfaceStates states;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    InterfaceState& state = states[each->ifa_name];
    state.flags = each->ifa_flags;
    // Every container's interface has a link-local address, which no job uses.
    if (auto digits = digitsOf(each->ifa_addr); !digits.empty() && !digits.starts_with("fe80:")) {
      state.addresses.push_back(std::move(digits));
    }
  }
  freeifaddrs(first);
  return states;
}

uint64_t carrierLossesOf(const std::string& name) {
  const std::string count = readFile(cat("/sys/class/net/", name, "/carrier_down_count"));
  return std::strtoull(count.c_str(), nullptr, 10);
}

bool hasSocketOn(const Interface& interface) {
  return std::ranges::any_of(listIds("/proc/self/fd"), [&](int descriptor) {
    sockaddr_storage storage{};
    socklen_t size = sizeof storage;
    auto* address = reinterpret_cast<sockaddr*>(&storage);
    return getsockname(descriptor, address, &size) == 0 &&
           std::ranges::count(interface.addresses, digitsOf(address)) > 0;
  });
}

// Says what has become of the interface, and how severe that is if the job uses it.
std::optional<HostEvidence> fateOf(const Interface& before, const InterfaceStates& states) {
  const std::string name = printable(before.name);
  const auto fate = [&](const char* kind, Severity severity, const char* words) {
    const std::string text = cat("interface ", name, " (", before.addresses.front(), ") ", words);
    return HostEvidence{.kind = kind, .severity = severity, .device = name, .text = text};
  };
  const auto now = states.find(before.name);
  if (now == states.end()) {
    // Removal is no fault of the host, as Kubernetes does that whenever it ends a pod.
    return fate("interface", Severity::Disruption, "has been removed");
  }
  if (!now->second.has(IFF_UP)) {
    return fate("interface", Severity::Fault, "is down");
  }
  if (!now->second.has(IFF_RUNNING)) {
    return fate("carrier", Severity::Fault, "has lost its carrier");
  }
  if (carrierLossesOf(before.name) > before.carrierLosses) {
    return fate("carrier", Severity::Note, "has lost its carrier in this job, and has it again");
  }
  return std::nullopt;
}

} // namespace

Interfaces workingInterfaces() {
  Interfaces working;
  for (auto& [name, state] : readInterfaces().value_or(InterfaceStates{})) {
    if (state.has(IFF_RUNNING) && !state.has(IFF_LOOPBACK) && !state.addresses.empty()) {
      working.push_back({name, std::move(state.addresses), carrierLossesOf(name)});
    }
  }
  return working;
}

std::string interfaceWith(const std::string& address, const Interfaces& interfaces) {
  const auto owner = std::ranges::find_if(interfaces, [&](const Interface& each) {
    return std::ranges::count(each.addresses, address) > 0;
  });
  return owner != interfaces.end() ? printable(owner->name) : "";
}

Evidence failuresOf(const Interfaces& atStart) {
  Evidence evidence;
  const auto states = atStart.empty() ? std::nullopt : readInterfaces();
  for (auto each = atStart.begin(); states && each != atStart.end(); ++each) {
    auto fate = fateOf(*each, *states);
    const bool isUsed = fate && hasSocketOn(*each);
    // A virtual interface that the job does not use comes and goes with other people's containers.
    const bool isPhysical = !readFile(cat("/sys/class/net/", each->name, "/device/uevent")).empty();
    if (fate && (isUsed || isPhysical)) {
      fate->severity = isUsed ? fate->severity : Severity::Note;
      evidence.push_back(std::move(*fate));
    }
  }
  return evidence;
}

} // namespace watchdog

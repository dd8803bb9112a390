#include "exchange.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <thread>

#include "nccl_api.h"

namespace standin {
namespace {

[[noreturn]] void failToWrite(const std::string& path) {
  const std::string reason = std::generic_category().message(errno);
  throw NcclError{ncclSystemError, "The GPU stand-in cannot write " + path + ": " + reason};
}

void writeFile(const std::string& path, std::string_view content) {
  std::ofstream file(path, std::ios::binary);
  file << content;
  file.close();
  if (!file) {
    failToWrite(path);
  }
}

bool fileExists(const std::string& path) {
  return access(path.c_str(), F_OK) == 0;
}

std::string exchangeRoot() {
  const char* root = std::getenv("FAKE_DIR");
  if (root == nullptr || *root == '\0') {
    throw NcclError{ncclSystemError, "The GPU stand-in needs FAKE_DIR, a folder that ranks share"};
  }
  return std::filesystem::absolute(root);
}

std::string memberNotice(int rank) {
  return "member-" + std::to_string(rank);
}

} // namespace

Exchange::Exchange(const std::string& name, int rank, int size)
    : folder_(exchangeRoot() + "/" + name + "/"), rank_(rank), size_(size) {
  if (mkdir(folder_.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
    failToWrite(folder_);
  }
  postNotice(memberNotice(rank));
}

void Exchange::send(const std::string& topic, int to, std::string_view message) const {
  deliver(topic, to, to, message);
}

void Exchange::sendToAll(const std::string& topic, std::string_view message) const {
  deliver(topic, 0, size_ - 1, message);
}

bool Exchange::delivered(const std::string& topic, int to) const {
  return !fileExists(messagePath(topic, rank_, to));
}

std::optional<std::string> Exchange::receive(const std::string& topic, int from) const {
  const std::string path = messagePath(topic, from, rank_);
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  if (!file) {
    return std::nullopt;
  }
  const std::streamsize length = file.tellg();
  std::string message(length, '\0');
  file.seekg(0).read(message.data(), length);
  unlink(path.c_str());
  return message;
}

void Exchange::postNotice(const std::string& notice) const {
  writeFile(folder_ + notice, "");
}

bool Exchange::hasNotice(const std::string& notice) const {
  return fileExists(folder_ + notice);
}

void Exchange::leave() const {
  unlink((folder_ + memberNotice(rank_)).c_str());
  for (int rank = 0; rank < size_; ++rank) {
    if (hasNotice(memberNotice(rank))) {
      return;
    }
  }
  std::error_code anotherRankWasFaster;
  std::filesystem::remove_all(folder_, anotherRankWasFaster);
}

std::string Exchange::messagePath(const std::string& topic, int from, int to) const {
  return folder_ + topic + "-from-" + std::to_string(from) + "-to-" + std::to_string(to);
}

// The content is written once. A hard link shows it to each reader whole, or not at all.
void Exchange::deliver(
    const std::string& topic, int first, int last, std::string_view message) const {
  const std::string draft = messagePath(topic, rank_, first) + ".draft";
  writeFile(draft, message);
  for (int to = first; to <= last; ++to) {
    const std::string path = messagePath(topic, rank_, to);
    if (link(draft.c_str(), path.c_str()) != 0) {
      failToWrite(path);
    }
  }
  unlink(draft.c_str());
}

Gathering::Gathering(const Exchange& exchange, std::string topic, int size)
    : exchange_(exchange), topic_(std::move(topic)), missing_(size), messages_(size) {
  std::iota(missing_.begin(), missing_.end(), 0);
}

const std::vector<int>& Gathering::collect() {
  std::erase_if(missing_, [&](int rank) {
    auto message = exchange_.receive(topic_, rank);
    if (message) {
      messages_[rank] = std::move(*message);
    }
    return message.has_value();
  });
  return missing_;
}

void pollUntil(const std::function<bool()>& done) {
  constexpr std::chrono::microseconds kLongestPause{10'000};
  for (std::chrono::microseconds pause{40}; !done();) {
    std::this_thread::sleep_for(pause);
    pause = std::min(pause + pause / 8, kLongestPause);
  }
}

} // namespace standin

#include "python/frames.h"

#include <atomic>

#include "core/base/text.h"
#include "python/frames_setup.h"

namespace watchdog {
namespace {

// Never freed: threads read it while the process exits.
std::atomic<const std::vector<std::string>*> knownLibraryFolders{nullptr};

// A list that only grows, so that it can be read without a lock.
struct Known {
  uintptr_t address = 0;
  KnownCode kind = KnownCode::None;
  const Known* next = nullptr;
};
std::atomic<const Known*> knownCode{nullptr};

bool isUnder(std::string_view file, std::string_view folder) {
  return !folder.empty() && file.starts_with(folder) &&
         (folder.ends_with('/') || file.substr(folder.size()).starts_with('/'));
}

bool isInstalled(std::string_view file) {
  return contains(file, "/site-packages/") || isUnder(file, "site-packages") ||
         contains(file, "/dist-packages/") || isUnder(file, "dist-packages");
}

bool isTypedIn(std::string_view file) {
  return file == "<string>" || file.starts_with("<stdin") || file.starts_with("<python-input-") ||
         file.starts_with("<ipython-input-");
}

} // namespace

void learnInterpreter(std::vector<std::string> libraryFolders) {
  if (knownLibraryFolders.exchange(new std::vector(std::move(libraryFolders))) == nullptr) {
    findThreadList();
    guardSitesAtExit();
  }
}

void knowCode(uintptr_t address, KnownCode kind) {
  knownCode = new Known{address, kind, knownCode};
}

KnownCode kindOfCode(const void* address) {
  const Known* each = knownCode;
  while (each != nullptr && each->address != reinterpret_cast<uintptr_t>(address)) {
    each = each->next;
  }
  return each != nullptr ? each->kind : KnownCode::None;
}

bool isUserFile(std::string_view file) {
  if (file.starts_with('<')) {
    return isTypedIn(file);
  }
  if (const auto* folders = knownLibraryFolders.load()) {
    for (const std::string& folder : *folders) {
      if (isUnder(file, folder)) {
        return false;
      }
    }
  }
  return !file.empty() && !isInstalled(file);
}

} // namespace watchdog

#include "python/frames.h"

#include <atomic>

#include "core/base/text.h"
#include "python/frames_setup.h"

namespace watchdog {
namespace {

// Never freed: threads read it while the process exits.
std::atomic<const std::vector<std::string>*> knownLibraryFolders{nullptr};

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

#include "core/deliver/output.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <system_error>

#include "core/base/descriptor.h"
#include "core/base/detached.h"
#include "core/base/process.h"
#include "core/base/text.h"
#include "core/wording/explain.h"

namespace watchdog {
namespace {

// Writes the file so that a reader sees all of it or none. Returns errno, or 0.
int writeAtomically(const std::string& path, std::string_view text) {
  for (size_t slash = 0; (slash = path.find('/', slash + 1)) != std::string::npos;) {
    mkdir(path.substr(0, slash).c_str(), 0777);
  }
  const std::string draft = cat(path, '.', randomNumber(), ".tmp");
  // Other users may not read the file, because a report quotes source lines and exceptions.
  // O_APPEND keeps SaveWatch from taking the file for a checkpoint, which would delay the error.
  const int fd = open(draft.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_EXCL | O_CLOEXEC, 0640);
  if (fd < 0) {
    return errno;
  }
  ssize_t written = 0;
  while (!text.empty() && (written = write(fd, text.data(), text.size())) > 0) {
    text.remove_prefix(static_cast<size_t>(written));
  }
  int error = text.empty() ? 0 : errno;
  error = close(fd) != 0 ? errno : error;
  error = error == 0 && rename(draft.c_str(), path.c_str()) != 0 ? errno : error;
  unlink(draft.c_str());
  return error;
}

// Makes sure that the default report folder is private. It lies in a shared temporary folder, where
// any user can make it first or put a link in its place. Returns errno, or 0.
int prepareDefaultFolder(const std::string& folder) {
  if (!baseName(folder).starts_with(cat("collective-watchdog-", geteuid()))) {
    return 0; // The user has chosen this folder, so we trust it.
  }
  struct stat status = {};
  if ((mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) ||
      lstat(folder.c_str(), &status) != 0) {
    return errno;
  }
  const bool isPrivate =
      S_ISDIR(status.st_mode) && status.st_uid == geteuid() && (status.st_mode & 0077) == 0;
  return isPrivate ? 0 : EPERM;
}

std::vector<char*> pointersTo(const std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  pointers.reserve(texts.size() + 1);
  for (const std::string& text : texts) {
    pointers.push_back(const_cast<char*>(text.c_str()));
  }
  pointers.push_back(nullptr);
  return pointers;
}

// Starts the process that posts to the webhook, with `input` as its stdin. Returns errno, or 0.
int spawnWithInput(const Webhook& webhook, const std::string& input, pid_t& child) {
  const Descriptor file([] { return memfd_create("watchdog-event", MFD_CLOEXEC); });
  if (!file || pwrite(file.get(), input.data(), input.size(), 0) != std::ssize(input)) {
    return errno;
  }
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, file.get(), STDIN_FILENO);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawnattr_t options;
  posix_spawnattr_init(&options);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&options, &signals);
  sigaddset(&signals, SIGALRM);
  posix_spawnattr_setsigdefault(&options, &signals);
  posix_spawnattr_setflags(
      &options, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
  const int error = posix_spawn(
      &child, webhook.command.front().c_str(), &files, &options, pointersTo(webhook.command).data(),
      pointersTo(webhook.environment).data());
  posix_spawnattr_destroy(&options);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

std::string takeErrorLines(Incident& incident) {
  const Report& report = incident.verdict.report;
  const std::string& text = incident.takeTurnToPrint() ? report.message : incident.shortForm;
  return cat("\nwatchdog.", textsOf(report.cause).errorClass, ": ", text, '\n');
}

} // namespace

void postTo(const Webhook& webhook, const std::string& eventJson) {
  pid_t child = 0;
  if (const int error = spawnWithInput(webhook, cat(webhook.url, '\n', eventJson), child)) {
    writeToStderr(cat(
        "watchdog: could not start the webhook's sender: ", std::generic_category().message(error),
        '\n'));
  } else if (int status = 0; child > 0 && waitpid(child, &status, 0) > 0 && WIFSIGNALED(status)) {
    writeToStderr("watchdog: the webhook has not taken an event in time\n");
  }
}

void printReport(const Report& report) {
  writeToStderr(cat("\nwatchdog: ", report.message, "\n\n"));
}

void printError(Incident& incident) {
  writeToStderr(takeErrorLines(incident));
}

void writeReportFile(const Report& report) {
  if (report.path.empty()) {
    return;
  }
  int error = prepareDefaultFolder(report.path.substr(0, report.path.rfind('/')));
  error = error == 0 ? writeAtomically(report.path, toJson(report) + '\n') : error;
  if (error != 0) {
    writeToStderr(
        cat("watchdog: could not write ", printable(report.path, 4096), ": ",
            std::generic_category().message(error), '\n'));
  }
}

void writeLauncherError(const Report& report) {
  const char* errorFile = std::getenv("TORCHELASTIC_ERROR_FILE");
  if (errorFile != nullptr && *errorFile != 0 && access(errorFile, F_OK) != 0) {
    writeAtomically(errorFile, launcherErrorJson(report));
  }
}

// Torchrun shows the earliest error as the root cause. A rank that has only the short message
// therefore dates it a second later, so that the whole one is chosen.
Report launcherErrorOf(const Incident& incident) {
  const Report& whole = incident.verdict.report;
  return {
      .cause = whole.cause,
      .unixTime = whole.unixTime + (incident.printsWhole ? 0 : 1),
      .message = incident.printsWhole ? whole.message : incident.shortForm};
}

void exitWithReport(Incident& incident, const std::string& reason) {
  const std::string text = cat(
      takeErrorLines(incident), "watchdog: ", reason, ", so it exits with code ", kExitCode, '\n');
  runBounded("watchdog-exit", kExitStepTime, [text, report = launcherErrorOf(incident)] {
    writeToStderr(text);
    writeLauncherError(report);
  });
  os().exit(kExitCode);
  __builtin_unreachable();
}

} // namespace watchdog

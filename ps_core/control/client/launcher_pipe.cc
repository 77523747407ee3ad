#include "ps_core/control/client/launcher_pipe.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <csignal>

#include "transports/log.h"

namespace bps {

LauncherPipe::LauncherPipe(std::string path) : path_(std::move(path)) {
  pipe_ = Fd::open([&] { return open(path_.c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC); });
  if (!pipe_.valid()) path_.clear();
}

void LauncherPipe::tell(char letter, const std::string& text) const {
  if (path_.empty()) return;
  const std::string record = letter + std::to_string(getsid(0)) + ' ' + text;
  const std::string whole = record.substr(0, PIPE_BUF - 1) + '\0';  // So that the write is atomic.
  if (write(pipe_.get(), whole.data(), whole.size()) < 0) {
    log(Level::kInfo, "Cannot write to the launcher: " + describe_errno(errno));
  }
}

void LauncherPipe::die_if_orphaned() const {
  if (path_.empty() || access(path_.c_str(), F_OK) == 0 || errno != ENOENT) return;
  log(Level::kWarning, "This rank's launcher has died, so the rank stops too.");
  close_log_sink();
  flush_log();
  kill(getpid(), SIGKILL);
}

}  // namespace bps

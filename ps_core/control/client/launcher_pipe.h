// A rank's pipe to the launcher that started it, if one did. launcher/local/supervisor.py reads it.
// Any thread may write, since each record is one atomic write.
//
// A record is a letter, the process's session id, a space, and a text that ends with a zero byte.
#pragma once

#include <unistd.h>

#include <cmath>
#include <cstdint>
#include <string>

#include "transports/system.h"

namespace bps {

class LauncherPipe {
 public:
  // `path` lies in the launcher's folder in /proc. If this process cannot open it, all calls do
  // nothing.
  explicit LauncherPipe(std::string path);

  void tell_registering(uint32_t local_rank) const {
    tell('J', std::to_string(local_rank) + ' ' + std::to_string(getpid()));
  }
  void tell_started(uint32_t generation) const { tell('S', std::to_string(generation)); }
  void tell_exchanging() const { tell('T', ""); }
  // A frozen rank cannot report the job's failure, so its launcher watches for these to stop.
  void tell_alive(double timeout) const { tell('A', std::to_string(std::lround(1000 * timeout))); }
  void tell_left() const { tell('L', ""); }
  // The rank's script has failed, and the rank is about to end the job for that reason.
  void tell_abandoning() const { tell('X', ""); }
  void tell_failure(const std::string& message) const { tell('F', message); }
  // Kills this process if the launcher is gone. A launcher that is killed takes its children's
  // process groups with it, but not a rank that has left its group.
  void die_if_orphaned() const;

 private:
  void tell(char letter, const std::string& text) const;

  std::string path_;
  Fd pipe_;
};

}  // namespace bps

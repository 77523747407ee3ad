// A rank's line to the launcher that started it, if one did. launcher/processes.py reads it.
// A record is a letter, the process's session, a space, and a text that ends with a zero byte.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>

#include "transports/system.h"

namespace bps {

class LauncherPipe {
 public:
  // `path` is under the launcher's /proc. If it cannot be seen from here, all calls do nothing.
  explicit LauncherPipe(std::string path);

  void tell_joining(uint32_t local_rank) const { tell('J', std::to_string(local_rank)); }
  void tell_started(uint32_t generation) const { tell('S', std::to_string(generation)); }
  // A frozen rank cannot tell of the job's failure, so its launcher has to notice the silence.
  void tell_alive(double timeout) const { tell('A', std::to_string(std::lround(1000 * timeout))); }
  void tell_left() const { tell('L', ""); }
  void tell_failure(const std::string& message) const { tell('F', message); }
  // A launcher that is killed takes its children's groups with it, but not a rank that has left.
  void die_if_orphaned() const;

 private:
  void tell(char letter, const std::string& text) const;

  std::string path_;
  Fd pipe_;
};

}  // namespace bps

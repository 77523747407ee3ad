// A rank's line to the launcher that started it, if one did. launcher/processes.py reads it.
// A record is a letter and a text that ends with a zero byte.
#pragma once

#include <cstdint>
#include <string>

namespace bps {

class LauncherPipe {
 public:
  // `path` is under the launcher's /proc. If it cannot be seen from here, all calls do nothing.
  explicit LauncherPipe(std::string path);

  void tell_joining(uint32_t local_rank) const { tell('J' + std::to_string(local_rank)); }
  void tell_failure(const std::string& message) const { tell('F' + message); }
  // A launcher that is killed takes its own children with it, but not a rank behind a shell.
  void die_if_orphaned() const;

 private:
  void tell(const std::string& record) const;

  std::string path_;
};

}  // namespace bps

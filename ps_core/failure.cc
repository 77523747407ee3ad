#include "ps_core/failure.h"

#include <sys/resource.h>

#include <cerrno>
#include <new>
#include <system_error>

namespace bps {

Failure system_failure(const std::string& who, const std::exception& error) {
  const auto* refusal = dynamic_cast<const std::system_error*>(&error);
  const int code = refusal != nullptr ? refusal->code().value() : 0;
  const std::string detail = refusal != nullptr ? std::string(": ") + error.what() : "";
  if (code == EMFILE || code == ENFILE) {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    return {Cause::kSystem, who + " has run out of file descriptors" + detail +
                                ". Raise `ulimit -n`, which is " + std::to_string(limit.rlim_cur) +
                                "."};
  }
  if (code == ENOMEM || code == ENOBUFS || dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
    return {Cause::kSystem, who + " has run out of memory" + detail +
                                ". Check the host's free memory, and `ulimit -v`."};
  }
  if (code == EAGAIN) {
    return {Cause::kSystem, who + " has run out of threads, or of memory for their stacks" +
                                ". Check `ulimit -u`, `ulimit -v` and the container's limits."};
  }
  return {Cause::kSystem, who + " failed: " + error.what() + "."};
}

}  // namespace bps

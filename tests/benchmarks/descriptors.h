// For the programs that run a large job in one process, and so need very many descriptors.
#pragma once

#include <sys/resource.h>

namespace bps {

inline void raise_descriptor_limit() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace bps

#include "transports/log.h"

#include <atomic>
#include <cstdio>

namespace bps {
namespace {

std::atomic<Level> log_level{Level::kWarning};

}  // namespace

void set_log_level(Level level) { log_level = level; }

void log(Level level, const std::string& message) {
  if (level >= log_level) std::fprintf(stderr, "byteps_like: %s\n", message.c_str());
}

}  // namespace bps

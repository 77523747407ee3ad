// The core's log. Any thread may call these functions.
//
// log() only queues a line, so it never waits for the GIL or for the reader of
// standard error. Only flush_log() waits, with a bound. The thread "bps-log" empties the queue, and
// exists only while there are lines. It gives each line to the sink, which is Python's `logging`.
// Without a sink, it writes the line to standard error itself.
#pragma once

#include <cstdint>
#include <string>

namespace bps {

// The numbers are those of Python's `logging`. No line has kSilent, which is only a threshold.
enum class Level : uint8_t {
  kInfo = 20,
  kWarning = 30,
  kWarningWithStack = 31,  // The sink adds where the script's threads are.
  kError = 40,
  kSilent = 50,
};

// Queues a line. If more than 1 MiB is waiting, the oldest lines are replaced by their count.
void log(Level level, const std::string& message);

// A sink gets the lines of every level, on the log's thread, and may block. If it returns false,
// the line goes to standard error.
using LogSink = bool (*)(Level level, const std::string& message);
void set_log_sink(LogSink sink);
// Sets the lowest level that the log's thread writes to standard error itself.
void set_log_level(Level level);

// Waits until the queue is empty, for 3 s at most. exit() does this too, but _exit() does not.
void flush_log();
// Flushes the log, and then stops using the sink. If the sink is stuck, perhaps for lack of the
// GIL, its line goes to standard error with the rest.
void close_log_sink();

// Logs `message` as an error, writes the log out, and ends the process with status 1. It skips all
// clean-up, also Python's.
[[noreturn]] void exit_with_error(const std::string& message);

}  // namespace bps

#include "transports/log.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <new>
#include <optional>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>

namespace bps {
namespace {

constexpr size_t kMaxQueuedBytes = size_t{1} << 20;
constexpr std::chrono::seconds kFlushTimeout{3};

// These are outside the queue, so that a forked child keeps them.
std::atomic<Level> log_level{Level::kWarning};
std::atomic<LogSink> log_sink{nullptr};

struct Line {
  Level level;
  std::string message;
};

// This avoids stdio, whose lock would make every other user of stderr wait for the reader too.
void write_to_stderr(std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(static_cast<size_t>(written));
    } else if (errno == EAGAIN) {  // Another process has made the descriptor non-blocking.
      pollfd writable{STDERR_FILENO, POLLOUT, 0};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return;
    }
  }
}

// The lines that are still to be written, and the thread that writes them.
class LogQueue {
 public:
  void add(Line line) {
    const std::lock_guard lock(mutex_);
    bytes_ += line.message.size();
    lines_.push_back(std::move(line));
    for (; bytes_ > kMaxQueuedBytes && lines_.size() > 1; ++dropped_) take_oldest();
    start_writer();
  }

  void flush() {
    std::unique_lock lock(mutex_);
    start_writer();
    emptied_.wait_for(lock, kFlushTimeout, [this] { return !is_writing_; });
  }

  // A writer that is inside the sink may never return, so a new one starts over with its line.
  void close_sink() {
    const std::lock_guard lock(mutex_);
    log_sink = nullptr;
    if (!line_in_sink_) return;
    bytes_ += line_in_sink_->message.size();
    lines_.push_front(std::move(*line_in_sink_));
    line_in_sink_.reset();
    is_writing_ = false;
    ++current_writer_;
    start_writer();
  }

 private:
  Line take_oldest() {
    Line line = std::move(lines_.front());
    lines_.pop_front();
    bytes_ -= line.message.size();
    return line;
  }

  Line take_next() {
    if (dropped_ == 0) return take_oldest();
    return {Level::kWarning, std::to_string(std::exchange(dropped_, 0)) +
                                 " lines are left out, since nobody was reading this log."};
  }

  void start_writer() {
    if (is_writing_ || lines_.empty()) return;
    try {
      std::thread([this, writer = current_writer_] { write_all(writer); }).detach();
      is_writing_ = true;
    } catch (const std::system_error&) {
      return;  // The process has run out of threads. The next call tries again.
    }
  }

  void write_all(uint64_t writer) {
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    pthread_setname_np(pthread_self(), "bps-log");
    std::unique_lock lock(mutex_);
    while (!lines_.empty()) {
      const Line line = take_next();
      const LogSink sink = log_sink;
      if (sink != nullptr) line_in_sink_ = line;
      lock.unlock();
      const bool is_taken = sink != nullptr && sink(line.level, line.message);
      if (!is_taken && line.level >= log_level) {
        write_to_stderr("byteps_like: " + line.message + "\n");
      }
      lock.lock();
      if (writer != current_writer_) return;
      line_in_sink_.reset();
    }
    is_writing_ = false;
    emptied_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable emptied_;
  std::deque<Line> lines_;
  std::optional<Line> line_in_sink_;
  size_t bytes_ = 0;
  size_t dropped_ = 0;
  bool is_writing_ = false;
  uint64_t current_writer_ = 0;  // A writer with another number has been replaced.
};

// The queue is never destroyed, since its thread may outlast exit(). A forked child lacks that
// thread, and so starts with an empty queue.
LogQueue& log_queue() noexcept {
  static LogQueue* queue = [] {
    pthread_atfork(nullptr, nullptr, [] { new (&log_queue()) LogQueue; });
    std::atexit(flush_log);
    return new (std::nothrow) LogQueue;
  }();
  return *queue;
}

// The queue is made at load time, so that no fork can come while another thread is making it.
[[maybe_unused]] const LogQueue& first_use = log_queue();

}  // namespace

void log(Level level, const std::string& message) {
  if (log_sink != nullptr || level >= log_level) log_queue().add({level, message});
}

void set_log_sink(LogSink sink) { log_sink = sink; }

void set_log_level(Level level) { log_level = level; }

void flush_log() { log_queue().flush(); }

void close_log_sink() {
  log_queue().flush();
  log_queue().close_sink();
}

void exit_with_error(const std::string& message) {
  log(Level::kError, message);
  close_log_sink();
  flush_log();
  std::_Exit(1);
}

}  // namespace bps

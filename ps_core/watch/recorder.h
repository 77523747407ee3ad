// Appends a journal to a file, with samples. It has a thread of its own while it records, so that
// a slow disk holds up neither tensors nor heartbeats. A disk's error ends only the recording.
#pragma once

#include <functional>
#include <thread>

#include "ps_core/watch/journal.h"
#include "ps_core/watch/sample.h"

namespace bps {

class Recorder {
 public:
  // Both are called on the recorder's thread.
  struct Source {
    std::function<Sample(bool with_kernel_figures)> sample;
    std::function<void(bool is_open)> on_change;
  };

  explicit Recorder(Journal& journal) : journal_(journal) {}
  ~Recorder();

  // Ends the last recording, and returns the new one's file. The steps are as for Journal::arm.
  std::string start(const std::string& folder, const Identity& identity, uint64_t first_step,
                    uint64_t end_step, Source source);
  void stop() { journal_.close(); }
  bool wait_written(std::chrono::milliseconds timeout);

 private:
  void run(const std::string& path, const Identity& identity, const Source& source);

  Journal& journal_;
  std::mutex starting_;
  std::thread thread_;
  std::mutex mutex_;
  std::condition_variable written_;
  bool is_writing_ = false;
};

}  // namespace bps

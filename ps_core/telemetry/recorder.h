// Recorder appends a journal's records to a file, together with periodic samples. It writes on a
// thread of its own, "bps-timeline", so that a slow disk delays neither tensors nor heartbeats. A
// disk error ends only the recording. Any thread may call the public methods.
#pragma once

#include <functional>
#include <thread>

#include "ps_core/telemetry/journal.h"
#include "ps_core/telemetry/sample.h"

namespace bps {

class Recorder {
 public:
  // The process that is recorded. Both functions are called on the recorder's thread.
  struct Source {
    std::function<Sample(bool with_kernel_figures)> sample;
    std::function<void(bool is_open)> on_change;
  };

  explicit Recorder(Journal& journal) : journal_(journal) {}
  ~Recorder();

  // Ends the previous recording, starts a new one, and returns the path of its file. The steps are
  // as for Journal::arm().
  std::string start(const std::string& folder, const Identity& identity, uint64_t first_step,
                    uint64_t end_step, Source source);
  void stop() { journal_.close(); }
  // Returns whether the recording has ended and its file is complete.
  bool wait_written(std::chrono::milliseconds timeout);

 private:
  void run(const std::string& path, const Identity& identity, const Source& source);

  Journal& journal_;
  std::mutex starting_;  // Held for the whole of start(). It guards thread_.
  std::thread thread_;
  std::mutex mutex_;  // Guards is_writing_.
  std::condition_variable written_;
  bool is_writing_ = false;
};

}  // namespace bps

#include "ps_core/telemetry/recorder.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <iomanip>
#include <random>
#include <sstream>
#include <system_error>

#include "ps_core/thread.h"
#include "transports/log.h"
#include "transports/system.h"

namespace bps {
namespace {

using State = Journal::State;

constexpr std::chrono::milliseconds kWriteInterval{100};
constexpr std::chrono::milliseconds kWriteTimeout{10000};  // The disk may hang.
constexpr double kKernelIntervalSeconds = 2;
// Large samples are taken less often. A sample lists every site, so ten a second would fill a large
// job's files within half an hour.
constexpr double kSampleBytesPerSecond = 32 << 10;
constexpr size_t kMaxFileBytes = size_t{1} << 30;

std::string file_name(const Identity& identity) {
  std::ostringstream name;
  name.imbue(std::locale::classic());
  name << std::hex << std::setfill('0') << std::setw(16) << identity.job << std::dec << "-g"
       << identity.generation << (identity.is_server ? "-server" : "-rank") << identity.rank << '-'
       << std::hex << std::setw(8) << std::random_device()() << ".bpstrace";
  return name.str();
}

// A new file that grows up to a limit. Its errors are worded to follow the file's name.
class File {
 public:
  explicit File(const std::filesystem::path& path) {
    std::filesystem::create_directories(path.parent_path());
    fd_ = Fd::open_or_throw("create it", [&] {
      return ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    });
  }

  void append(const Writer& records) {
    for (std::string_view left = records.bytes(); !left.empty();) {
      const ssize_t written = ::write(fd_.get(), left.data(), left.size());
      if (written < 0) throw_errno("write it");
      left.remove_prefix(static_cast<size_t>(written));
    }
    size_ += records.size();
    if (size_ > kMaxFileBytes) throw std::length_error("it has reached 1 GiB");
  }

 private:
  Fd fd_;
  size_t size_ = 0;
};

double calendar_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

Recorder::~Recorder() {
  stop();
  if (thread_.joinable()) thread_.join();
}

std::string Recorder::start(const std::string& folder, const Identity& identity,
                            uint64_t first_step, uint64_t end_step, Source source) {
  const std::lock_guard one_at_a_time(starting_);
  stop();
  if (!wait_written(kWriteTimeout)) {
    throw std::system_error(EBUSY, std::generic_category(), "cannot finish its last recording");
  }
  if (thread_.joinable()) thread_.join();
  std::string path = folder + "/" + file_name(identity);
  const std::lock_guard lock(mutex_);
  thread_ = start_thread("bps-timeline", [this, path, identity, source = std::move(source)] {
    std::unique_lock own(mutex_);  // This waits until start() has armed the journal.
    own.unlock();
    try {
      run(path, identity, source);
    } catch (const std::exception& error) {
      stop();
      log(Level::kWarning, "The job goes on without the recording " + path + ": " + error.what());
    }
    source.on_change(false);
    own.lock();
    is_writing_ = false;
    written_.notify_all();
  });
  is_writing_ = true;
  journal_.arm(first_step, end_step);
  return path;
}

void Recorder::run(const std::string& path, const Identity& identity, const Source& source) {
  File file(path);
  Writer opening(kRecordingMagic, kRecordingVersion);
  Journal::append(opening, Record::kIdentity, IdentityRecord{now(), calendar_time(), identity});
  file.append(opening);
  bool has_opened = false;
  double next_sample = 0;
  double next_kernel_figures = 0;
  for (State state = State::kArmed; state != State::kClosed;) {
    auto [reached, records] = journal_.take(state, kWriteInterval);
    state = reached;
    if (state == State::kOpen && !std::exchange(has_opened, true)) source.on_change(true);
    if (state == State::kClosed || (state != State::kArmed && now() >= next_sample)) {
      const bool with_kernel_figures = state == State::kClosed || now() >= next_kernel_figures;
      if (with_kernel_figures) next_kernel_figures = now() + kKernelIntervalSeconds;
      const size_t before = records.size();
      Journal::append(records, Record::kSample, source.sample(with_kernel_figures));
      next_sample = now() + static_cast<double>(records.size() - before) / kSampleBytesPerSecond;
    }
    file.append(records);
  }
}

bool Recorder::wait_written(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  return written_.wait_for(lock, timeout, [this] { return !is_writing_; });
}

}  // namespace bps

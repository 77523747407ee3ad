#include "ps_core/telemetry/process.h"

#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <ctime>
#include <filesystem>

#include "transports/system.h"

namespace bps {
namespace {

// The first 128 bytes of a file, or nothing if it cannot be read.
std::string start_of(const std::string& path) {
  const Fd file = Fd::open([&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC); });
  std::array<char, 128> text{};
  const ssize_t size = file.valid() ? ::read(file.get(), text.data(), text.size()) : 0;
  return {text.data(), size > 0 ? static_cast<size_t>(size) : 0};
}

ThreadUse read_thread(const std::filesystem::path& folder) {
  ThreadUse use;
  use.id = static_cast<uint32_t>(std::strtoul(folder.filename().c_str(), nullptr, 10));
  use.is_ours = start_of(folder / "comm").rfind("bps-", 0) == 0;
  const std::string times = start_of(folder / "schedstat");
  char* rest = nullptr;
  use.running_ns = std::strtoull(times.c_str(), &rest, 10);
  use.queued_ns = std::strtoull(rest, nullptr, 10);
  return use;
}

}  // namespace

ThreadUse own_thread_use() {
  ThreadUse use = read_thread("/proc/thread-self");
  timespec running{};  // Unlike the file, this clock is exact between the kernel's ticks too.
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &running);
  use.running_ns = static_cast<uint64_t>(running.tv_sec * 1'000'000'000 + running.tv_nsec);
  return use;
}

void add_kernel_figures(Sample& sample, const std::vector<std::string>& counter_files) {
  using std::filesystem::directory_iterator;
  cpu_set_t all{};
  std::error_code error;
  for (directory_iterator task("/proc/self/task", error);
       task != directory_iterator() && sample.threads.size() < kMaxThreadsShown;
       task.increment(error)) {
    const ThreadUse& use = sample.threads.emplace_back(read_thread(task->path()));
    cpu_set_t own{};  // OpenMP may bind each thread to a core of its own.
    if (!use.is_ours && sched_getaffinity(static_cast<pid_t>(use.id), sizeof own, &own) == 0) {
      CPU_OR(&all, &all, &own);
    }
  }
  for (size_t cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &all)) sample.cpus.push_back(static_cast<uint16_t>(cpu));
  }
  for (const std::string& file : counter_files) {
    sample.counters.push_back(std::strtoull(start_of(file).c_str(), nullptr, 10));
  }
}

}  // namespace bps

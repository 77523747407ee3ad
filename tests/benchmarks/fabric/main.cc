// Runs a job on the simulated fabric, and prints the figures of its timed steps as JSON.
//
//   fabric hosts=8 spares=8 gbit=400 delay_us=75
#include <cstdio>
#include <map>

#include "tests/benchmarks/descriptors.h"
#include "tests/benchmarks/fabric/payloads.h"
#include "tests/benchmarks/fabric/process.h"

namespace bps::simulated {
namespace {

constexpr size_t kBucketBytes = size_t{25} << 20;  // As in PyTorch's DDP.

using Settings = std::map<std::string, uint32_t>;

Settings read_settings(const std::vector<std::string>& arguments) {
  // `gbit` is each port's rate. A server has one port. With `pinned`, the tensors lie in memory
  // that the vans can register, as a GPU's staged tensors do.
  Settings settings{{"hosts", 2},   {"spares", 0},   {"gbit", 100}, {"ports", 1},  {"delay_us", 5},
                    {"threads", 4}, {"buckets", 40}, {"steps", 1},  {"pinned", 0}, {"efa", 0}};
  for (const std::string& argument : arguments) {
    const size_t sign = argument.find('=');
    settings.at(argument.substr(0, sign)) =
        static_cast<uint32_t>(std::stoul(argument.substr(sign + 1)));
  }
  return settings;
}

class Job {
 public:
  explicit Job(const Settings& settings)
      : hosts_(settings.at("hosts")),
        tensors_(make_tensors(settings.at("buckets") * kBucketBytes)),
        is_pinned_(settings.at("pinned") != 0) {
    Roster roster;
    for (uint32_t i = 0; i < hosts_ + settings.at("spares"); ++i) {
      Member& member = roster.members.emplace_back();
      member.is_server = i >= hosts_;
      member.rank = static_cast<int32_t>(member.is_server ? i - hosts_ : i);
      member.machine = std::to_string(i);
      const std::vector<Port> ports(member.is_server ? 1 : settings.at("ports"),
                                    {static_cast<double>(settings.at("gbit"))});
      member.addresses = processes_.emplace_back(Host{ports}, settings.at("threads")).addresses();
    }
    topology_ = std::make_unique<Topology>(roster, true);
    group_ = std::make_shared<Group>(*topology_);
    for (uint32_t i = 0; i < processes_.size(); ++i) processes_[i].start(*topology_, i);
    for (const Process& process : processes_) run_until([&] { return process.is_connected(); });
  }

  // All buckets are submitted at once. Returns the seconds until the last rank has them all.
  double step(size_t buckets, size_t bucket_bytes) {
    const double began = clock_time();
    std::vector<std::shared_ptr<Operation>> operations;
    for (size_t bucket = 0; bucket < buckets; ++bucket) {
      Request request;
      request.name = "bucket " + std::to_string(bucket);
      request.signature.kind = Kind::kAllReduce;
      request.signature.type = {ElementType::kFloat, 32};
      request.signature.shape = {static_cast<int64_t>(bucket_bytes / sizeof(float))};
      request.group = group_;
      request.input = request.output = tensors_.base + bucket * bucket_bytes;
      request.output_bytes = bucket_bytes;
      request.slab = is_pinned_ ? &tensors_ : nullptr;
      for (uint32_t rank = 0; rank < hosts_; ++rank) {
        operations.push_back(processes_[rank].submit(request));
      }
    }
    for (const auto& operation : operations) {
      run_until([&] { return operation->done.load(); });
      if (operation->failure) throw Failure(*operation->failure);
    }
    return clock_time() - began;
  }

  void forget_counts() {
    for (Process& process : processes_) {
      process.cpu_seconds = 0;
      process.turns = process.bytes_copied = process.host.writes = process.host.packets = 0;
      for (Port& port : process.host.ports) port.bytes_sent = port.bytes_received = 0;
    }
  }

  // The counts are sums over those processes. `imbalance` is the farthest that any port is from the
  // mean of its host's ports, in either direction.
  void print_counts(const char* name, bool of_servers) const {
    double cpu_seconds = 0, imbalance = 0;
    uint64_t turns = 0, copied = 0, writes = 0, packets = 0, sent = 0;
    for (size_t i = of_servers ? hosts_ : 0; i < (of_servers ? processes_.size() : hosts_); ++i) {
      const Process& process = processes_[i];
      cpu_seconds += process.cpu_seconds;
      turns += process.turns;
      copied += process.bytes_copied;
      writes += process.host.writes;
      packets += process.host.packets;
      const std::vector<Port>& ports = process.host.ports;
      for (const auto counter : {&Port::bytes_sent, &Port::bytes_received}) {
        uint64_t total = 0;
        for (const Port& port : ports) total += port.*counter;
        if (counter == &Port::bytes_sent) sent += total;
        for (const Port& port : ports) {
          const double share =
              static_cast<double>(port.*counter * ports.size()) / static_cast<double>(total);
          imbalance = std::max(imbalance, std::abs(share - 1));
        }
      }
    }
    std::printf(R"(, "%s": {"cpu_seconds": %g, "turns": %lu, "copied": %lu, "writes": %lu, )"
                R"("packets": %lu, "sent": %lu, "imbalance": %g})",
                name, cpu_seconds, turns, copied, writes, packets, sent, imbalance);
  }

 private:
  uint32_t hosts_;
  const Slab& tensors_;
  bool is_pinned_;
  std::deque<Process> processes_;
  std::unique_ptr<Topology> topology_;
  std::shared_ptr<const Group> group_;
};

void run(const Settings& settings) {
  fabric.delay = settings.at("delay_us") / 1e6;
  fabric.is_like_verbs = settings.at("efa") == 0;
  Job job(settings);
  // The pacers start from 1 Gbit/s. A whole step in such small chunks would take long to simulate.
  for (const size_t buckets : {1U, 2U, 4U}) {
    job.step(std::min<size_t>(buckets, settings.at("buckets")), kBucketBytes);
  }
  job.forget_counts();
  std::printf(R"({"bytes": %zu, "seconds": [)", settings.at("buckets") * kBucketBytes);
  for (uint32_t i = 0; i < settings.at("steps"); ++i) {
    std::printf("%s%g", i == 0 ? "" : ", ", job.step(settings.at("buckets"), kBucketBytes));
  }
  std::printf("]");
  job.print_counts("workers", false);
  job.print_counts("servers", true);
  std::printf("}\n");
  std::fflush(stdout);
  std::_Exit(0);  // The links have nobody to say goodbye to.
}

}  // namespace
}  // namespace bps::simulated

// NOLINTNEXTLINE(bugprone-exception-escape): an abort shows the cause, which is all that is needed.
int main(int count, char** arguments) {
  bps::raise_descriptor_limit();
  bps::simulated::run(bps::simulated::read_settings({arguments + 1, arguments + count}));
}

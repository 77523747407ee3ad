// Measures what the start of a job costs its scheduler. The scheduler is real, and so are the
// encrypted links to it. The members only register, and count the bytes of their briefings.
//
//   roster HOSTS
//
// Each host has 8 ranks of 3 I/O threads, and there are as many servers, of 12 threads.
#include <cstdio>
#include <ctime>
#include <random>

#include "ps_core/control/scheduler/scheduler.h"
#include "tests/benchmarks/descriptors.h"

namespace bps {
namespace {

constexpr uint32_t kRanksOnHost = 8;
constexpr size_t kDialsAtOnce = 64;
constexpr double kTimeout = 3600;

// The process's other thread is the scheduler's.
double schedulers_cpu_seconds() {
  timespec all{}, own{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &all);
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &own);
  return static_cast<double>(all.tv_sec - own.tv_sec) +
         static_cast<double>(all.tv_nsec - own.tv_nsec) / 1e9;
}

// Its texts are as long as those of a real member.
Member member_at(uint32_t index, uint32_t hosts, std::minstd_rand& random) {
  Member member;
  member.is_server = index >= hosts * kRanksOnHost;
  const uint32_t host =
      member.is_server ? index - hosts * (kRanksOnHost - 1) : index / kRanksOnHost;
  const std::string ip = "10.1." + std::to_string(host / 256) + "." + std::to_string(host % 256);
  const auto address = [&] { return ip + ":" + std::to_string(32768 + random() % 28000); };
  if (!member.is_server) {
    member.worker_id = static_cast<int32_t>(host);
    member.local_rank = index % kRanksOnHost;
    member.local_size = kRanksOnHost;
    member.launch = std::string(28, 'l') + std::to_string(host);
    member.local_stage = "nccl";
  }
  member.machine = std::string(48, 'm') + std::to_string(host);
  member.process = std::string(34, 'p') + std::to_string(index);
  member.location = "host" + std::to_string(host) + ", " + ip;
  member.interface = "eth0";
  member.deputy = address();
  member.addresses.resize(member.is_server ? 12 : 3);
  for (EndpointAddress& each : member.addresses) each = {address(), std::string(32, 's')};
  return member;
}

struct Members final : Receiver {
  void on_message(Link& link, const Label& label, Buffer payload) override {
    const Control type = type_of(label);
    if (type == Control::kHeartbeat) ++registered;
    if (type == Control::kRosterEnd) ++briefed;
    if (type == Control::kAbort) throw std::runtime_error("the scheduler has refused a member");
    if (type == Control::kWarning) return;
    (type == Control::kWholeRoster ? whole_roster_bytes : bytes)
        .at(static_cast<size_t>(link.tag)) += payload.size();
  }
  void on_closed(Link& /*link*/, const std::string& reason) override {
    throw std::runtime_error(reason);
  }

  size_t registered = 0;
  size_t briefed = 0;
  std::vector<size_t> bytes;  // By member.
  std::vector<size_t> whole_roster_bytes;
};

void run(uint32_t hosts) {
  const JobConfig config{hosts, hosts};
  const ControlAddress where{"tcp", "127.0.0.1:0", {"a key"}};
  Scheduler scheduler(config, where, {kTimeout, kTimeout, 0, 0}, "");
  Channel channel(where, kTimeout);
  const uint32_t count = hosts * (kRanksOnHost + 1);
  Members members;
  members.bytes.resize(count);
  members.whole_roster_bytes.resize(count);
  channel.receiver = &members;
  std::minstd_rand random(hosts);
  std::vector<std::shared_ptr<Link>> links;
  double registering = 0;
  for (uint32_t index = 0; index < count; ++index) {
    const size_t may_be_open = index + 1 == count ? 0 : kDialsAtOnce;
    while (links.size() > members.registered + may_be_open) channel.poll(0.1);
    registering = schedulers_cpu_seconds();
    Link& link = *links.emplace_back(channel.van->connect(scheduler.address()));
    link.tag = static_cast<int>(index);
    const Registration registration{config, member_at(index, hosts, random), kTimeout, "", false};
    channel.send(link, Control::kRegister, kProtocolVersion, registration, Standing());
    channel.send(link, Control::kHeartbeat, 0.0, 0.0);  // Its answer shows that it has registered.
  }
  while (members.briefed != count) channel.poll(0.1);
  size_t total = 0;
  for (uint32_t index = 0; index < count; ++index)
    total += members.bytes[index] + members.whole_roster_bytes[index];
  std::printf(
      R"({"largest": %zu, "whole": %zu, "total": %zu, "registering": %g, "briefing": %g})"
      "\n",
      *std::max_element(members.bytes.begin(), members.bytes.end()),
      *std::max_element(members.whole_roster_bytes.begin(), members.whole_roster_bytes.end()),
      total, registering, schedulers_cpu_seconds() - registering);
  std::fflush(stdout);
  std::_Exit(0);
}

}  // namespace
}  // namespace bps

int main(int /*count*/, char** arguments) {
  bps::raise_descriptor_limit();
  bps::run(static_cast<uint32_t>(std::stoul(arguments[1])));
}

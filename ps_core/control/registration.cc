#include "ps_core/control/registration.h"

#include <algorithm>

#include "ps_core/failure.h"
#include "transports/wire.h"

namespace bps {
namespace {

using std::to_string;

constexpr size_t kMaxMemberBytes = size_t{32} << 10;
constexpr size_t kMaxIdBytes = 128;
constexpr uint32_t kMaxRoles = 1 << 16;

std::string value_for(const std::string& van) {
  if (van == "tcp") return "0 or unset (TCP)";
  return van == "verbs" ? "1 (verbs)" : van.substr(0, kMaxTextBytes);
}

void compare(const Member& member, const char* variable, const std::string& theirs,
             const std::string& ours) {
  if (theirs == ours) return;
  throw Failure(Cause::kConfig, std::string(variable) + " is " + theirs + " for " + member.name() +
                                    " but " + ours +
                                    " for the scheduler. Give every role the same value.");
}

}  // namespace

void Registration::check(const JobConfig& expected) const {
  const auto is_long = [](const EndpointAddress& one) { return one.network.size() > kMaxIdBytes; };
  if (std::any_of(member.addresses.begin(), member.addresses.end(), is_long) ||
      Writer(member).size() > kMaxMemberBytes || member.location.size() > kMaxTextBytes ||
      member.process.size() > kMaxIdBytes || member.deputy.size() > kMaxIdBytes ||
      member.addresses.size() > kMaxIoThreads || member.local_rank >= member.local_size ||
      member.local_size > kMaxLocalSize || !(timeout > 0) || job.workers == 0 ||
      job.workers > kMaxRoles || job.servers > kMaxRoles) {
    throw Garbled();
  }
  if (!problem.empty()) {
    throw Failure(Cause::kConfig,
                  member.name() + " cannot start: " + problem.substr(0, kMaxTextBytes));
  }
  if (member.addresses.empty()) throw Garbled();
  if (member.local_size * member.addresses.size() > kMaxStripes) {
    throw Failure(Cause::kConfig, "The ranks of a worker may have " + to_string(kMaxStripes) +
                                      " I/O threads in all. Lower BYTEPS_IO_THREADS.");
  }
  compare(member, "DMLC_ENABLE_RDMA", value_for(job.van), value_for(expected.van));
  compare(member, "BYTEPS_ENABLE_IPC", job.shared_memory ? "1" : "0",
          expected.shared_memory ? "1" : "0");
  const auto min_ranks_text = [](uint32_t ranks) {
    return ranks == 0 ? "unset" : to_string(ranks);
  };
  compare(member, "BYTEPS_MIN_RANKS", min_ranks_text(job.min_ranks),
          min_ranks_text(expected.min_ranks));
}

void Registration::check_counts(const JobConfig& expected) const {
  compare(member, "DMLC_NUM_WORKER", to_string(job.workers), to_string(expected.workers));
  compare(member, "DMLC_NUM_SERVER", to_string(job.servers), to_string(expected.servers));
}

}  // namespace bps

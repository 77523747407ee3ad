#include "ps_core/control/admission.h"

#include <algorithm>
#include <set>

#include "ps_core/failure.h"
#include "ps_core/text.h"

namespace bps {
namespace {

using std::to_string;

constexpr uint32_t kMaxLocalSize = 4096;

[[noreturn]] void refuse(const std::string& message) { throw Failure(Cause::kConfig, message); }

std::string value_for(const std::string& van) {
  if (van == "tcp") return "0 or unset (TCP)";
  return van == "verbs" ? "1 (verbs)" : van;
}

bool present(const Member* member) { return member != nullptr; }

const Member& first_of(const std::vector<Member*>& worker) {
  return **std::find_if(worker.begin(), worker.end(), present);
}

// Shorter first, so that host9 comes before host10.
bool by_place(const Member& a, const Member& b) {
  return a.place.size() != b.place.size() ? a.place.size() < b.place.size() : a.place < b.place;
}

}  // namespace

void Admission::check_terms(const Terms& terms, const Member& member) const {
  const auto compare = [&](const char* variable, const std::string& theirs,
                           const std::string& ours) {
    if (theirs == ours) return;
    refuse(std::string(variable) + " is " + theirs + " for " + member.name() + " but " + ours +
           " for the scheduler. Give every role the same value.");
  };
  compare("DMLC_NUM_WORKER", to_string(terms.workers), to_string(terms_.workers));
  compare("DMLC_NUM_SERVER", to_string(terms.servers), to_string(terms_.servers));
  compare("DMLC_ENABLE_RDMA", value_for(terms.van), value_for(terms_.van));
  compare("BYTEPS_ENABLE_IPC", terms.shared_memory ? "1" : "0", terms_.shared_memory ? "1" : "0");
}

void Admission::admit(const Terms& terms, Member& member, const std::string& problem) {
  if (!problem.empty()) refuse(member.name() + " cannot start: " + problem);
  check_terms(terms, member);
  if (member.lanes.empty() || member.local_rank >= member.local_size ||
      member.local_size > kMaxLocalSize ||
      member.worker_id >= static_cast<int64_t>(terms_.workers)) {
    throw Garbled();
  }
  if (member.is_server) {
    if (servers_.size() == terms_.servers) {
      refuse("DMLC_NUM_SERVER is " + to_string(terms_.servers) + ", so " + member.name() +
             " is one too many.");
    }
    servers_.push_back(&member);
    return;
  }
  Member*& slot = worker_of(member)[member.local_rank];
  if (slot != nullptr) {
    refuse("Two processes (" + slot->place + "; " + member.place +
           ") have the same DMLC_WORKER_ID and BYTEPS_LOCAL_RANK=" + to_string(member.local_rank) +
           ". Give each its own.");
  }
  slot = &member;
}

Admission::Worker& Admission::worker_of(const Member& member) {
  for (Worker& worker : workers_) {
    const Member& known = first_of(worker);
    if (known.worker_id != member.worker_id) continue;
    if (known.launch != member.launch) {
      if (member.worker_id < 0) continue;
      refuse("Two workers (" + known.place + "; " + member.place +
             ") have DMLC_WORKER_ID=" + to_string(member.worker_id) +
             ". Give each its own, or leave it unset to have it assigned.");
    }
    if (known.local_size != member.local_size) {
      refuse("BYTEPS_LOCAL_SIZE is " + to_string(known.local_size) + " for " + known.name() +
             " but " + to_string(member.local_size) + " for " + member.name() + ".");
    }
    return worker;
  }
  if (workers_.size() == terms_.workers) {
    refuse("DMLC_NUM_WORKER is " + to_string(terms_.workers) + ", so " + member.name() +
           " is one too many.");
  }
  return workers_.emplace_back(member.local_size, nullptr);
}

bool Admission::complete() const {
  return servers_.size() == terms_.servers && workers_.size() == terms_.workers &&
         std::all_of(workers_.begin(), workers_.end(), [](const Worker& worker) {
           return std::all_of(worker.begin(), worker.end(), present);
         });
}

std::string Admission::missing() const {
  std::vector<std::string> absent;
  std::vector<std::string> here;
  for (const Worker& worker : workers_) {
    const Member& known = first_of(worker);
    const std::string id =
        known.worker_id < 0 ? "a worker" : "worker " + to_string(known.worker_id);
    here.push_back(id + " (" + known.place + ")");
    for (size_t i = 0; i < worker.size(); ++i) {
      if (worker[i] == nullptr)
        absent.push_back("local rank " + to_string(i) + " of " + here.back());
    }
  }
  for (const Member* server : servers_) here.push_back(server->name());
  const auto count = [&](size_t come, size_t wanted, const std::string& what) {
    if (come < wanted)
      absent.push_back(to_string(wanted - come) + " of " + to_string(wanted) + what);
  };
  count(workers_.size(), terms_.workers, " workers (DMLC_NUM_WORKER)");
  count(servers_.size(), terms_.servers, " servers (DMLC_NUM_SERVER)");
  return "Missing: " + listed(absent) + ". Here: " + (here.empty() ? "nobody" : listed(here)) + ".";
}

// Free ids go by host name, not by arrival, so that the next run sums in the same order.
void Admission::assign_worker_ids() {
  std::stable_sort(workers_.begin(), workers_.end(),
                   [](const Worker& a, const Worker& b) { return by_place(*a[0], *b[0]); });
  std::set<int32_t> taken;
  for (const Worker& worker : workers_) taken.insert(worker[0]->worker_id);
  int32_t next = 0;
  for (const Worker& worker : workers_) {
    if (worker[0]->worker_id >= 0) continue;
    while (!taken.insert(next).second) ++next;
    for (Member* member : worker) member->worker_id = next;
  }
  std::sort(workers_.begin(), workers_.end(),
            [](const Worker& a, const Worker& b) { return a[0]->worker_id < b[0]->worker_id; });
}

void Admission::assign_ranks() {
  assign_worker_ids();
  std::vector<Member*> ranks;
  for (const Worker& worker : workers_) ranks.insert(ranks.end(), worker.begin(), worker.end());
  std::vector<const Member*> holders(ranks.size());
  for (size_t i = 0; i < ranks.size(); ++i) {
    Member& member = *ranks[i];
    if (member.rank < 0) member.rank = static_cast<int32_t>(i);
    const auto rank = static_cast<size_t>(member.rank);
    if (rank >= ranks.size()) {
      refuse("BYTEPS_GLOBAL_RANK is " + to_string(rank) + " on " + member.place +
             ", but the job has only " + to_string(ranks.size()) + " ranks.");
    }
    if (holders[rank] != nullptr) {
      refuse("Two processes (" + holders[rank]->place + "; " + member.place + ") have rank " +
             to_string(rank) + ". Check BYTEPS_GLOBAL_RANK.");
    }
    holders[rank] = &member;
  }
  std::stable_sort(servers_.begin(), servers_.end(),
                   [](const Member* a, const Member* b) { return by_place(*a, *b); });
  for (size_t i = 0; i < servers_.size(); ++i) servers_[i]->rank = static_cast<int32_t>(i);
}

}  // namespace bps

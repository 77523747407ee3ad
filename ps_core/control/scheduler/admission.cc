#include "ps_core/control/scheduler/admission.h"

#include <algorithm>
#include <set>

#include "ps_core/failure.h"
#include "ps_core/text.h"

namespace bps {
namespace {

using std::to_string;

[[noreturn]] void refuse(const std::string& message) { throw Failure(Cause::kConfig, message); }

bool present(const Member* member) { return member != nullptr; }

const Member& first_of(const std::vector<Member*>& worker) {
  return **std::find_if(worker.begin(), worker.end(), present);
}

std::string name_of(const std::vector<Member*>& worker) {
  const Member& known = first_of(worker);
  return (known.worker_id < 0 ? "a worker" : "worker " + to_string(known.worker_id)) + " (" +
         known.location + ")";
}

}  // namespace

// Shorter names come first, so that host9 precedes host10.
bool by_location(const Member& a, const Member& b) {
  return a.location.size() != b.location.size() ? a.location.size() < b.location.size()
                                                : a.location < b.location;
}

// Workers without an id are told apart by their launchers.
Admission::Key Admission::key_of(const Member& member) {
  return member.worker_id < 0 ? Key{-1, member.launch} : Key{member.worker_id, ""};
}

bool Admission::has_room(const Member& member) const {
  const auto known = indices_.find(key_of(member));
  if (known == indices_.end()) return workers_.size() < wanted_;
  return first_of(workers_[known->second]).launch == member.launch;
}

void Admission::admit(Member& member) {
  if (member.worker_id >= static_cast<int64_t>(wanted_)) {
    refuse("DMLC_WORKER_ID is too large for " + member.name() + ".");
  }
  Member*& slot = worker_of(member)[member.local_rank];
  if (slot != nullptr) {
    refuse("Two processes (" + slot->location + "; " + member.location +
           ") have the same DMLC_WORKER_ID and BYTEPS_LOCAL_RANK=" + to_string(member.local_rank) +
           ". Give each its own.");
  }
  slot = &member;
}

Admission::Worker& Admission::worker_of(const Member& member) {
  if (const auto index = indices_.find(key_of(member)); index != indices_.end()) {
    Worker& worker = workers_[index->second];
    const Member& known = first_of(worker);
    if (known.launch != member.launch) {
      refuse("Two workers (" + known.location + "; " + member.location +
             ") have DMLC_WORKER_ID=" + to_string(member.worker_id) +
             ". Give each its own, or leave it unset to have it assigned.");
    }
    if (known.local_size != member.local_size) {
      refuse("BYTEPS_LOCAL_SIZE is " + to_string(known.local_size) + " for " + known.name() +
             " but " + to_string(member.local_size) + " for " + member.name() + ".");
    }
    return worker;
  }
  if (workers_.size() == wanted_) {
    refuse("DMLC_NUM_WORKER is " + to_string(wanted_) + ", so " + member.name() +
           " is one too many.");
  }
  indices_.emplace(key_of(member), workers_.size());
  return workers_.emplace_back(member.local_size, nullptr);
}

std::vector<std::string> Admission::absent() const {
  std::vector<std::string> absent;
  for (const Worker& worker : workers_) {
    for (size_t i = 0; i < worker.size(); ++i) {
      if (worker[i] != nullptr) continue;
      absent.push_back("local rank " + to_string(i) + " of " + name_of(worker));
    }
  }
  if (workers_.size() == wanted_) return absent;
  std::vector<std::string> ids;
  for (uint32_t id = 0; id < wanted_; ++id) {
    if (indices_.count({id, ""}) == 0) ids.push_back(to_string(id));
  }
  const size_t count = wanted_ - workers_.size();
  absent.push_back(to_string(count) + " of " + to_string(wanted_) + " workers (" +
                   (ids.size() == count ? "DMLC_WORKER_ID " + listed(ids) : "DMLC_NUM_WORKER") +
                   ")");
  return absent;
}

std::vector<std::string> Admission::here() const {
  std::vector<std::string> names(workers_.size());
  std::transform(workers_.begin(), workers_.end(), names.begin(), name_of);
  return names;
}

// Free ids are given by host name and not by arrival, so that the next run sums in the same order.
void Admission::assign_worker_ids() {
  std::stable_sort(workers_.begin(), workers_.end(),
                   [](const Worker& a, const Worker& b) { return by_location(*a[0], *b[0]); });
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
  std::vector<const Member*> by_rank(ranks.size());
  for (size_t i = 0; i < ranks.size(); ++i) {
    Member& member = *ranks[i];
    if (member.rank < 0) member.rank = static_cast<int32_t>(i);
    const auto rank = static_cast<size_t>(member.rank);
    if (rank >= ranks.size()) {
      refuse("BYTEPS_GLOBAL_RANK is " + to_string(rank) + " on " + member.location +
             ", but the job has only " + to_string(ranks.size()) + " ranks.");
    }
    if (by_rank[rank] != nullptr) {
      refuse("Two processes (" + by_rank[rank]->location + "; " + member.location + ") have rank " +
             to_string(rank) + ". Check BYTEPS_GLOBAL_RANK.");
    }
    by_rank[rank] = &member;
  }
}

}  // namespace bps

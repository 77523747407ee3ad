// A match request: the payload with which a rank announces that it has submitted an operation.
// match/matcher.h describes how the requests of all ranks are brought together.
//
// These are plain values, which belong to no thread.
#pragma once

#include "ps_core/protocol/signature.h"

namespace bps {

// Requests with equal keys are for the same operation.
struct MatchKey {
  uint64_t group = 0;  // Group::key().
  // How often the rank had called join() before. It is 0 unless the group is the whole job.
  uint64_t joins = 0;
  std::string name;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.group, self.joins, self.name);
  }
  bool operator==(const MatchKey& other) const { return fields(*this) == fields(other); }
};

// A hash of an operation's name in a group. Unlike std::hash, it is the same on every host.
uint64_t hash_of(uint64_t group, const std::string& name);

struct MatchKeyHash {
  size_t operator()(const MatchKey& key) const { return hash_of(key.group, key.name); }
};

// The request of one rank, or the merged requests of several. The message's header has the
// reduction, the type and the Route.
struct MatchRequest {
  MatchKey key;
  int64_t priority = 0;   // The highest among the merged requests.
  uint64_t sequence = 0;  // The same. A rank numbers its operations in the order of submission.
  // An eager request brings its tensor along: the bytes follow these fields in the payload. For an
  // allgather they are in the order of `blocks`.
  bool eager = true;
  std::vector<SignatureVariant> variants;
  std::vector<Block> blocks;
  std::vector<int32_t> absent;  // Ranks that send no request because they have called join().

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.key, self.priority, self.sequence, self.eager, self.variants, self.blocks,
                    self.absent);
  }

  const Signature& signature() const { return variants[0].signature; }
  // Throws Garbled if no rank of the job could have sent this request.
  void check(size_t job_ranks, size_t max_name_bytes) const;
  void merge(const MatchRequest& other);
  // Tells the user why the ranks cannot run this operation together. Empty if they can.
  std::string refusal() const;
};

}  // namespace bps

// The messages that bring the ranks' submissions of one name together.
#pragma once

#include "ps_core/data/signature.h"

namespace bps {

// Offers with equal topics meet.
struct Topic {
  uint64_t group = 0;
  uint64_t joins = 0;  // How many join() calls came before it. They count for the whole job only.
  std::string name;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.group, self.joins, self.name);
  }
  bool operator==(const Topic& other) const { return fields(*this) == fields(other); }
};

uint64_t hash_of(uint64_t group, const std::string& name);  // The same on every host.

struct TopicHash {
  size_t operator()(const Topic& topic) const { return hash_of(topic.group, topic.name); }
};

// Of one rank, or merged from several. If it is eager, the tensor's bytes follow these fields: for
// a gather, in the order of the blocks. Its header has the operation, the type and the Route.
struct Offer {
  Topic topic;
  int64_t priority = 0;
  uint64_t sequence = 0;
  bool eager = true;
  std::vector<Opinion> opinions;
  std::vector<Block> blocks;
  std::vector<int32_t> absent;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.topic, self.priority, self.sequence, self.eager, self.opinions,
                    self.blocks, self.absent);
  }

  const Signature& signature() const { return opinions[0].signature; }
  void check(size_t ranks) const;  // Throws Garbled.
  void merge(const Offer& other);
  std::string objection() const;  // Why the ranks cannot carry it out together, if so.
};

// The detail of an answer's header, which says what its payload is.
enum class Verdict : uint8_t {
  kResult,    // The bytes. For a gather, its blocks come first.
  kPlan,      // A Plan.
  kRefusal,   // The objection.
  kWithdrawn  // Nothing.
};

}  // namespace bps

#include "ps_core/data/offer.h"

#include <algorithm>

#include "ps_core/data/operation.h"
#include "ps_core/text.h"

namespace bps {

uint64_t hash_of(uint64_t group, const std::string& name) {  // FNV-1a
  uint64_t hash = 0xcbf29ce484222325;
  for (const char character : name) hash = (hash ^ static_cast<uint8_t>(character)) * 0x100000001b3;
  return mixed(group, hash);
}

void Offer::check(size_t ranks) const {
  if (topic.name.size() > kMaxNameBytes || opinions.empty() || opinions.size() > ranks) {
    throw Garbled();
  }
  for (const Opinion& opinion : opinions) {
    if (!is_collective(opinion.signature.kind) || opinion.signature.op > Op::kCopy) throw Garbled();
  }
}

void Offer::merge(const Offer& other) {
  priority = std::max(priority, other.priority);
  sequence = std::max(sequence, other.sequence);
  for (const Opinion& opinion : other.opinions) bps::merge(opinions, opinion);
  eager &= other.eager && opinions.size() == 1;
  blocks.insert(blocks.end(), other.blocks.begin(), other.blocks.end());
  absent.insert(absent.end(), other.absent.begin(), other.absent.end());
}

std::string Offer::objection() const {
  if (opinions.size() > 1) return describe_mismatch(topic.name, opinions);
  for (const int32_t rank : absent) {
    const bool is_root = signature().kind == Kind::kBroadcast && signature().root == rank;
    const auto is_for_it = [rank](const Block& block) { return block.to == rank; };
    if (!is_root && std::none_of(blocks.begin(), blocks.end(), is_for_it)) continue;
    return quoted(topic.name) + (is_root ? " must come from rank " : " has rows for rank ") +
           std::to_string(rank) + ", which has called join().";
  }
  return "";
}

}  // namespace bps

#include "ps_core/protocol/match_request.h"

#include <algorithm>

#include "ps_core/coding/mixing.h"
#include "ps_core/text.h"
#include "transports/van.h"

namespace bps {

uint64_t hash_of(uint64_t group, const std::string& name) {  // FNV-1a
  uint64_t hash = 0xcbf29ce484222325;
  for (const char character : name) hash = (hash ^ static_cast<uint8_t>(character)) * 0x100000001b3;
  return mixed(group, hash);
}

void MatchRequest::check(size_t job_ranks, size_t max_name_bytes) const {
  if (key.name.size() > max_name_bytes || variants.empty() || variants.size() > job_ranks) {
    throw Garbled();
  }
  for (const SignatureVariant& variant : variants) {
    if (!is_collective(variant.signature.kind) || !is_known(variant.signature.op)) throw Garbled();
  }
}

void MatchRequest::merge(const MatchRequest& other) {
  priority = std::max(priority, other.priority);
  sequence = std::max(sequence, other.sequence);
  for (const SignatureVariant& variant : other.variants) bps::merge(variants, variant);
  eager &= other.eager && variants.size() == 1;
  blocks.insert(blocks.end(), other.blocks.begin(), other.blocks.end());
  absent.insert(absent.end(), other.absent.begin(), other.absent.end());
}

std::string MatchRequest::refusal() const {
  if (variants.size() > 1) return describe_mismatch(key.name, variants);
  for (const int32_t rank : absent) {
    const bool is_root = signature().kind == Kind::kBroadcast && signature().root == rank;
    const auto is_for_rank = [rank](const Block& block) { return block.to == rank; };
    if (!is_root && std::none_of(blocks.begin(), blocks.end(), is_for_rank)) continue;
    return quoted(key.name) + (is_root ? " must come from rank " : " has rows for rank ") +
           std::to_string(rank) + ", which has called join().";
  }
  return "";
}

}  // namespace bps

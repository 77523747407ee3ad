// Keeps the pieces of each chunk until all who take part have sent theirs.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "ps_core/data/header.h"

namespace bps {

using ChunkKey = std::pair<uint64_t, uint32_t>;  // An id, and a chunk's number under it.

struct ChunkHash {
  size_t operator()(const ChunkKey& key) const {
    return key.first * 0x9e3779b97f4a7c15 + key.second;
  }
};

template <typename T>
using ChunkMap = std::unordered_map<ChunkKey, T, ChunkHash>;

// From a rank, or from a host. In a copy, empty ones only say that their senders are ready.
struct Piece {
  uint32_t from;
  Buffer payload;
  uint32_t ranks = 1;  // How many it stands for.
  bool wants_result = true;
  double arrived_at = 0;
  bool is_packed = false;
  std::shared_ptr<const Recipe> recipe = nullptr;  // Of a parcel.
};
using Pieces = std::vector<Piece>;

// That is the order of their ranks, or of their hosts.
inline void sort_by_sender(Pieces& pieces) {
  std::sort(pieces.begin(), pieces.end(),
            [](const Piece& a, const Piece& b) { return a.from < b.from; });
}

inline std::shared_ptr<const Recipe> recipe_of(const Pieces& parcels) {
  if (parcels[0].recipe == nullptr) throw Garbled();
  return parcels[0].recipe;
}

inline std::vector<Buffer> take_payloads(Pieces& pieces) {
  std::vector<Buffer> payloads;
  payloads.reserve(pieces.size());
  for (Piece& piece : pieces) payloads.push_back(std::exchange(piece.payload, {}));
  return payloads;
}

class Collector {
 public:
  // With the last piece, returns all of them in the senders' order.
  std::optional<Pieces> add(const Header& header, size_t expected, Piece piece) {
    const auto entry = open_.try_emplace({header.id, header.chunk}).first;
    Pieces& pieces = entry->second;
    if (pieces.empty()) pieces.reserve(expected);
    pieces.push_back(std::move(piece));
    if (pieces.size() < expected) return std::nullopt;
    sort_by_sender(pieces);
    return std::move(open_.extract(entry).mapped());
  }

  // Those that have come so far.
  Pieces take(const Header& header) {
    auto entry = open_.extract({header.id, header.chunk});
    return entry.empty() ? Pieces() : std::move(entry.mapped());
  }

 private:
  ChunkMap<Pieces> open_;
};

}  // namespace bps

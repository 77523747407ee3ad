// Keeps the pieces of each chunk until all of its contributors have sent theirs.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "ps_core/failure.h"

namespace bps {

using ChunkKey = std::pair<uint64_t, uint32_t>;  // An id, and a chunk's number under it.

struct ChunkHash {
  size_t operator()(const ChunkKey& key) const {
    return key.first * 0x9e3779b97f4a7c15 + key.second;
  }
};

template <typename T>
using ChunkMap = std::unordered_map<ChunkKey, T, ChunkHash>;

template <typename Piece>
class Collector {
 public:
  explicit Collector(size_t contributors) : contributors_(contributors) {}

  // With the last piece, returns all of them in the contributors' order.
  std::optional<std::vector<Piece>> add(const ChunkKey& key, size_t contributor, Piece piece) {
    if (contributor >= contributors_) throw Garbled();
    const auto entry = open_.try_emplace(key).first;
    auto& [pieces, count] = entry->second;
    pieces.resize(contributors_);
    pieces[contributor] = std::move(piece);
    if (++count < contributors_) return std::nullopt;
    return std::move(open_.extract(entry).mapped().first);
  }

 private:
  size_t contributors_;
  ChunkMap<std::pair<std::vector<Piece>, size_t>> open_;
};

}  // namespace bps

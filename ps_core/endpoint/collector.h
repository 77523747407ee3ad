// A collector keeps the pieces of each chunk until all participants have sent theirs.
//
// A *piece* is one rank's or one host's contribution to a chunk. A collector and its pieces belong
// to one I/O thread.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "ps_core/packing/zero_runs.h"
#include "ps_core/protocol/header.h"

namespace bps {

struct ChunkKeyHash {
  size_t operator()(const ChunkKey& key) const { return key.flow * 0x9e3779b97f4a7c15 + key.index; }
};

template <typename T>
using ChunkMap = std::unordered_map<ChunkKey, T, ChunkKeyHash>;

struct Piece {
  uint32_t from;       // The sender's endpoint.
  Buffer payload;      // In a copy, an empty payload only says that the sender is ready.
  uint32_t ranks = 1;  // How many ranks' pieces were combined into this one.
  bool wants_result = true;
  double arrived_at = 0;
  std::optional<Runs> present = {};  // Set if the payload lacks the chunk's runs of zeros.
  std::shared_ptr<const ChunkSpec> spec = nullptr;  // Null unless the chunk is encoded.
};
using Pieces = std::vector<Piece>;

// The order of the senders' endpoints is also the order of their ranks, or of their hosts.
inline void sort_by_sender(Pieces& pieces) {
  std::sort(pieces.begin(), pieces.end(),
            [](const Piece& a, const Piece& b) { return a.from < b.from; });
}

// The spec of an encoded chunk. Throws Garbled if the first piece came without one.
inline std::shared_ptr<const ChunkSpec> spec_of(const Pieces& pieces) {
  if (pieces[0].spec == nullptr) throw Garbled();
  return pieces[0].spec;
}

inline std::vector<Buffer> take_payloads(Pieces& pieces) {
  std::vector<Buffer> payloads;
  payloads.reserve(pieces.size());
  for (Piece& piece : pieces) payloads.push_back(std::exchange(piece.payload, {}));
  return payloads;
}

class Collector {
 public:
  // Adds a piece. If it is the last of `expected`, returns all pieces, sorted by sender.
  std::optional<Pieces> add(ChunkKey chunk, size_t expected, Piece piece) {
    const auto entry = incomplete_.try_emplace(chunk).first;
    Pieces& pieces = entry->second;
    if (pieces.empty()) pieces.reserve(expected);
    pieces.push_back(std::move(piece));
    if (pieces.size() < expected) return std::nullopt;
    sort_by_sender(pieces);
    return std::move(incomplete_.extract(entry).mapped());
  }

  // Gives up on a chunk, and returns the pieces that have arrived so far.
  Pieces take(ChunkKey chunk) {
    auto entry = incomplete_.extract(chunk);
    return entry.empty() ? Pieces() : std::move(entry.mapped());
  }

 private:
  ChunkMap<Pieces> incomplete_;
};

}  // namespace bps

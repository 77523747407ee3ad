#include "ps_core/exchange/store.h"

#include <algorithm>

namespace bps {
namespace {

constexpr size_t kStorePieceBytes = size_t{256} << 10;

Buffer piece_of(const Buffer& whole, uint32_t index) {
  const size_t offset = std::min(index * kStorePieceBytes, whole.size());
  return whole.slice(offset, std::min(kStorePieceBytes, whole.size() - offset));
}

bool is_last_piece(const Buffer& whole, uint32_t index) {
  return (index + size_t{1}) * kStorePieceBytes >= whole.size();
}

}  // namespace

void StoreClient::submit(const std::shared_ptr<Operation>& operation) {
  if (const auto loss = losses_.find(operation->server); loss != losses_.end()) {
    throw Failure(loss->second);
  }
  const Site& server = context_.topology.sites()[context_.topology.hosts() + operation->server];
  const uint32_t endpoint = server.owner(context_.self - context_.site.first_endpoint);
  StorePiece piece{operation->sequence, operation->key};
  const TensorLease& tensors =
      unanswered_.try_emplace(piece.request_id, context_.operation_table, operation).first->second;
  if (operation->signature.kind == Kind::kGet) {
    return context_.mesh.send(endpoint, piece.header(Message::kGet));
  }
  for (; !piece.is_last; ++piece.index) {
    piece.is_last = is_last_piece(tensors.input(), piece.index);
    context_.mesh.send(endpoint, piece.header(Message::kPut),
                       piece_of(tensors.input(), piece.index));
  }
}

void StoreClient::on_server_lost(const ServerChange& change) {
  const uint32_t server = change.roster_index - context_.topology.ranks();
  const Failure loss(Cause::kPeerLost,
                     change.server.name() + " is lost, and with it the values that it stored.");
  losses_.emplace(server, loss);
  for (const auto& [sequence, tensors] : unanswered_) {
    if (tensors.operation().server == server) throw Failure(loss);
  }
}

Buffer StoreClient::output_for(const Header& header) const {
  const StorePiece piece = StorePiece::of(header);
  const auto found = unanswered_.find(piece.request_id);
  if (found == unanswered_.end() || found->second.operation().signature.kind != Kind::kGet) {
    return {};
  }
  return piece_of(found->second.output(), piece.index);
}

void StoreClient::on_reply(const Header& header, const Buffer& payload) {
  const StorePiece piece = StorePiece::of(header);
  const auto found = unanswered_.find(piece.request_id);
  if (found == unanswered_.end()) throw Garbled();
  TensorLease& tensors = found->second;
  if (header.message != Message::kStored) {
    const Buffer output = output_for(header);
    if (header.message == Message::kNoValue || output.size() != payload.size() ||
        piece.is_last != is_last_piece(tensors.output(), piece.index)) {
      throw Failure(Cause::kUsage, "Server " + std::to_string(tensors.operation().server) +
                                       " has no value of that size for key " +
                                       std::to_string(piece.key) + ".");
    }
    if (output.data() != payload.data() && !payload.empty()) {
      std::memcpy(output.data(), payload.data(), payload.size());
    }
  }
  if (!piece.is_last) return;
  tensors.finish();
  unanswered_.erase(found);
}

void StoreServer::on_put(uint32_t from, const Header& header, Buffer payload) {
  const StorePiece piece = StorePiece::of(header);
  std::vector<Buffer>& pieces = values_[piece.key];
  if (piece.index > pieces.size()) throw Garbled();
  if (piece.index == pieces.size() || piece.is_last) pieces.resize(piece.index + 1);
  pieces[piece.index] = std::move(payload);
  if (piece.is_last) context_.mesh.send(from, header.as(Message::kStored));
}

void StoreServer::on_get(uint32_t from, const Header& header) {
  StorePiece piece = StorePiece::of(header);
  const auto found = values_.find(piece.key);
  if (found == values_.end()) return context_.mesh.send(from, header.as(Message::kNoValue));
  const std::vector<Buffer>& pieces = found->second;
  for (piece.index = 0; piece.index < pieces.size(); ++piece.index) {
    piece.is_last = piece.index + 1 == pieces.size();
    context_.mesh.send(from, piece.header(Message::kValue), pieces[piece.index]);
  }
}

}  // namespace bps

#include "ps_core/data/store.h"

#include <algorithm>

namespace bps {
namespace {

constexpr size_t kPiece = size_t{256} << 10;
constexpr uint8_t kLast = 1;  // A header's detail.

Buffer piece_of(const Buffer& whole, uint32_t index) {
  const size_t offset = std::min(index * kPiece, whole.size());
  return whole.slice(offset, std::min(kPiece, whole.size() - offset));
}

bool is_last_piece(const Buffer& whole, uint32_t index) {
  return (index + size_t{1}) * kPiece >= whole.size();
}

}  // namespace

void StoreClient::submit(const std::shared_ptr<Operation>& operation) {
  if (const auto loss = losses_.find(operation->server); loss != losses_.end()) {
    throw Failure(loss->second);
  }
  const Site& server = post_.topology.sites()[post_.topology.hosts() + operation->server];
  const uint32_t endpoint = server.owner(post_.self - post_.site.first_endpoint);
  const bool get = operation->signature.kind == Kind::kGet;
  Header header{get ? Message::kGet : Message::kPut};
  header.id = operation->sequence;
  header.extra = operation->key;
  const TensorLease& tensors = open_.try_emplace(header.id, post_.ledger, operation).first->second;
  if (get) return post_.mesh.send(endpoint, header);
  for (; header.detail != kLast; ++header.chunk) {
    if (is_last_piece(tensors.input(), header.chunk)) header.detail = kLast;
    post_.mesh.send(endpoint, header, piece_of(tensors.input(), header.chunk));
  }
}

void StoreClient::on_server_lost(const ServerChange& change) {
  const uint32_t server = change.seat - post_.topology.ranks();
  const Failure loss(Cause::kPeerLost,
                     change.server.name() + " is lost, and with it the values that it stored.");
  losses_.emplace(server, loss);
  for (const auto& [sequence, tensors] : open_) {
    if (tensors.operation().server == server) throw Failure(loss);
  }
}

Buffer StoreClient::output_for(const Header& header) const {
  const auto found = open_.find(header.id);
  if (found == open_.end() || found->second.operation().signature.kind != Kind::kGet) return {};
  return piece_of(found->second.output(), header.chunk);
}

void StoreClient::on_reply(const Header& header, const Buffer& payload) {
  const auto found = open_.find(header.id);
  if (found == open_.end()) throw Garbled();
  TensorLease& tensors = found->second;
  if (header.message != Message::kStored) {
    const Buffer output = output_for(header);
    if (header.message == Message::kNoValue || output.size() != payload.size() ||
        (header.detail == kLast) != is_last_piece(tensors.output(), header.chunk)) {
      throw Failure(Cause::kUsage, "Server " + std::to_string(tensors.operation().server) +
                                       " has no value of that size for key " +
                                       std::to_string(header.extra) + ".");
    }
    if (output.data() != payload.data() && !payload.empty()) {
      std::memcpy(output.data(), payload.data(), payload.size());
    }
  }
  if (header.detail != kLast) return;
  tensors.finish();
  open_.erase(found);
}

void StoreServer::on_put(uint32_t from, const Header& header, Buffer payload) {
  std::vector<Buffer>& pieces = values_[header.extra];
  if (header.chunk > pieces.size()) throw Garbled();
  if (header.chunk == pieces.size() || header.detail == kLast) pieces.resize(header.chunk + 1);
  pieces[header.chunk] = std::move(payload);
  if (header.detail == kLast) post_.mesh.send(from, header.as(Message::kStored));
}

void StoreServer::on_get(uint32_t from, const Header& header) {
  const auto found = values_.find(header.extra);
  if (found == values_.end()) return post_.mesh.send(from, header.as(Message::kNoValue));
  Header reply = header.as(Message::kValue);
  for (reply.chunk = 0; reply.chunk < found->second.size(); ++reply.chunk) {
    reply.detail = reply.chunk + 1 == found->second.size() ? kLast : 0;
    post_.mesh.send(from, reply, found->second[reply.chunk]);
  }
}

}  // namespace bps

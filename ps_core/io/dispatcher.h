// A dispatcher holds the parts of one endpoint, and hands each task and each message to the part
// that it is for. It first checks what a peer could have got wrong in any message.
//
// Each I/O thread owns one dispatcher.
#pragma once

#include "ps_core/exchange/aggregator.h"
#include "ps_core/exchange/relay.h"
#include "ps_core/exchange/transfers.h"
#include "ps_core/io/task.h"
#include "ps_core/match/match_client.h"
#include "ps_core/match/matcher.h"

namespace bps {

class Dispatcher final : public Mesh::Handler {
 public:
  Dispatcher(EndpointContext& context, IoThreadOwner& owner);

  void on_task(IoTask task);
  // Sends as many chunks as the window allows. Call it after each batch of tasks and messages.
  void pump() { transfers_.pump(); }

  Buffer destination(uint32_t from, const Header& header) override;
  void on_message(uint32_t from, const Header& header, Buffer payload) override;
  void on_connected() override { owner_.on_io_thread_connected(); }
  void on_broken(const BrokenLink& link) override { owner_.on_broken_link(link); }

 private:
  void change_server(const ServerChange& change);
  void on_chunk_spec(uint32_t from, Buffer payload);
  Piece piece_from(uint32_t from, const Header& header, Buffer payload);

  EndpointContext& context_;
  IoThreadOwner& owner_;
  // By sender: the spec of the encoded piece that it sends next.
  std::unordered_map<uint32_t, std::shared_ptr<const ChunkSpec>> specs_;
  Pacer pacer_;
  Balancer balancer_;
  MatchClient match_client_;
  Matcher matcher_;
  Transfers transfers_;
  Relay relay_;
  Aggregator aggregator_;
};

}  // namespace bps

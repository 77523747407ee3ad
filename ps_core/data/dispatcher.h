// Hands each task and each message to the part of the endpoint that it is for.
#pragma once

#include "ps_core/data/aggregator.h"
#include "ps_core/data/bidder.h"
#include "ps_core/data/lane.h"
#include "ps_core/data/matcher.h"
#include "ps_core/data/relay.h"
#include "ps_core/data/store.h"
#include "ps_core/data/transfers.h"

namespace bps {

class Dispatcher final : public Mesh::Handler {
 public:
  Dispatcher(Post& post, Lane::Owner& owner);

  void begin(Lane::Task task);
  void pump() { transfers_.pump(); }

  Buffer destination(uint32_t from, const Header& header) override;
  void on_message(uint32_t from, const Header& header, Buffer payload) override;
  void on_connected() override { owner_.on_lane_connected(); }
  void on_broken(const BrokenLink& link) override { owner_.on_broken_link(link); }

 private:
  void change_server(const ServerChange& change);
  void on_recipe(uint32_t from, Buffer payload);
  Piece piece_from(uint32_t from, const Header& header, Buffer payload);

  Post& post_;
  Lane::Owner& owner_;
  std::unordered_map<uint32_t, std::shared_ptr<const Recipe>> recipes_;  // By sender.
  Pacer pacer_;
  Balancer balancer_;
  Bidder bidder_;
  Matcher matcher_;
  Transfers transfers_;
  Relay relay_;
  Aggregator aggregator_;
  StoreClient store_client_;
  StoreServer store_server_;
};

}  // namespace bps

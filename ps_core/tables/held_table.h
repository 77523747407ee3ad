// One table on one holder, and what each request does to it. A holder's thread owns it.
//
// It has every shard, and those that it is sent nothing for stay empty. A request that needs a step
// which has yet to be applied is *parked* until then.
#pragma once

#include <functional>
#include <list>

#include "ps_core/tables/ballots.h"
#include "ps_core/tables/memory_budget.h"
#include "ps_core/tables/shard.h"
#include "ps_core/telemetry/traffic.h"
#include "transports/wire.h"

namespace bps {

struct ReceivedRequest {
  std::shared_ptr<Link> link;  // Its tag is the rank.
  RequestHeader header;
  Buffer payload;
  bool is_remote = false;  // Whether the link goes through the network.
};

// What the tables of one holder share.
struct HolderContext {
  Pool& pool;
  MemoryBudget& budget;
  TableTraffic& traffic;
  MergedGradient merged = {};

  void reply(const ReceivedRequest& request, Buffer payload = {},
             Refusal refusal = Refusal::kNone) const {
    if (request.is_remote) TableTraffic::count(traffic.sent, payload.size());
    request.link->send(to_label(ReplyHeader{request.header.id, refusal, budget.room()}),
                       std::move(payload));
  }
};

class HeldTable {
 public:
  HeldTable(TableSpec spec, HolderContext& context);
  HeldTable(const HeldTable&) = delete;
  HeldTable& operator=(const HeldTable&) = delete;
  ~HeldTable() { context_.budget.forget(this); }

  const TableSpec& spec() const { return spec_; }
  void on_request(ReceivedRequest request);  // May throw Garbled.
  // Drops the offers, votes and parked requests of a generation that has ended.
  void forget_ranks();

 private:
  struct Parked {
    ReceivedRequest request;
    ShardSet shards;
  };

  ShardSet check(const ReceivedRequest& request) const;
  bool has_reached(const ShardSet& shards, uint32_t step) const;
  void on_vote(const ReceivedRequest& request, const ShardSet& shards);
  void take_steps(const ShardSet& shards);
  void serve_parked();
  void serve(const ReceivedRequest& request, const ShardSet& shards);
  template <typename Action>
  void for_each_id(const ReceivedRequest& request, Action action);
  Buffer pull(const ReceivedRequest& request, uint32_t known_steps);
  void write(const ReceivedRequest& request);
  Buffer answer(const ReceivedRequest& request, const ShardSet& shards);
  Refusal change(const ReceivedRequest& request, const ShardSet& shards);
  size_t growth_of(const ReceivedRequest& request);
  void note_memory();

  const TableSpec spec_;
  HolderContext& context_;
  std::vector<Shard> shards_;
  Ballots ballots_;
  std::list<Parked> parked_;
};

}  // namespace bps

// A rank's side of matching: makes an offer for each operation, and acts on the answer.
#pragma once

#include <functional>

#include "ps_core/data/layout.h"
#include "ps_core/data/offer.h"
#include "ps_core/data/pacer.h"
#include "ps_core/data/post.h"

namespace bps {

uint32_t stripe_of(const Topology& topology, const Operation& operation);

class Bidder {
 public:
  using Planned = std::function<void(const std::shared_ptr<Operation>&, Plan)>;

  Bidder(Post& post, const Pacer& pacer, Planned planned)
      : post_(post), pacer_(pacer), planned_(std::move(planned)) {}

  void submit(std::shared_ptr<Operation> operation);
  void withdraw(const Operation& operation);  // In vain, if it is matched first.
  void join();  // The whole job's operations no longer wait for this rank, until all have joined.
  void on_answer(const Header& header, Buffer payload);

 private:
  struct Submitted {
    std::shared_ptr<Operation> operation;
    uint64_t joins;
    size_t eager_bytes;
  };

  bool may_be_eager(const Operation& operation) const;
  Header header_for(const Operation& operation) const;
  static void take_result(Operation& operation, Buffer payload);
  Plan read_plan(Buffer payload) const;

  Post& post_;
  const Pacer& pacer_;
  Planned planned_;
  std::unordered_map<uint64_t, Submitted> submitted_;  // By sequence.
  size_t eager_bytes_ = 0;
  uint64_t joins_ = 0;
};

}  // namespace bps

// What a host keeps so that the job can outlive a spare server.
//
// A server may die when only some hosts have a chunk's result, and those have overwritten their
// input with it. So each host keeps the result until the server says that all have it. After a loss
// the hosts send a substitute the results that they keep, and the pieces that still lack one. It
// answers with the result if anybody has that, and else has every piece, and sums them.
//
// Pushes and results carry the counts that this takes, so it costs no message and no wait.
#pragma once

#include <deque>
#include <set>
#include <unordered_map>

#include "ps_core/data/header.h"

namespace bps {

class Custody {
 public:
  struct Result {
    Header header;
    Buffer payload;
    uint32_t substitute;
  };

  // Servers are given by their endpoints.
  uint32_t tally(uint32_t server) { return accounts_[server].received; }

  void keep(uint32_t server, Result result) {
    Account& account = accounts_[server];
    const uint32_t unsettled = ++account.received - result.header.tally;
    account.results.push_back(std::move(result));
    if (unsettled > account.results.size()) throw Garbled();
    while (account.results.size() > unsettled) account.results.pop_front();
  }

  // Asynchronous weights are the one thing that no host can rebuild.
  void note_access(uint32_t server, const Recipe& recipe) {
    if (recipe.service == Service::kDrop) accounts_[server].weights.erase(recipe.slot);
    if (recipe.service == Service::kSeed || recipe.service == Service::kAdd) {
      accounts_[server].weights.insert(recipe.slot);
    }
  }
  bool holds_weights(uint32_t server) { return !accounts_[server].weights.empty(); }

  // Its replacement counts from zero.
  std::deque<Result> release(uint32_t server) {
    return std::exchange(accounts_[server], {}).results;
  }

 private:
  struct Account {
    uint32_t received = 0;  // It wraps around.
    std::deque<Result> results;
    std::set<Slot> weights;
  };

  std::unordered_map<uint32_t, Account> accounts_;
};

}  // namespace bps

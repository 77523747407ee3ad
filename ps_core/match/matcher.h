// A matcher brings together the ranks' match requests for one name, and checks that they agree.
//
// A name hashes to a stripe, and to a *home host* among its group's hosts. Matching has two levels,
// and the matcher of every endpoint on a worker host works on both:
//
// 1. On each host, the owner of the stripe merges the requests of that host's ranks. It forwards
//    the merged request to the home host, unless the group has no other host.
// 2. On the home host, the owner of the stripe merges the hosts' requests. It answers as soon as
//    the last one arrives, and each host passes the answer on to its ranks.
//
// The answer is the result if all requests were eager, a refusal if the ranks disagree, and
// otherwise a plan for the tensor's chunks.
//
// A rank that has called join() sends no requests, and counts as absent. Withdrawals and news of a
// join() travel on the same links as requests, so they never overtake a request.
//
// Each I/O thread owns one matcher.
#pragma once

#include "ps_core/endpoint/context.h"
#include "ps_core/protocol/match_request.h"
#include "ps_core/schedule/balancer.h"
#include "ps_core/schedule/layout.h"

namespace bps {

class Matcher {
 public:
  Matcher(EndpointContext& context, const Pacer& pacer, const Balancer& balancer)
      : context_(context), pacer_(pacer), balancer_(balancer) {}

  // Messages from the ranks of this host.
  void on_request(uint32_t from, const Header& header, Buffer payload);
  void on_withdrawal(uint32_t from, const Header& header, Buffer payload);
  void on_joined(uint32_t from, const Header& header);

  // Messages from the hosts, to this endpoint as the home.
  void on_host_request(uint32_t from, const Header& header, Buffer payload);
  void on_host_withdrawal(uint32_t from, const Header& header, Buffer payload);
  void on_host_joined(uint32_t from, const Header& header);

  // The home host's answer to a request that this endpoint forwarded.
  void on_host_answer(const Header& header, const Buffer& payload);

 private:
  // A rank on the first level, or a host on the second, with its request.
  struct Participant {
    uint32_t from;
    Header header;
    MatchRequest request;
    Buffer data;  // The tensor of an eager request.
    bool is_withdrawing = false;

    uint64_t request_id() const { return RequestId::of(header).value; }
  };
  using PendingMatch = std::vector<Participant>;  // In the order of arrival.
  using PendingMatches = std::unordered_map<MatchKey, PendingMatch, MatchKeyHash>;

  struct Level {
    PendingMatches pending;
    std::unordered_map<uint32_t, uint64_t> joins;  // Each sender's count of join() calls.
    uint64_t max_joins = 0;                        // The highest of those counts,
    size_t senders_at_max_joins = 0;               // and how many senders have it.
  };

  bool is_of_ranks(const Level& level) const { return &level == &on_host_; }
  PendingMatches::iterator add_participant(Level& level, uint32_t from, const Header& header,
                                           Buffer payload) const;
  // Answers a request as withdrawn. Returns false if the request is no longer pending.
  bool remove_participant(Level& level, const MatchKey& key, uint32_t from, uint64_t request_id);
  void note_join(Level& level, uint32_t from, uint64_t joins);

  void finish_if_complete(Level& level, PendingMatches::iterator entry);
  std::optional<MatchRequest> merge_if_complete(const Level& level,
                                                const PendingMatch& match) const;
  // Whether all missing senders have called join(). If so, `absent` lists their ranks afterwards.
  bool all_missing_have_joined(const Level& level, const PendingMatch& match,
                               std::vector<int32_t>& absent) const;
  Buffer combine_eager_data(const Level& level, const PendingMatch& match,
                            const MatchRequest& merged);

  void forward(PendingMatch match, const MatchRequest& merged, const Buffer& partial_result);
  void answer_all(const Level& level, const PendingMatch& match, const MatchRequest& merged,
                  const Buffer& result);
  void answer(const Level& level, const Participant& participant, MatchOutcome outcome,
              Buffer payload = {});
  Plan make_plan(const PendingMatch& match, const MatchRequest& merged);

  EndpointContext& context_;
  const Pacer& pacer_;
  const Balancer& balancer_;

  Level on_host_;  // The first level: this host's ranks.
  Level at_home_;  // The second level: the hosts.
  // The matches that wait for their home host's answer, by the id of the forwarded request.
  std::unordered_map<uint64_t, PendingMatch> forwarded_;
  uint64_t next_request_id_ = 0;
  uint64_t host_joins_ = 0;  // How many join() calls all ranks of this host have made.
  uint64_t plans_made_ = 0;
};

}  // namespace bps

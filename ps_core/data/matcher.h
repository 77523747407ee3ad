// Brings the ranks' offers for one name together, and checks that they agree.
//
// A name hashes to a stripe and to a home among its group's hosts. Offers are merged on each host
// and then at the home, which answers as soon as the last one is there: with the result if the
// tensor was small enough to come along, else with a plan for its chunks, or with the disagreement.
//
// Withdrawals and word of a join() take the same links as offers, so they never overtake one.
#pragma once

#include "ps_core/data/balancer.h"
#include "ps_core/data/layout.h"
#include "ps_core/data/offer.h"
#include "ps_core/data/post.h"

namespace bps {

class Matcher {
 public:
  Matcher(Post& post, const Pacer& pacer, const Balancer& balancer)
      : post_(post), pacer_(pacer), balancer_(balancer) {}

  void on_offer(uint32_t from, const Header& header, Buffer payload);
  void on_withdrawal(uint32_t from, const Header& header, Buffer payload);
  void on_joined(uint32_t from, const Header& header);
  void on_host_offer(uint32_t from, const Header& header, Buffer payload);
  void on_host_withdrawal(uint32_t from, const Header& header, Buffer payload);
  void on_host_joined(uint32_t from, const Header& header);
  void on_host_answer(const Header& header, const Buffer& payload);

 private:
  struct Guest {
    uint32_t from;
    Header header;
    Offer offer;
    Buffer data;
    bool leaving = false;
  };
  using Meeting = std::vector<Guest>;  // In the order of arrival.
  using Meetings = std::unordered_map<Topic, Meeting, TopicHash>;

  // The ranks of this host, or the hosts.
  struct Level {
    Meetings open;
    std::unordered_map<uint32_t, uint64_t> joins;  // By the endpoint that offers would come from.
    uint64_t most_joins = 0;
    size_t with_most_joins = 0;
  };

  Meetings::iterator attend(Level& level, uint32_t from, const Header& header,
                            Buffer payload) const;
  bool leave(Level& level, const Topic& topic, uint32_t from, uint64_t token, Message answer);
  std::optional<Offer> merged(const Level& level, const Meeting& meeting) const;
  bool find_absent(const Level& level, const Meeting& meeting, std::vector<int32_t>& absent) const;
  Buffer combine(const Level& level, const Meeting& meeting, const Offer& offer);
  void close_if_complete(Level& level, Meetings::iterator entry);
  void note_join(Level& level, uint32_t from, uint64_t joins);
  void forward(Meeting meeting, const Offer& offer, const Buffer& partial);
  void answer(const Meeting& meeting, Message message, const Offer& offer, const Buffer& result);
  void tell(const Guest& guest, Message message, Verdict verdict, Buffer payload = {});
  Plan make_plan(const Meeting& meeting, const Offer& offer);

  Post& post_;
  const Pacer& pacer_;
  const Balancer& balancer_;

  Level on_host_;
  Level at_home_;
  std::unordered_map<uint64_t, Meeting> forwarded_;  // By token.
  uint64_t next_token_ = 0;
  uint64_t joins_of_host_ = 0;
  uint64_t plans_ = 0;
};

}  // namespace bps

// Brings the ranks' submissions of one name together, and checks that they agree.
//
// A name hashes to a stripe and to a home among the hosts. Offers are merged on each host and then
// at the home, which answers as soon as the last one is there: with the result if the tensor was
// small enough to come along, else with a plan for its chunks, or with the disagreement.
#pragma once

#include <functional>

#include "ps_core/data/balancer.h"
#include "ps_core/data/layout.h"
#include "ps_core/data/post.h"

namespace bps {

uint32_t stripe_of(const Topology& topology, const std::string& name);

class Matcher {
 public:
  using Planned = std::function<void(const std::shared_ptr<Operation>&, const Plan&)>;

  Matcher(Post& post, const Pacer& pacer, const Balancer& balancer, Planned planned)
      : post_(post), pacer_(pacer), balancer_(balancer), planned_(std::move(planned)) {}

  void submit(std::shared_ptr<Operation> operation);

  void on_offer(uint32_t from, const Header& header, Buffer payload);
  void on_host_offer(uint32_t from, const Header& header, Buffer payload);
  void on_host_answer(const Header& header, const Buffer& payload);
  void on_answer(const Header& header, Buffer payload);

 private:
  enum Verdict : uint8_t { kResult, kPlan, kMismatch };

  // The tensor's bytes follow these fields if it is eager.
  struct Offer {
    std::string name;
    int64_t priority = 0;
    uint64_t sequence = 0;
    bool eager = true;
    std::vector<Opinion> opinions;

    template <typename Self>
    static auto fields(Self& self) {
      return std::tie(self.name, self.priority, self.sequence, self.eager, self.opinions);
    }
  };

  struct Asker {
    uint32_t endpoint;
    uint64_t token;
  };

  struct Meeting {
    Offer merged;
    std::vector<Buffer> pieces;  // By contributor.
    std::vector<Asker> askers;
  };
  using Meetings = std::unordered_map<std::string, Meeting>;

  struct Submitted {
    std::shared_ptr<Operation> operation;
    size_t eager_bytes;
  };

  static std::optional<Meeting> attend(Meetings& meetings, size_t contributors, size_t contributor,
                                       const Asker& asker, Buffer payload);
  void answer(const Meeting& meeting, Message message, const Buffer& result);
  void tell(const std::vector<Asker>& askers, Header header, const Buffer& payload);
  Plan make_plan(const Offer& offer);

  Post& post_;
  const Pacer& pacer_;
  const Balancer& balancer_;
  Planned planned_;

  std::unordered_map<uint64_t, Submitted> submitted_;  // By sequence.
  size_t eager_bytes_ = 0;
  Meetings on_host_;
  std::unordered_map<uint64_t, std::vector<Asker>> forwarded_;  // By token.
  uint64_t next_token_ = 0;
  Meetings at_home_;
  uint64_t plans_ = 0;
};

}  // namespace bps

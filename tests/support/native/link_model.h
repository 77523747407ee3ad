// A queueing model of a job's links, which drives the real pacer, balancer and layout. No real time
// passes.
//
// All worker hosts behave alike, so the model follows one. A chunk waits for room in the window,
// for the host's link, for its spare's link if it has one, and for the worker's processor.
#pragma once

#include <map>
#include <random>

#include "ps_core/schedule/balancer.h"
#include "ps_core/schedule/layout.h"

namespace bps::test {

// Something that stands still for the first `seconds` of each `period`.
struct Pauses {
  double seconds = 0;
  double period = 1;

  // The first moment from `time` on at which it runs.
  double skip(double time) const;
};

struct ModelSpare {
  double mbit = 0;
  double distance = 0;  // Added to the round trip, in seconds.
  Pauses pauses = {};
};

class LinkModel {
 public:
  enum class Queueing {
    kInOrder,  // A host's link has one queue.
    kFair,     // It gives each connection the same rate, as fq_codel and RDMA devices do.
  };

  // Each step sums `tensors` tensors, and each of them is planned by a balancer of its own.
  LinkModel(size_t hosts, const std::vector<double>& spare_mbits, Queueing queueing,
            size_t tensors = 1);

  // Runs a step, and returns its seconds.
  double step();
  // Runs some steps, and returns the seconds of the slowest.
  double slowest_of(int steps);
  // The seconds of a step if only the hosts' links limit it, and the spares are worth `k` of those.
  double ideal(double k) const;
  // The lowest speed that a spare would now be planned with, from 0 to 1.
  double speed_of(size_t spare) const;
  void set_present(size_t spare, bool present);

  double step_bytes = 32 << 20;
  std::vector<double> sizes_on_link;  // Of each tensor after coding, as a fraction of its size.
  double host_mbit = 500;
  double processor_mbit = 1e5;  // How fast a worker can take results in.
  Pauses worker_pauses;
  Pauses network_pauses;
  std::vector<ModelSpare> spares;

 private:
  struct Sent {
    Chunk chunk;
    uint8_t speed;
    double link_bytes;
    double at = 0;
  };

  std::vector<Sent> plan_step();
  void send(Sent sent);
  void cross_host_link();
  double next_delivery_at() const;
  void deliver(bool backlog);
  double jitter();

  Topology topology_;
  Queueing queueing_;
  Pacer pacer_;
  std::vector<Balancer> balancers_;
  std::mt19937 random_{1};

  double time_ = 0;
  double last_delivery_at_ = 0;
  size_t round_bytes_ = 0;
  size_t bytes_in_flight_ = 0;
  std::multimap<double, Sent> host_queue_;  // By their turn.
  std::multimap<double, Sent> results_;     // By the time of their arrival.
  double turn_ = 0;                         // Of the chunk that last crossed the host's link.
  std::vector<double> last_turn_;           // By site.
  double host_free_at_ = 0;
  std::vector<double> spare_free_at_;
};

}  // namespace bps::test

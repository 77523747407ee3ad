// Finds spare servers whose links are slower than the workers', and takes work off them.
//
// The shares load every link alike, so the traffic itself cannot tell whose link is the limit.
// The balancer therefore leaves the spares out once, which shows what the workers' links carry.
// Whenever they later carry clearly less, the spares whose results come late are the cause, and
// what each of them carried then is its capacity.
#pragma once

#include <vector>

#include "ps_core/data/pacer.h"

namespace bps {

class Balancer {
 public:
  // The lane that is `vocal` tells the user of its findings.
  Balancer(const Topology& topology, bool vocal);

  void record(const Delivery& delivery, double time);  // Of sums only.
  std::vector<uint8_t> speeds(double time) const;      // For a Plan.

 private:
  struct Traffic {
    double bytes = 0;
    double byte_seconds = 0;
    double latency() const { return bytes > 0 ? byte_seconds / bytes : 0; }
  };
  struct Limit {
    double capacity = 0;
    double until = 0;  // Then the spare gets another chance.
  };

  void judge(double time);
  void blame(double time, const Traffic& on_hosts, bool worse_than_alone);
  uint8_t speed(size_t site, double time) const;

  const Topology& topology_;
  bool vocal_;
  bool has_spares_ = false;
  std::vector<Traffic> traffic_;  // This epoch's, by site.
  double seconds_ = 0;

  double host_capacity_ = 0;  // Bytes each second through this lane. Zero until measured.
  double measured_at_ = 0;
  bool measuring_ = false;
  double measuring_seconds_ = 0;
  int slow_epochs_ = 0;
  double slow_seconds_ = 0;
  std::vector<Limit> limits_;
};

}  // namespace bps

// Finds spare servers whose links are slower than the workers', and takes work off them.
//
// The shares load every link alike, so the traffic itself cannot tell whose link is the limit.
// The balancer therefore leaves the spares out once, which shows what the workers' links carry.
// Whenever they later carry clearly less, the spares whose chunks are longest on the way are the
// cause, and what each of them carried then is its capacity.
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
  // A spare that is not there gets no share. One that comes starts with a clean record.
  void set_present(uint32_t site, bool present);

 private:
  struct Traffic {
    double bytes = 0;
    double byte_seconds = 0;
    void add(const Traffic& other) {
      bytes += other.bytes;
      byte_seconds += other.byte_seconds;
    }
    double transit() const { return bytes > 0 ? byte_seconds / bytes : 0; }
  };
  // A stretch of time in which the window was full.
  struct Sample {
    explicit Sample(size_t sites) : by_site(sites) {}
    void add(const Sample& other);
    std::vector<Traffic> by_site;
    Traffic on_hosts;
    double bytes = 0;
    double seconds = 0;
    size_t chunks = 0;
    int epochs = 0;
    // A run of chunks that the hosts served proves nothing: a slow spare may have held the window.
    bool without_spares = true;
  };
  struct Limit {
    double capacity = 0;
    double until = 0;  // Then the spare gets another chance.
    int verdicts = 0;
    bool absent = false;
  };

  double load_on_hosts(const Sample& sample) const;
  double load_on_spare(const Sample& sample, size_t site) const;
  bool worse_than_alone(const Sample& sample) const;
  void follow_break(const Delivery& delivery, double time);
  void learn_capacity(const Sample& sample, double time);
  void judge(double time);
  void acquit(double time);
  void blame(double time);
  void clear(Sample& sample) const { sample = Sample(limits_.size()); }
  uint8_t speed(size_t site, double time) const;

  const Topology& topology_;
  bool vocal_;
  bool has_spares_ = false;
  Sample epoch_;
  Sample break_{0};  // While it is measuring: what has come since the last plan with a spare.
  Sample suspect_;   // The epochs since the last good one, or the last verdict.
  double slow_seconds_ = 0;

  double host_capacity_ = 0;  // Bytes each second through this lane. Zero until measured.
  double measured_at_ = 0;
  bool measuring_ = false;
  std::vector<Limit> limits_;
};

}  // namespace bps

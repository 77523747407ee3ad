// The balancer finds spare servers whose links are slower than the workers', and gives them a
// smaller share of each sum. It acts on the readings of a LinkMeter:
//
// 1. Suspect. A spare is a suspect if it is late against the other sites, unless it is known to
//    keep up with the hosts' links, or has lately carried more than it does now.
// 2. Try. A healthy spare can be late too. It may be far away, or a worker's full link may serve
//    its connections in turn, so that the largest chunks queue. So a *trial* takes a quarter of the
//    suspect's share. If the hosts' links then carry more and it is still late, the rest goes too.
// 3. Judge. If the hosts' links carry no more than before, the spare gets its share back. Otherwise
//    it is *throttled*: its speed is what it carried, divided by what they carry.
// 4. Raise. After a term, a throttled spare's speed rises in small steps, until it is late again.
//
// The balancer's clock runs only while the window is full. Each I/O thread owns one balancer, and
// that one decides for the plans that the thread makes. It learns from the chunks of all plans.
#pragma once

#include <optional>
#include <vector>

#include "ps_core/schedule/link_meter.h"

namespace bps {

class Balancer {
 public:
  // A balancer that `logs` tells the user when it throttles a spare. One in a job is enough.
  Balancer(const Topology& topology, bool logs);

  // Only for chunks of sums that load all links. The bytes are those of the result on the link.
  void record(const Delivery& delivery);
  // The value for Plan::speeds.
  std::vector<uint8_t> speeds() const;
  // An absent spare gets no share. A spare that becomes present starts with its full share.
  void set_present(uint32_t site, bool present);

 private:
  // The time for which a finding stands. A term is twice as long as the last one that ran out.
  struct Term {
    double seconds = 0;
    double ends_at = 0;

    void renew(double time);
  };

  struct Trial {
    SpareReading before;     // At the share that it had, with the best load that it showed since.
    double speed;            // For the plans that are made during the trial.
    double ends_at;          // With no verdict, if no reading has brought one by then.
    bool has_begun = false;  // A reading has shown the smaller share.

    // Whether this load on the hosts' links is more than the spare had kept up with.
    bool has_gained(double host_load) const;
  };

  // The most that a spare has carried lately.
  struct Peak {
    double load = 0;
    double reached_at = 0;

    void note(double new_load, double time);
    // Whether it shows that something other than the spare's link holds this load down.
    bool leaves_room_above(double new_load) const;
  };

  struct Spare {
    bool present = true;
    double speed = 1;  // As a fraction of a worker's link.
    Peak peak;
    bool is_excused = false;  // It was late in the latest reading, but in a dip.
    Term throttled;
    std::optional<Trial> trial;
  };

  void excuse_dips(Reading& reading);
  void review(const Reading& reading);
  void plan_comparison(const Reading& reading);
  bool is_suspect(const SpareReading& seen) const;
  // Returns whether the trial needs further readings.
  bool continue_trial(Trial& trial, const SpareReading& seen, double host_load) const;
  void note_host_load(const Reading& reading);
  void judge(size_t server, const Trial& trial, double host_load);
  void raise(Spare& spare, const SpareReading& seen) const;

  const Topology& topology_;
  bool logs_;
  LinkMeter meter_;
  double clock_ = 0;
  std::vector<Spare> spares_;  // One for each server.

  double host_capacity_ = 0;  // The load on a host's link when no spare holds it back.
  Term measured_;             // Of host_capacity_.
  // Plans multiply the speeds by this. It is below 1 while the hosts are to sum for a comparison.
  double scale_ = 1;
  double compared_at_load_ = 0;
};

}  // namespace bps

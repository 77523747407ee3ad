// Chooses the ports and their GIDs, from a description of the host. It calls no library.
#pragma once

#include "transports/rdma/devices.h"
#include "transports/rdma/rail.h"

namespace bps::verbs {

struct Gid {
  int index;
  rdma::Ip value;
  bool roce_v2;
};

struct Port {
  enum class Type : uint8_t { kInfiniBand, kRoce, kEfa, kIwarp };

  std::string device;
  uint8_t number;
  Type type;
  std::string fault;  // Why it cannot be used, such as "down". Empty if it is active.
  std::vector<Gid> gids;
  double gbit_per_second = 0;

  std::string name() const { return device + ":" + std::to_string(number); }
};

struct Choice {
  Port port;
  Gid gid;

  std::string kind() const;
  std::string network() const;
};

// The rate of a port whose `active_width` and `active_speed` are these, or 0 for an unknown value.
double gbit_per_second(uint8_t width, uint8_t speed);

// Returns at least one port, or throws a std::runtime_error with the cause and the next step. The
// other ports are added to `left_out`, with the reason.
std::vector<Choice> choose_ports(const std::vector<Port>& ports, const rdma::Request& request,
                                 std::vector<std::string>& left_out);

}  // namespace bps::verbs

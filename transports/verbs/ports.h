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

  std::string name() const { return device + ":" + std::to_string(number); }
};

struct Choice {
  Port port;
  Gid gid;

  std::string kind() const;
};

// Returns at least one port, or throws a std::runtime_error with the cause and the next step.
std::vector<Choice> choose_ports(const std::vector<Port>& ports, const rdma::Request& request);

}  // namespace bps::verbs

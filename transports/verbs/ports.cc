#include "transports/verbs/ports.h"

#include <functional>
#include <map>

#include "transports/erase_where.h"

namespace bps::verbs {
namespace {

using rdma::Ip;
using rdma::joined;

std::string states_of(const std::vector<Port>& ports) {
  std::vector<std::string> states;
  states.reserve(ports.size());
  for (const Port& port : ports) {
    states.push_back(port.name() + " is " + (port.fault.empty() ? "active" : port.fault));
  }
  return joined(states);
}

void check_type(const std::vector<Port>& ports) {
  if (ports.empty()) {
    throw std::runtime_error(
        "this host has no RDMA device. Install the card's driver and rdma-core's providers (Debian "
        "and Ubuntu: ibverbs-providers), give a container /dev/infiniband, and check with "
        "ibv_devinfo. To use TCP, unset DMLC_ENABLE_RDMA on every role.");
  }
  const auto connects = [](const Port& port) { return port.type <= Port::Type::kRoce; };
  if (std::any_of(ports.begin(), ports.end(), connects)) return;
  throw std::runtime_error(
      ports[0].device + " is an " + (ports[0].type == Port::Type::kEfa ? "EFA" : "iWARP") +
      " device, which needs libfabric. Set DMLC_ENABLE_RDMA=fabric on every role.");
}

std::vector<Port> usable(const std::vector<Port>& all, const std::string& devices) {
  std::vector<Port> ports = all;
  erase_where(
      ports, [](const Port& port) { return !port.fault.empty() || port.type > Port::Type::kRoce; });
  if (ports.empty()) {
    throw std::runtime_error("no RDMA port is active: " + states_of(all) +
                             ". Check the cable and the interface with `rdma link`. InfiniBand "
                             "also needs a subnet manager, such as opensm.");
  }
  const rdma::DeviceFilter filter(devices);
  std::vector<std::string> names;
  names.reserve(ports.size());
  for (const Port& port : ports) names.push_back(port.name());
  erase_where(ports, [&](const Port& port) { return !filter.admits(port.name()); });
  const std::string unmatched = filter.unmatched(names);
  if (ports.empty() || !unmatched.empty()) {
    throw std::runtime_error("\"" + (unmatched.empty() ? devices : unmatched) +
                             "\" in BYTEPS_RDMA_DEVICES gives no active port: " + states_of(all) +
                             ". Correct it, or unset it.");
  }
  return ports;
}

// Checks that this role's address belongs to an RDMA port. InfiniBand needs no IP address, so a
// host that has such a port always passes.
void check_address(const std::vector<Port>& ports, const Ip& own) {
  std::vector<std::string> owners;
  for (const Port& port : ports) {
    if (port.type == Port::Type::kInfiniBand) return;
    for (const Gid& gid : port.gids) {
      if (gid.value == own) return;
      const std::string owner = gid.value.text() + " (" + port.name() + ")";
      if (!gid.value.is_link_local() && std::count(owners.begin(), owners.end(), owner) == 0) {
        owners.push_back(owner);
      }
    }
  }
  if (!owners.empty()) throw std::runtime_error(rdma::foreign_address_problem(own.text(), owners));
}

std::optional<Gid> best_gid(const Port& port, const Ip& own) {
  const auto rank = [&](const Gid& gid) {
    return std::tuple(!gid.value.is_link_local(), gid.roce_v2, gid.value == own,
                      gid.value.is_v4() == own.is_v4(), -gid.index);
  };
  if (port.gids.empty()) return std::nullopt;
  if (port.type == Port::Type::kInfiniBand) return port.gids[0];
  const Gid best = *std::max_element(port.gids.begin(), port.gids.end(),
                                     [&](const Gid& a, const Gid& b) { return rank(a) < rank(b); });
  return best.value.is_link_local() ? std::nullopt : std::optional(best);
}

Gid gid_at(const Port& port, int index) {
  std::vector<std::string> known;
  for (const Gid& gid : port.gids) {
    if (gid.index == index) return gid;
    known.push_back(std::to_string(gid.index) + " (" + gid.value.text() + ", " +
                    Choice{port, gid}.kind() + ")");
  }
  throw std::runtime_error("BYTEPS_RDMA_GID_INDEX is " + std::to_string(index) + ", and " +
                           port.name() + " has only these: " + joined(known) +
                           ". Unset it to have one chosen.");
}

std::string why_left_out(const Port& port, const std::string& devices) {
  if (!port.fault.empty()) return " is " + port.fault;
  if (port.type > Port::Type::kRoce) return " needs libfabric";
  return rdma::DeviceFilter(devices).admits(port.name()) ? " has no IP address"
                                                         : rdma::kFilteredOut;
}

}  // namespace

double gbit_per_second(uint8_t width, uint8_t speed) {
  std::map<uint8_t, double> lanes{{1, 1}, {2, 4}, {4, 8}, {8, 12}, {16, 2}};
  std::map<uint8_t, double> rates{{1, 2.5}, {2, 5},   {4, 10},  {8, 10},
                                  {16, 14}, {32, 25}, {64, 50}, {128, 100}};
  return lanes[width] * rates[speed];
}

// The first half of an InfiniBand port's GID is its subnet's prefix.
std::string Choice::network() const {
  if (port.type != Port::Type::kInfiniBand) return rdma::subnet_of(gid.value);
  Ip prefix;
  std::copy_n(gid.value.bytes.begin(), prefix.bytes.size() / 2, prefix.bytes.begin());
  return prefix.text();
}

std::string Choice::kind() const {
  if (port.type == Port::Type::kInfiniBand) return "InfiniBand";
  if (!gid.roce_v2) return "RoCE v1";
  return gid.value.is_v4() ? "RoCE v2 on IPv4" : "RoCE v2 on IPv6";
}

std::vector<Choice> choose_ports(const std::vector<Port>& all, const rdma::Request& request,
                                 std::vector<std::string>& left_out) {
  const DeviceOptions& options = request.options;
  const Ip own = Ip::parse(request.address);
  check_type(all);
  const std::vector<Port> ports = usable(all, options.devices);
  if (options.devices.empty()) check_address(ports, own);
  std::vector<Choice> chosen;
  for (const Port& port : ports) {
    const auto gid = options.gid_index < 0 ? best_gid(port, own) : gid_at(port, options.gid_index);
    if (gid) chosen.push_back({port, *gid});
  }
  if (chosen.empty()) {
    throw std::runtime_error("no RoCE port has an IP address, although " + states_of(ports) +
                             ". Give one to the interface that `rdma link` shows for it.");
  }
  for (const Port& port : all) {
    const auto is_it = [&](const Choice& choice) { return choice.port.name() == port.name(); };
    if (std::any_of(chosen.begin(), chosen.end(), is_it)) continue;
    left_out.push_back(port.name() + why_left_out(port, options.devices));
  }
  return chosen;
}

}  // namespace bps::verbs

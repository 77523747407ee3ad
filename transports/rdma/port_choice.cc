#include "transports/rdma/port_choice.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <sstream>

namespace bps::rdma {

std::vector<std::string> remove_slow_ports(std::vector<Offer>& ports) {
  double fastest = 0;
  for (const Offer& port : ports) fastest = std::max(fastest, port.info.gbit_per_second);
  const auto slow = std::stable_partition(ports.begin(), ports.end(), [&](const Offer& port) {
    return port.info.gbit_per_second == 0 || port.info.gbit_per_second == fastest;
  });
  std::vector<std::string> removed;
  for (auto port = slow; port != ports.end(); ++port) {
    std::ostringstream phrase;
    phrase << port->info.name << " has " << port->info.gbit_per_second << " and not " << fastest
           << " Gbit/s";
    removed.push_back(phrase.str());
  }
  ports.erase(slow, ports.end());
  return removed;
}

std::vector<Offer> deal_ports(std::vector<Offer> ports, const DeviceOptions& options) {
  std::map<std::pair<std::string, std::string>, std::vector<Offer*>> networks;
  for (size_t i = 0; i < ports.size(); ++i) {
    RailInfo& info = ports[i].info;
    if (options.separate_rails) info.network = "rail " + std::to_string(i);
    networks[{info.kind, info.network}].push_back(&ports[i]);
  }
  const size_t threads = size_t{options.processes} * options.threads;
  const size_t thread = size_t{options.process} * options.threads + options.thread;
  std::vector<Offer*> own;
  for (auto& [network, members] : networks) {
    std::stable_sort(members.begin(), members.end(), [](const Offer* a, const Offer* b) {
      return a->info.numa_node < b->info.numa_node;
    });
    const size_t groups = std::gcd(members.size(), threads);
    const size_t ports_in_group = members.size() / groups;
    for (size_t i = 0; i < ports_in_group; ++i) {
      own.push_back(members.at(thread * groups / threads * ports_in_group + i));
      own.back()->info.gbit_per_second *=
          static_cast<double>(groups) / static_cast<double>(threads);
    }
  }
  std::sort(own.begin(), own.end());  // Back into the driver's order, by which hosts are cabled.
  std::vector<Offer> dealt;
  for (Offer* port : own) {
    if (dealt.size() < kMaxRails) dealt.push_back(std::move(*port));
  }
  return dealt;
}

}  // namespace bps::rdma

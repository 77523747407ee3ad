// What both drivers need to choose their devices. It is all inline, since the drivers share no
// library.
#pragma once

#include <arpa/inet.h>
#include <fnmatch.h>
#include <ifaddrs.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

namespace bps::rdma {

inline std::string joined(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) text += (text.empty() ? "" : ", ") + item;
  return text;
}

constexpr const char* kFilteredOut = " is not chosen by BYTEPS_RDMA_DEVICES";

// Applies BYTEPS_RDMA_DEVICES, a list of shell patterns with commas between. A pattern that starts
// with ^ excludes. Any thread may use it, since it does not change.
class DeviceFilter {
 public:
  explicit DeviceFilter(const std::string& list) {
    std::istringstream items(list);
    for (std::string item; std::getline(items, item, ',');) {
      item.erase(std::remove(item.begin(), item.end(), ' '), item.end());
      if (item.empty()) continue;
      if (item[0] == '^') {
        unwanted_.push_back(item.substr(1));
      } else {
        wanted_.push_back(item);
      }
    }
  }

  // `name` is "device" or "device:port". The pattern of a device matches all of its ports.
  bool admits(const std::string& name) const {
    const auto fits = [&](const std::string& pattern) { return matches(pattern, name); };
    return (wanted_.empty() || std::any_of(wanted_.begin(), wanted_.end(), fits)) &&
           std::none_of(unwanted_.begin(), unwanted_.end(), fits);
  }

  // Whether the list names the ports to use, and not only those to leave out.
  bool names_ports() const { return !wanted_.empty(); }

  // Returns the first including pattern that matches none of `names`, or "" if there is none.
  std::string unmatched(const std::vector<std::string>& names) const {
    for (const std::string& pattern : wanted_) {
      const auto fits = [&](const std::string& name) { return matches(pattern, name); };
      if (std::none_of(names.begin(), names.end(), fits)) return pattern;
    }
    return "";
  }

 private:
  static bool matches(const std::string& pattern, const std::string& name) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
           fnmatch(pattern.c_str(), name.substr(0, name.rfind(':')).c_str(), 0) == 0;
  }

  std::vector<std::string> wanted_;
  std::vector<std::string> unwanted_;
};

// An IP address as a RoCE GID holds it: IPv4 is mapped into IPv6.
struct Ip {
  std::array<uint8_t, 16> bytes{};

  static Ip from(const sockaddr* address) {
    Ip ip;
    if (address->sa_family == AF_INET6) {
      std::memcpy(ip.bytes.data(), &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr, 16);
    } else if (address->sa_family == AF_INET) {
      ip.bytes[10] = ip.bytes[11] = 0xff;
      std::memcpy(&ip.bytes[12], &reinterpret_cast<const sockaddr_in*>(address)->sin_addr, 4);
    }
    return ip;
  }
  static Ip parse(const std::string& text) {
    const std::string as_ipv6 = text.find(':') == std::string::npos ? "::ffff:" + text : text;
    Ip ip;
    inet_pton(AF_INET6, as_ipv6.c_str(), ip.bytes.data());
    return ip;
  }

  bool operator==(const Ip& other) const { return bytes == other.bytes; }
  bool is_v4() const { return std::memcmp(bytes.data(), "\0\0\0\0\0\0\0\0\0\0\xff\xff", 12) == 0; }
  bool is_link_local() const { return bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80; }
  std::string text() const {
    std::array<char, INET6_ADDRSTRLEN> text{};
    inet_ntop(is_v4() ? AF_INET : AF_INET6, &bytes[is_v4() ? 12 : 0], text.data(), text.size());
    return text.data();
  }
};

// Returns the subnet of one of this host's addresses, or "" for any other address.
inline std::string subnet_of(Ip ip) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return "";
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_netmask == nullptr) continue;
    if (!(Ip::from(entry->ifa_addr) == ip)) continue;
    const Ip mask = Ip::from(entry->ifa_netmask);
    for (size_t i = 0; i < ip.bytes.size(); ++i) ip.bytes[i] &= mask.bytes[i];
    return ip.text();
  }
  return "";
}

// `device` is a device's folder in sysfs. Returns -1 if the node is unknown.
inline int numa_node_of(const std::string& device) {
  int node = -1;
  std::ifstream(device + "/numa_node") >> node;
  return node;
}

inline std::string foreign_address_problem(const std::string& address,
                                           const std::vector<std::string>& owners) {
  return "this role's address, " + address +
         ", belongs to no RDMA port. These do: " + joined(owners) +
         ". Set DMLC_NODE_HOST or DMLC_INTERFACE to one of them, or keep the address and name the "
         "ports in BYTEPS_RDMA_DEVICES.";
}

}  // namespace bps::rdma

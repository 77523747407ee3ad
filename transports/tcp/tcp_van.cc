#include "transports/tcp/tcp_van.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <cerrno>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <unordered_set>

#include "transports/acceptor.h"
#include "transports/tcp/connection.h"
#include "transports/timer.h"

namespace bps {
namespace {

constexpr double kCheckSeconds = 0.25;

using Address = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Address parse(const std::string& text) {
  const size_t colon = text.rfind(':');
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (colon == std::string::npos ||
      getaddrinfo(text.substr(0, colon).c_str(), text.c_str() + colon + 1, &hints, &found) != 0) {
    throw std::invalid_argument("\"" + text + "\" is not an IP address and a port");
  }
  return {found, freeaddrinfo};
}

// BBR paces each connection by its own past rate and pauses to probe, and one late connection
// holds up a sum for everybody. Any other choice of the administrator's stays. Reno is the one
// algorithm that every user is allowed.
void avoid_bbr(const Fd& socket) {
  std::array<char, 16> current{};
  socklen_t length = current.size();
  getsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, current.data(), &length);
  if (std::string_view(current.data(), 3) != "bbr") return;
  for (const std::string_view name : {"cubic", "reno"}) {
    const auto size = static_cast<socklen_t>(name.size());
    if (setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name.data(), size) == 0) return;
  }
}

class TcpVan final : public Van {
 public:
  explicit TcpVan(const VanContext& context)
      : shared_(context), timer_(context.poller, [this] { check_connections(); }) {}
  ~TcpVan() override {
    for (const auto& connection : connections_) connection->close();
  }

  std::string listen(const std::string& where) override {
    const Address address = parse(where);
    Fd socket = open_tuned(address->ai_family);  // Accepted sockets inherit the options.
    set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
    // So that "::" takes IPv4 too, whatever the system's default is.
    if (address->ai_family == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    acceptor_.emplace(shared_.context.poller, std::move(socket), address->ai_addr,
                      address->ai_addrlen, where,
                      [this](Fd peer) { adopt(std::move(peer), false); });
    sockaddr_in6 bound{};  // The port lies at the same offset in both families.
    socklen_t length = sizeof bound;
    getsockname(acceptor_->socket().get(), reinterpret_cast<sockaddr*>(&bound), &length);
    return ip_of(where) + ":" + std::to_string(ntohs(bound.sin6_port));
  }

  std::shared_ptr<Link> connect(const std::string& where) override {
    const Address address = parse(where);
    Fd socket = open_tuned(address->ai_family);
    const int error = ::connect(socket.get(), address->ai_addr, address->ai_addrlen) ? errno : 0;
    auto connection = adopt(std::move(socket), true);
    if (error != 0 && error != EINPROGRESS) connection->fail(describe_errno(error));
    timer_.start(kCheckSeconds);
    return connection;
  }

  bool progress() override {
    bool called = false;
    while (!shared_.due.empty()) {
      batch_.swap(shared_.due);
      for (const auto& connection : batch_) {
        called |= connection->do_due_work();
        if (connection->closed()) connections_.erase(connection);
      }
      batch_.clear();
      timer_.start(kCheckSeconds);
    }
    return called;
  }

  bool arm() override { return shared_.due.empty(); }

 private:
  void check_connections() {
    for (const auto& connection : connections_) {
      if (connection->check(kCheckSeconds)) timer_.start(kCheckSeconds);
    }
  }

  static Fd open_tuned(int family) {
    Fd socket = open_socket(family, SOCK_STREAM);
    set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    avoid_bbr(socket);
    return socket;
  }

  std::shared_ptr<tcp::Connection> adopt(Fd socket, bool connects) {
    avoid_bbr(socket);  // Again, since a route's choice replaces the socket's as it connects.
    auto connection = std::make_shared<tcp::Connection>(shared_, std::move(socket), connects);
    connections_.insert(connection);
    return connection;
  }

  tcp::Shared shared_;
  Timer timer_;  // It runs only while some connection has bytes on their way.
  std::unordered_set<std::shared_ptr<tcp::Connection>> connections_;
  std::vector<std::shared_ptr<tcp::Connection>> batch_;
  std::optional<Acceptor> acceptor_;
};

}  // namespace

std::unique_ptr<Van> make_tcp_van(const VanContext& context) {
  return std::make_unique<TcpVan>(context);
}

std::string source_address_for(const std::string& where) {
  const Address address = parse(where);
  const Fd probe = open_socket(address->ai_family, SOCK_DGRAM);  // Picks a route; sends nothing.
  sockaddr_storage source{};
  auto* const generic = reinterpret_cast<sockaddr*>(&source);
  socklen_t length = sizeof source;
  if (::connect(probe.get(), address->ai_addr, address->ai_addrlen) != 0 ||
      getsockname(probe.get(), generic, &length) != 0) {
    throw_errno("find a route to " + where);
  }
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(generic, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

}  // namespace bps

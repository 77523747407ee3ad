#include "transports/shm/shm_van.h"

#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <stdexcept>
#include <vector>

#include "transports/acceptor.h"
#include "transports/erase_where.h"
#include "transports/shm/connection.h"

namespace bps {
namespace {

constexpr size_t kLeastWorthSharing = size_t{4} << 10;

class AbstractAddress {
 public:
  explicit AbstractAddress(const std::string& name)
      : length_(static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size())) {
    if (length_ > sizeof address_) throw std::invalid_argument("\"" + name + "\" is too long");
    address_.sun_family = AF_UNIX;
    std::copy(name.begin(), name.end(), &address_.sun_path[1]);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  socklen_t length() const { return length_; }

 private:
  sockaddr_un address_{};
  socklen_t length_;
};

class ShmVan final : public Van {
 public:
  explicit ShmVan(const VanContext& context) : context_(context) {}
  ~ShmVan() override {
    for (const auto& connection : connections_) connection->close();
  }

  std::string listen(const std::string& where) override {
    std::string name = where.empty() ? "byteps_like-" + std::to_string(random_id()) : where;
    const AbstractAddress address(name);
    acceptor_.emplace(context_.poller, open_socket(AF_UNIX, SOCK_STREAM), address.get(),
                      address.length(), "@" + name,
                      [this](Fd peer) { adopt(std::move(peer))->peer_is_our_user(); });
    return name;
  }

  std::shared_ptr<Link> connect(const std::string& name) override {
    const AbstractAddress address(name);
    Fd socket = open_socket(AF_UNIX, SOCK_STREAM);
    const int error = ::connect(socket.get(), address.get(), address.length()) != 0 ? errno : 0;
    auto connection = adopt(std::move(socket));
    if (error != 0) {
      connection->fail(describe_errno(error));
    } else {
      connection->send_memory();
    }
    return connection;
  }

  Buffer share(Buffer payload) override {
    if (payload.size() < kLeastWorthSharing || payload.size() > kMaxPayload) return payload;
    if (board_ == nullptr) board_ = std::make_shared<shm::Board>();
    shm::SlotSet being_read = 0;
    for (const auto& connection : connections_) being_read |= connection->board_slots_being_read();
    Buffer shared = board_->put(payload, being_read);
    return shared.empty() ? payload : shared;
  }

  bool progress() override {
    bool called = false;
    // NOLINTNEXTLINE(modernize-loop-convert): a callback may add connections.
    for (size_t i = 0; i < connections_.size(); ++i) called |= connections_[i]->progress();
    const auto closed = [](const auto& connection) { return connection->closed(); };
    erase_where(connections_, closed);
    return called;
  }

  bool arm() override {
    return std::all_of(connections_.begin(), connections_.end(),
                       [](const auto& connection) { return connection->arm(); });
  }

 private:
  std::shared_ptr<shm::Connection> adopt(Fd socket) {
    return connections_.emplace_back(
        std::make_shared<shm::Connection>(context_, std::move(socket), board_));
  }

  VanContext context_;
  std::shared_ptr<shm::Board> board_;
  std::vector<std::shared_ptr<shm::Connection>> connections_;
  std::optional<Acceptor> acceptor_;
};

}  // namespace

std::unique_ptr<Van> make_shm_van(const VanContext& context) {
  return std::make_unique<ShmVan>(context);
}

}  // namespace bps

#include "transports/rdma/rdma_van.h"

#include <cstring>
#include <random>
#include <thread>
#include <unordered_set>

#include "transports/log.h"
#include "transports/rdma/connection.h"
#include "transports/rdma/opening.h"
#include "transports/rdma/rail_watcher.h"
#include "transports/tcp/tcp_van.h"
#include "transports/timer.h"

namespace bps::rdma {
namespace {

using namespace std::chrono_literals;

// How long the thread spins after a completion. Another is likely soon, and a sleep with its
// wake-up costs about this much.
constexpr Clock::duration kSpin = 50us;
// On a device that cannot wake the thread, a sleep always takes its whole length, so spin longer.
constexpr Clock::duration kSpinWhenPolled = 500us;
// A longer spin lets other threads have the core, such as the one whose next call is awaited.
constexpr Clock::duration kYieldAfter = 20us;
constexpr Clock::duration kLongestNap = 1ms;
// A peer keeps polling for this long x the number of links after our last post, since waking it
// costs a TCP message.
constexpr Clock::duration kPausePerLink = 5ms;
constexpr Clock::duration kWatchInterval = 250ms;

double seconds_of(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

class RdmaVan final : public Van, Receiver, Rail::Events {
 public:
  RdmaVan(std::string driver, const VanContext& context)
      : driver_(std::move(driver)),
        shared_{context, make_tcp_van(context.with_receiver(*this)), {}, {}} {}

  ~RdmaVan() override {
    for (const auto& [id, connection] : by_id_) connection->abandon();
    if (shared_.hub) log(Level::kInfo, "The " + driver_ + " van " + hub().statistics() + ".");
  }

  std::string listen(const std::string& where) override {
    std::string address = shared_.tcp_van->listen(where);
    if (!shared_.hub) open(ip_of(where));
    return address;
  }

  std::shared_ptr<Link> connect(const std::string& address) override {
    if (!shared_.hub) open(source_address_for(address));
    const auto connection = adopt(shared_.tcp_van->connect(address));
    connection->send_hello();
    return connection;
  }

  Buffer share(Buffer payload) override {
    return shared_.hub ? hub().share(std::move(payload)) : payload;
  }

  bool progress() override {
    if (!shared_.hub) return false;
    poll();
    bool called = false;
    do {
      // A callback may make any link due, so the list can grow meanwhile.
      for (size_t i = 0; i < shared_.due.size(); ++i) {  // NOLINT(modernize-loop-convert)
        called |= std::shared_ptr(shared_.due[i])->deliver();
      }
      transmit();
      shared_.tcp_van->progress();
    } while (!shared_.due.empty());
    return called;
  }

  bool arm() override {
    if (!shared_.hub) return true;
    const Clock::time_point now = Clock::now();
    const Clock::duration quiet = now - last_activity_;
    if (quiet < (hub().polled() ? kSpinWhenPolled : kSpin)) {
      if (quiet > kYieldAfter) std::this_thread::yield();
      return false;
    }
    const Connection::Need need = review(now);
    if (!shared_.due.empty() || !shared_.tcp_van->arm()) return false;
    for (const auto& rail : hub().rails()) rail->arm();
    if (poll()) return false;  // What completed before the rails were armed wakes nobody.
    if (need == Connection::Need::kPolling) {
      timer_.restart(seconds_of(std::min(quiet / 4, kLongestNap)));
    } else if (need == Connection::Need::kWatching) {
      timer_.start(seconds_of(kWatchInterval));
    } else {
      timer_.cancel();
    }
    return true;
  }

  bool drives_device() const override { return true; }

 private:
  Hub& hub() { return *shared_.hub; }

  void open(const std::string& address) {
    const VanContext& context = shared_.context;
    shared_.hub =
        open_hub(driver_, {context.devices, address, context.timeout_seconds}, context.pool);
    for (const auto& rail : hub().rails()) {
      for (const int descriptor : rail->wake_descriptors()) {
        rail_watchers_.emplace_back(context.poller, *rail, descriptor);
      }
    }
  }

  std::shared_ptr<Connection> adopt(std::shared_ptr<Link> tcp_link) {
    // This runs on the van's own thread, so the pages come from that thread's NUMA node.
    if (!std::exchange(has_had_link_, true)) {
      const size_t lockable = hub().traits().locks_memory ? lockable_bytes() : SIZE_MAX;
      hub().prepare(lockable / shared_.context.devices.threads / hub().rails().size());
    }
    auto connection = std::make_shared<Connection>(shared_, next_id_++, std::move(tcp_link));
    by_tcp_link_.emplace(connection->tcp_link(), connection.get());
    by_id_.emplace(connection->id(), connection);
    return connection;
  }

  bool poll() {
    const bool any = hub().poll(*this);
    if (any) last_activity_ = Clock::now();
    return any;
  }

  // Links that ran out of memory go first, and among them those that have waited longest.
  void transmit() {
    if (shared_.due.empty() && starved_.empty()) return hub().flush();
    const Clock::time_point now = Clock::now();
    if (!shared_.due.empty()) last_activity_ = now;
    batch_.swap(starved_);
    for (auto& connection : shared_.due) {
      if (!connection->starved) batch_.push_back(std::move(connection));
    }
    shared_.due.clear();
    size_t unserved = 0;
    for (auto& connection : batch_) {
      const Stream::Turn turn = connection->transmit(now);
      if (connection->gone()) {
        forget(*connection);
        continue;
      }
      watched_.insert(connection.get());
      connection->starved = turn != Stream::Turn::kDone;
      if (!connection->starved) continue;
      const size_t index = turn == Stream::Turn::kStarved ? unserved++ : starved_.size();
      starved_.insert(starved_.begin() + static_cast<ptrdiff_t>(index), std::move(connection));
    }
    batch_.clear();
    hub().flush();
  }

  void forget(Connection& connection) {
    watched_.erase(&connection);
    by_tcp_link_.erase(connection.tcp_link());
    by_id_.erase(connection.id());
  }

  Connection::Need review(Clock::time_point now) {
    // If this process was stopped itself, that time says nothing about its peers.
    const Clock::duration elapsed =
        std::min(now - std::exchange(reviewed_at_, now), kWatchInterval);
    const auto pause = kPausePerLink * static_cast<int64_t>(by_id_.size());
    auto most = Connection::Need::kNothing;
    for (auto it = watched_.begin(); it != watched_.end();) {
      const Connection::Need need = (*it)->review(now, elapsed, pause);
      most = std::max(most, need);
      it = need == Connection::Need::kNothing ? watched_.erase(it) : std::next(it);
    }
    return most;
  }

  Connection* find(uint32_t id) const {
    const auto found = by_id_.find(id);
    return found != by_id_.end() ? found->second.get() : nullptr;
  }

  void on_packet(const Buffer& packet) override {
    PacketHeader header{};
    if (packet.size() < sizeof header) return;
    std::memcpy(&header, packet.data(), sizeof header);
    if (Connection* connection = find(header.link)) {
      connection->on_packet(header, packet.slice(sizeof header, packet.size() - sizeof header));
    }
  }

  void on_landed(uint32_t write_id) override {
    const Landing* const landing = hub().landings().on_landed(write_id);
    if (landing == nullptr) return;
    if (Connection* connection = find(landing->link)) connection->on_landed(*landing);
  }

  void on_trouble(const std::string& warning) override { log(Level::kWarning, warning); }

  void on_path_failed(uint64_t owner, const std::string& reason) override {
    if (Connection* connection = find(static_cast<uint32_t>(owner >> 32))) {
      connection->on_path_failed(static_cast<uint32_t>(owner), reason);
    }
  }

  void on_message(Link& tcp_link, const Label& label, Buffer payload) override {
    if (by_tcp_link_.count(&tcp_link) == 0) adopt(tcp_link.shared_from_this());
    by_tcp_link_.at(&tcp_link)->on_tcp_message(label, std::move(payload));
  }

  void on_closed(Link& tcp_link, const std::string& reason) override {
    const auto found = by_tcp_link_.find(&tcp_link);
    if (found != by_tcp_link_.end()) found->second->on_tcp_closed(reason);
  }

  std::string driver_;
  Shared shared_;
  std::deque<RailWatcher> rail_watchers_;
  Timer timer_{shared_.context.poller, [] {}};  // It only ends the thread's sleep.
  // Random, so that a stray packet finds no link, and processes favour different ports.
  uint32_t next_id_ = std::random_device()();
  std::unordered_map<uint32_t, std::shared_ptr<Connection>> by_id_;
  std::unordered_map<const Link*, Connection*> by_tcp_link_;
  std::unordered_set<Connection*> watched_;
  std::vector<std::shared_ptr<Connection>> starved_;
  std::vector<std::shared_ptr<Connection>> batch_;
  Clock::time_point last_activity_;
  Clock::time_point reviewed_at_;
  bool has_had_link_ = false;
};

}  // namespace
}  // namespace bps::rdma

std::unique_ptr<bps::Van> bps::make_rdma_van(const std::string& driver, const VanContext& context) {
  return std::make_unique<rdma::RdmaVan>(driver, context);
}

#include "tests/benchmarks/fabric/fabric.h"

#include <algorithm>
#include <deque>

#include "tests/benchmarks/fabric/events.h"
#include "transports/rdma/loader.h"

namespace bps::simulated {

Fabric fabric;

// RoCE's headers, for each packet on the wire.
constexpr size_t kMtu = 4096;
constexpr size_t kHeaderBytes = 82;

double seconds_for(size_t bytes, const Port& port) {
  const size_t on_wire = bytes + (bytes + kMtu - 1) / kMtu * kHeaderBytes;
  return static_cast<double>(on_wire) * 8e-9 / port.gbit_per_second;
}

class SimulatedRail;
std::vector<SimulatedRail*> rails;  // An address is an index, as text.

struct SimulatedPath final : rdma::Path {
  SimulatedPath(SimulatedRail& own, uint64_t* shared_queue)
      : rail(own), last_turn(shared_queue != nullptr ? *shared_queue : own_queue) {}
  std::string address() const override;
  void connect(const std::string& address) override { peer = rails.at(std::stoul(address)); }
  void post(rdma::Post post) override;
  bool idle() const override { return in_flight == 0; }

  SimulatedRail& rail;
  SimulatedRail* peer = nullptr;
  size_t in_flight = 0;
  uint64_t own_queue = 0;
  uint64_t& last_turn;  // Of its send queue.
};

struct Flight {
  SimulatedPath* path;
  rdma::Post post;
};

class SimulatedRail final : public rdma::Rail {
 public:
  SimulatedRail(Host& host, Port& port) : host_(host), port_(port) {
    max_receives = 2047;
    rails.push_back(this);
  }

  std::unique_ptr<rdma::Region> register_memory(const Slab& /*slab*/,
                                                bool /*peers_write*/) override {
    return std::make_unique<rdma::Region>();
  }
  std::unique_ptr<rdma::Path> make_path(uint64_t /*owner*/, bool for_packets) override {
    return std::make_unique<SimulatedPath>(*this,
                                           fabric.is_like_verbs ? nullptr : &queues_[for_packets]);
  }
  void add_receive(Buffer buffer, const rdma::Region& /*region*/) override {
    receives_.push_back(std::move(buffer));
  }
  // The posts go on their way after the thread's turn, so that their cost is not counted as its.
  void flush() override {
    if (posted_.empty() || std::exchange(is_flushing_, true)) return;
    at(clock_time(), [this] {
      is_flushing_ = false;
      for (Flight* flight : posted_) enqueue(flight);
      posted_.clear();
      if (!port_.is_sending) send_next();
    });
  }
  bool poll(Events& events) override {
    for (const Flight* flight : arrived_) {
      if (flight->post.target) {
        events.on_landed(flight->post.target->write_id);
      } else {
        events.on_packet(flight->post.data);
      }
    }
    for (Flight* flight : completed_) {
      --flight->path->in_flight;
      flight->post.data = Buffer();
      spare_.push_back(flight);
    }
    const bool any = !arrived_.empty() || !completed_.empty();
    arrived_.clear();
    completed_.clear();
    return any;
  }

  void post(Flight flight) {
    if (spare_.empty()) spare_.push_back(&flights_.emplace_back());
    posted_.push_back(&(*spare_.back() = std::move(flight)));
    spare_.pop_back();
  }

  const size_t index = rails.size();

 private:
  void enqueue(Flight* flight) {
    const size_t bytes = flight->post.data.size();
    ++(flight->post.target ? host_.writes : host_.packets);
    port_.bytes_sent += bytes;
    uint64_t& turn = flight->path->last_turn;
    turn = std::max(turn, port_.turn) + bytes;
    port_.waiting.emplace(turn, flight);
  }

  // The next post may be another rail's, if that has the same port.
  void send_next() {
    port_.is_sending = !port_.waiting.empty();
    if (!port_.is_sending) return;
    const auto next = port_.waiting.extract(port_.waiting.begin());
    Flight* const flight = next.mapped();
    const size_t bytes = flight->post.data.size();
    port_.turn = std::max(port_.turn, next.key() - bytes);
    at(clock_time() + fabric.delay, [flight] { flight->path->peer->receive(flight); });
    at(clock_time() + seconds_for(bytes, port_), [this] { send_next(); });
  }

  // The flight's first byte has reached the last switch.
  void receive(Flight* flight) {
    const size_t bytes = flight->post.data.size();
    port_.bytes_received += bytes;
    port_.receives_until = std::max(clock_time(), port_.receives_until) + seconds_for(bytes, port_);
    const double last_byte = clock_time() + seconds_for(bytes, flight->path->rail.port_);
    at(std::max(port_.receives_until, last_byte), [this, flight] {
      arrived_.push_back(flight);
      owner_.wake();
      at(clock_time() + fabric.delay, [flight] {
        flight->path->rail.completed_.push_back(flight);
        flight->path->rail.owner_.wake();
      });
    });
  }

  Host& host_;
  Port& port_;
  Sleeper& owner_ = *Sleeper::running;
  std::vector<Buffer> receives_;
  std::deque<Flight> flights_;
  std::vector<Flight*> spare_, posted_, arrived_, completed_;
  std::array<uint64_t, 2> queues_{};
  bool is_flushing_ = false;
};

std::string SimulatedPath::address() const { return std::to_string(rail.index); }

void SimulatedPath::post(rdma::Post post) {
  ++in_flight;
  rail.post({this, std::move(post)});
}

void offer_rails(const rdma::Request& /*request*/, rdma::Offers& offers) {
  Host& host = *fabric.opening;
  for (Port& port : host.ports) {
    rdma::RailInfo info;
    info.name = "port" + std::to_string(offers.usable.size());
    info.gbit_per_second = port.gbit_per_second;
    info.locks_memory = false;
    info.stops_with_path = fabric.is_like_verbs;
    offers.usable.push_back({info, [&] { return std::make_unique<SimulatedRail>(host, port); }});
  }
}

}  // namespace bps::simulated

bps::rdma::Driver bps::rdma::load_driver(const std::string& /*name*/) {
  return simulated::offer_rails;
}

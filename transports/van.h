// The interface of a van, or transport: reliable, ordered messages between threads of different
// processes.
//
// A van, its links and its buffers belong to one thread. No call blocks. Callbacks run only inside
// Poller::wait and Van::progress, and may call anything here.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <string>

#include "transports/buffer.h"
#include "transports/bytes.h"

namespace bps {

class Poller;
class Pool;

// The largest payload of a message. A van may size its receive slots by this.
constexpr size_t kMaxPayload = size_t{512} << 10;
// After an outage, a link may stay silent for this much longer while it is made again. Whoever
// times a peer out adds this, so that every outage that is shorter than the timeout is outlived.
constexpr double kHealingSeconds = 1.75;
// The time between two heartbeats to a peer that may be silent for `timeout` seconds.
// kHealingSeconds allows for the longest such time.
inline double heartbeat_seconds(double timeout) { return std::min(0.5, timeout / 4); }

// The first part of "IP:PORT", which is the form of all addresses on the network.
inline std::string ip_of(const std::string& address) {
  return address.substr(0, address.rfind(':'));
}

// A message is a label and a payload. The label means nothing to a van.
using Label = std::array<std::byte, 32>;

// The label that has the bytes of a struct. load() reads the struct back.
template <typename T>
Label to_label(const T& header) {
  static_assert(sizeof header == sizeof(Label));
  return load<Label>(&header);
}

// A message in a van's queue.
struct Unsent {
  Label label;
  Buffer payload;
};

// Thrown for bytes from a peer that make no sense. They end that link, never the process.
class Garbled : public std::runtime_error {
 public:
  Garbled() : runtime_error("it sent a message that makes no sense") {}
};

// The van cannot work on this host. The message gives the cause and the next step.
class VanError : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

// One end of a connection between two vans.
class Link : public std::enable_shared_from_this<Link> {
 public:
  virtual ~Link() = default;
  // Queues a message, even before the link is up. Messages that are queued together leave together,
  // at the next progress() at the latest. The van holds `payload` until its memory may be reused.
  virtual void send(const Label& label, Buffer payload) = 0;
  // Drops what is queued. No callback follows on this side, and later sends are ignored.
  virtual void close() = 0;
  // While the link is not up, what has last kept it from that. It may be empty.
  virtual std::string trouble() const { return ""; }

  int tag = -1;  // For the receiver's own use.
};

// The van's user implements this, to get its messages. It learns of a link that the other end has
// made with that link's first message.
class Receiver {
 public:
  virtual ~Receiver() = default;
  // Returns where the receiver wants a payload of `size` bytes, or an empty buffer. The van may
  // still deliver the payload elsewhere, and may ask again for a message that was cut short.
  virtual Buffer destination(Link& /*link*/, const Label& /*label*/, size_t /*size*/) { return {}; }
  // The same, but earlier messages of the link may still be on their way. It must not call the van.
  virtual Buffer destination_in_advance(Link& /*link*/, const Label& /*label*/, size_t /*size*/) {
    return {};
  }
  // The receiver may keep `payload` for any time. That never stops the link.
  virtual void on_message(Link& link, const Label& label, Buffer payload) = 0;
  // The link broke for good, could not be made, or was closed by the peer. In the last case, all
  // that had left the peer has been delivered. reasons.h has the reasons that mean something.
  virtual void on_closed(Link& link, const std::string& reason) = 0;
};

class Van {
 public:
  virtual ~Van() = default;
  // Returns the address for peers to connect to.
  virtual std::string listen(const std::string& where) = 0;
  virtual std::shared_ptr<Link> connect(const std::string& address) = 0;
  // Prepares a payload that is about to go to several links. A van that would copy it for each of
  // them returns one copy, which it can send as it is.
  virtual Buffer share(Buffer payload) { return payload; }
  // Sends what is queued and reaps completions. Returns true if it called the receiver.
  virtual bool progress() = 0;
  // Prepares for sleep, by asking to be woken through the poller. Returns false if there is work,
  // in which case the thread must not sleep.
  virtual bool arm() = 0;
  // Whether it drives a device through a library. Its messages then need no Poller::wait while the
  // thread is busy, and its destructor may get stuck in that library.
  virtual bool drives_device() const { return false; }
};

// Settings for the vans that use RDMA devices.
struct DeviceOptions {
  std::string devices;  // BYTEPS_RDMA_DEVICES
  int gid_index = -1;   // -1 to choose one.
  uint8_t traffic_class = 0;
  uint8_t service_level = 0;
  uint16_t partition_index = 0;
  bool separate_rails = false;              // BYTEPS_RDMA_SEPARATE_RAILS
  size_t memory_bytes = size_t{256} << 20;  // The most that this van may register.
  // The host's ports are divided among its processes, and each process's among its threads.
  uint32_t process = 0;
  uint32_t processes = 1;
  uint32_t thread = 0;
  uint32_t threads = 1;

  DeviceOptions for_thread(size_t index, size_t count) const {
    DeviceOptions options = *this;
    options.thread = static_cast<uint32_t>(index);
    options.threads = static_cast<uint32_t>(count);
    return options;
  }
};

struct Security {
  std::string key;       // The job's secret, which both ends of each link must know.
  bool encrypts = true;  // BYTEPS_ENCRYPT, on which both ends must agree.
  // Where several jobs may try one port, this keeps them apart. It is no secret. So ends that have
  // one tag but two keys know that they belong together, and can tell the user.
  uint64_t job_tag = 0;
};

// What a van needs from the thread that owns it.
struct VanContext {
  Poller& poller;
  Pool& pool;
  Receiver& receiver;
  double timeout_seconds;  // The longest outage that a link outlives.
  DeviceOptions devices = {};
  Security security = {};
  // For a van that does not listen: where another van listens for as long as this process lives.
  // The other end of a broken link learns there whether it should wait. It may be empty.
  std::string process_address = {};

  VanContext with_receiver(Receiver& other) const {
    return {poller, pool, other, timeout_seconds, devices, security, process_address};
  }
};

// `name` is "tcp", "shm", "verbs" or "fabric". This call, and a van's first listen() or connect(),
// may throw VanError.
std::unique_ptr<Van> make_van(const std::string& name, const VanContext& context);

}  // namespace bps

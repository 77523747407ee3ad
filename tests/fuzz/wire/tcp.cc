// Fuzzes a guarded TCP connection with bytes from a stranger, or from a peer that proved the key.
#include <sys/socket.h>

#include <csignal>

#include "tests/fuzz/wire/echo.h"
#include "tests/fuzz/wire/parts.h"
#include "transports/guard.h"
#include "transports/hmac.h"
#include "transports/pool.h"
#include "transports/tcp/connection.h"

namespace bps::test {
namespace {

constexpr int kMaxTcpSteps = 12;
// The magic numbers of the three kinds of frame.
constexpr uint32_t kCopied = 0x43535042;
constexpr uint32_t kLent = 0x4c535042;
constexpr uint32_t kReceipt = 0x52535042;

struct Frame {
  uint32_t magic = kCopied;
  uint32_t size_and_receipts = 0;
  Label label{};
};

// The fuzzer's end of the socket pair. It is global because a VanMaker takes no further argument.
Fd* far_end = nullptr;

// A van whose only connection is one end of a socket pair.
class PairVan final : public Van {
 public:
  explicit PairVan(const VanContext& context) : shared_{context, {}, {}, {}} {}
  ~PairVan() override {
    if (connection_ != nullptr) connection_->close();
  }

  std::string listen(const std::string& where) override {
    std::array<int, 2> ends{-1, -1};
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data());
    *far_end = Fd::open_or_throw("make a pair of sockets", [&] { return ends[1]; });
    connection_ = std::make_shared<tcp::Connection>(shared_, Fd::open([&] { return ends[0]; }));
    shared_.context.receiver.on_accepted(*connection_);
    return where;
  }
  void stop_listening() override {}
  std::shared_ptr<Link> connect(const std::string& /*address*/) override { return nullptr; }
  bool progress() override {
    while (!std::exchange(shared_.due, {}).empty()) connection_->do_due_work();
    return false;
  }
  bool arm() override { return true; }

 private:
  tcp::Shared shared_;
  std::shared_ptr<tcp::Connection> connection_;
};

std::unique_ptr<Van> make_pair_van(const VanContext& context) {
  return std::make_unique<PairVan>(context);
}

// The peer's side of that connection.
class FuzzedPeer {
 public:
  FuzzedPeer() {
    far_end = &socket_;
    van_->listen("");
  }
  ~FuzzedPeer() { far_end = nullptr; }

  void write(const void* data, size_t size) {
    const auto* next = static_cast<const std::byte*>(data);
    while (size != 0) {
      const ssize_t sent = send(socket_.get(), next, size, MSG_NOSIGNAL);
      if (sent < 0 && errno != EAGAIN) return;
      next += std::max<ssize_t>(sent, 0);
      size -= static_cast<size_t>(std::max<ssize_t>(sent, 0));
      turn();
    }
  }
  void prove_key() {
    Frame greeting;
    greeting.label[0] = std::byte{'G'};
    write(&greeting, sizeof greeting);
    Frame challenge;
    recv(socket_.get(), &challenge, sizeof challenge, 0);
    std::string text = "I";
    for (const Label& label : {greeting.label, challenge.label}) {
      text.append(reinterpret_cast<const char*>(label.data()), label.size());
    }
    Frame claim;
    std::memcpy(claim.label.data(), ("I" + hmac_sha256("", text)).data(), claim.label.size());
    write(&claim, sizeof claim);
  }
  void drain() {
    Bytes room(size_t{64} << 10);
    while (recv(socket_.get(), room.data(), room.size(), 0) > 0) turn();
  }
  void hang_up() {
    socket_ = Fd();
    turn();
  }

 private:
  void turn() {
    poller_.wait({});
    van_->progress();
  }

  Poller poller_;
  Pool pool_;
  Echo echo_;
  Fd socket_;
  std::unique_ptr<Van> van_ = make_guarded(make_pair_van, {poller_, pool_, echo_, 60});
};

}  // namespace

void play_tcp(Script& script) {
  std::signal(SIGPIPE, SIG_IGN);  // In a job, the core's threads block this signal.
  FuzzedPeer peer;
  if (script.flag()) peer.prove_key();
  for (int step = 0; step < kMaxTcpSteps && !script.is_over(); ++step) {
    const uint32_t size = script.one_of<uint32_t>({0, 1, 100, 20000, 100000, kMaxPayload});
    Frame frame{script.one_of({kCopied, kLent, kReceipt}), size | script.below(3) << 20};
    frame.label[0] = script.get<std::byte>();
    Bytes bytes(sizeof frame + size);
    std::memcpy(bytes.data(), &frame, sizeof frame);
    script.garble(bytes, sizeof frame + kMaxPayload);
    const size_t cut = std::min<size_t>(script.below(256), bytes.size());
    peer.write(bytes.data(), cut);
    peer.write(bytes.data() + cut, bytes.size() - cut);
    if (script.flag()) peer.drain();
  }
  peer.hang_up();
}

}  // namespace bps::test

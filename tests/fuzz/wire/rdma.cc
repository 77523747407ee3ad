// Fuzzes one end of an RDMA stream with packets and finished writes, over a rail that sends
// nothing.
#include "tests/fuzz/wire/echo.h"
#include "tests/fuzz/wire/parts.h"
#include "tests/support/native/rail.h"
#include "transports/poller.h"
#include "transports/rdma/stream.h"
#include "transports/wire.h"

namespace bps::test {
namespace {

constexpr int kMaxRdmaSteps = 40;

struct StreamLink final : Link {
  StreamLink(rdma::Hub& hub, const VanContext& context) : stream(hub, context, *this, 0) {}
  void send(const Label& label, Buffer payload) override {
    stream.queue(label, std::move(payload));
  }
  void close() override { throw Garbled(); }
  rdma::Stream stream;
};

// A packet's contents: messages, announcements and grants.
Buffer some_records(Script& script, Pool& pool) {
  Writer writer;
  for (uint32_t left = script.below(4); left != 0; --left) {
    const uint32_t kind = script.below(4);
    const uint32_t size = kind == 0 ? 0 : script.one_of<uint32_t>({1, 9000, kMaxPayload});
    writer.put(kind);
    writer.put(size);
    for (size_t i = 0; i < sizeof(Label); i += sizeof(uint64_t)) writer.put(uint64_t{});
  }
  Bytes records = copy_of(writer.finish(pool));
  script.garble(records, rdma::kPacketBytes - sizeof(rdma::PacketHeader));
  return buffer_of(records);
}

}  // namespace

void play_rdma(Script& script) {
  Pool pool;
  rdma::Rails rails;
  rails.push_back(std::make_unique<MockRail>());
  rdma::Hub hub(std::move(rails), pool, size_t{32} << 20);
  Poller poller;
  Echo echo;
  StreamLink link(hub, {poller, pool, echo, 60});
  rdma::Stream& stream = link.stream;
  for (uint32_t left = 2 + script.below(2); left != 0; --left) stream.add_path(0);
  stream.start({}, script.flag());
  uint32_t packets = 0;
  for (int step = 0; step < kMaxRdmaSteps && !script.is_over(); ++step) {
    const uint32_t choice = script.below(3);
    if (choice == 0) {
      const uint32_t id = script.below(16);
      // The next bits count how often that landing has been used.
      const rdma::Landing* landing = hub.landings().on_landed(id + (script.below(3) << 20));
      if (landing != nullptr) stream.on_landed(*landing);
    } else {
      const rdma::PacketHeader header =
          choice == 1 ? rdma::PacketHeader{0, packets++ ^ script.below(2), script.below(64), 1, 0}
                      : script.get<rdma::PacketHeader>();
      stream.on_packet(header, some_records(script, pool));
    }
    while (stream.deliver_next()) {
    }
    stream.transmit();
  }
}

}  // namespace bps::test

// Fuzzes the healing layer from below, with notes and messages on connections that come and break.
#include "transports/healing.h"

#include "tests/fuzz/wire/echo.h"
#include "tests/fuzz/wire/parts.h"
#include "tests/support/native/network.h"
#include "transports/poller.h"
#include "transports/reasons.h"
#include "transports/wire.h"

namespace bps::test {
namespace {

constexpr int kMaxHealingSteps = 64;
constexpr size_t kLinkIdBytes = 16;

// The ids of the van's own links are random, so a note may take its id from one that the van sent.
Label some_note(Script& script, const Network& network) {
  const Writer fields{uint64_t{1}, uint64_t{script.below(3)}, uint64_t{script.below(20)},
                      script.below(4), script.below(8)};
  Label label;
  std::memcpy(label.data(), fields.bytes().data(), label.size());
  if (script.flag() && !network.letters.empty()) {
    const Label& sent = network.letters[script.below(network.letters.size())].label;
    std::copy_n(sent.begin(), kLinkIdBytes, label.begin());
  }
  if (script.flag()) label[script.below(label.size())] = script.get<std::byte>();
  return label;
}

}  // namespace

void play_healing(Script& script) {
  Network network;
  Poller poller;
  Pool pool;
  Echo echo;
  const VanContext context{poller, pool, echo, 1};
  const std::string elsewhere = network.make_van(context)->listen("");
  const auto van = make_healing([&](const VanContext& inner) { return network.make_van(inner); },
                                context, size_t{96} << 10);
  const std::string address = van->listen("");
  for (int step = 0; step < kMaxHealingSteps && !script.is_over(); ++step) {
    const uint32_t choice = network.links.empty() ? script.below(2) : script.below(5);
    if (choice == 0) {
      van->connect(elsewhere)->send({}, buffer_of(script.bytes()));
      continue;
    }
    MockLink& link =
        choice == 1 ? network.accept(address) : *network.links[script.below(network.links.size())];
    if (choice < 4) {
      const Label note = some_note(script, network);
      link.receive(note, script.bytes());
    } else if (!std::exchange(link.is_closed, true)) {
      link.receiver.on_closed(
          link, script.one_of<std::string>(
                    {kHungUp, kOtherKey, describe_errno(ECONNREFUSED), describe_errno(ETIMEDOUT)}));
    }
  }
}

}  // namespace bps::test

// Replaces the TCP van. Its messages take the fabric's delay, and no port's time.
#include <vector>

#include "tests/benchmarks/fabric/events.h"
#include "tests/benchmarks/fabric/fabric.h"
#include "transports/tcp/tcp_van.h"

namespace bps::simulated {
namespace {

struct SideVan;
std::vector<SideVan*> side_vans;  // An address has an index as its port.

struct SideLink final : Link {
  explicit SideLink(SideVan& own) : van(own) {}
  void send(const Label& label, Buffer payload) override;
  void close() override { throw std::logic_error("a link has ended"); }

  SideVan& van;
  SideLink* other = nullptr;
};

struct SideVan final : Van {
  explicit SideVan(Receiver& own) : receiver(own) {}

  std::string listen(const std::string& /*where*/) override {
    side_vans.push_back(this);
    return "host:" + std::to_string(side_vans.size() - 1);
  }
  std::shared_ptr<Link> connect(const std::string& address) override {
    SideVan& peer = *side_vans.at(std::stoul(address.substr(address.find(':') + 1)));
    const auto ours = links.emplace_back(std::make_shared<SideLink>(*this));
    ours->other = peer.links.emplace_back(std::make_shared<SideLink>(peer)).get();
    ours->other->other = ours.get();
    return ours;
  }
  bool progress() override { return false; }
  bool arm() override { return true; }

  Receiver& receiver;
  Sleeper& owner = *Sleeper::running;
  std::vector<std::shared_ptr<SideLink>> links;
};

void SideLink::send(const Label& label, Buffer payload) {
  at(clock_time() + fabric.delay, [to = other, label, bytes = std::move(payload)] {
    to->van.receiver.on_message(*to, label, bytes);
    to->van.owner.wake();
  });
}

}  // namespace
}  // namespace bps::simulated

std::unique_ptr<bps::Van> bps::make_tcp_van(const VanContext& context) {
  return std::make_unique<simulated::SideVan>(context.receiver);
}

std::string bps::source_address_for(const std::string& /*where*/) { return "host"; }

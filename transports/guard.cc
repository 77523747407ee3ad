#include "transports/guard.h"

#include <sys/random.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <unordered_map>
#include <vector>

#include "transports/hmac.h"
#include "transports/log.h"
#include "transports/system.h"

namespace bps {
namespace {

// The first byte of a handshake's label. The other bytes hold the random number or the proof.
enum class Step : uint8_t { kGreeting = 'G', kChallenge, kClaim, kWelcome, kRefusal };

Label label_of(Step step, const std::string& bytes) {
  Label label{static_cast<std::byte>(step)};
  std::memcpy(&label[1], bytes.data(), std::min(bytes.size(), label.size() - 1));
  return label;
}

std::string text_of(const Label& label) {
  return {reinterpret_cast<const char*>(label.data()), label.size()};
}

Label random_label(Step step) {
  Label label{static_cast<std::byte>(step)};
  if (getrandom(&label[1], label.size() - 1, 0) < 0) throw_errno("draw a random number");
  return label;
}

// Compares in constant time.
bool are_equal(const Label& a, const Label& b) {
  std::byte difference{};
  for (size_t i = 0; i < a.size(); ++i) difference |= a[i] ^ b[i];
  return difference == std::byte{};
}

// Connections that have proved nothing must not use up the descriptors. All guards of a process
// share one limit on them, but each guard may always have kOwnAllowance.
constexpr size_t kOwnAllowance = 8;
std::atomic<size_t> all_unproven{0};
// This bit is added to a link's `arrival`, so that links that have sent nothing are evicted first.
constexpr uint64_t kHasGreeted = uint64_t{1} << 63;

size_t max_unproven() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::max<size_t>(limit.rlim_cur / 4, 16);
}

class Guard;

class GuardedLink final : public Link {
 public:
  GuardedLink(Guard& owner, std::shared_ptr<Link> bare, Step first)
      : guard(&owner), inner(std::move(bare)), expected(first) {}

  void send(const Label& label, Buffer payload) override {
    if (is_proven) return inner->send(label, std::move(payload));
    if (guard != nullptr) held.push_back({label, std::move(payload)});
  }
  void close() override;

  Guard* guard;  // Null once it is closed.
  std::shared_ptr<Link> inner;
  Step expected;
  bool is_proven = false;
  uint64_t arrival = 0;      // Numbers the accepted links from 1. It is 0 at the connecting end.
  std::string numbers;       // Both ends' random numbers.
  std::vector<Unsent> held;  // Messages that wait for the proof.
};

class Guard final : public Van, Receiver {
 public:
  Guard(VanMaker make, const VanContext& context)
      : receiver_(context.receiver), key_(context.key), van_(make(context.with_receiver(*this))) {}
  ~Guard() override {
    while (!links_.empty()) forget(*std::shared_ptr(links_.begin()->second));
  }

  std::string listen(const std::string& where) override { return van_->listen(where); }
  void stop_listening() override {
    van_->stop_listening();
    while (!unproven_.empty()) unproven_.begin()->second->close();
  }
  std::shared_ptr<Link> connect(const std::string& address) override {
    GuardedLink& link = adopt(van_->connect(address), Step::kChallenge);
    send_number(link, Step::kGreeting);
    return link.shared_from_this();
  }
  bool progress() override { return van_->progress(); }
  bool arm() override { return van_->arm(); }

  void forget(GuardedLink& link) {
    link.guard = nullptr;
    link.held.clear();
    all_unproven -= unproven_.erase(link.arrival);
    links_.erase(link.inner.get());
  }

 private:
  GuardedLink& adopt(const std::shared_ptr<Link>& bare, Step first) {
    return *(links_[bare.get()] = std::make_shared<GuardedLink>(*this, bare, first));
  }

  void on_accepted(Link& bare) override {
    if (all_unproven++ >= max_unproven_ && unproven_.size() >= kOwnAllowance) {
      unproven_.begin()->second->close();
    }
    GuardedLink& link = adopt(bare.shared_from_this(), Step::kGreeting);
    link.arrival = ++arrivals_;
    unproven_.emplace(link.arrival, &link);
  }

  Buffer destination(Link& bare, const Label& label, size_t size) override {
    const std::shared_ptr<GuardedLink> link = links_.at(&bare);
    if (link->is_proven) return receiver_.destination(*link, label, size);
    fail(*link, kOtherProtocol);
    return {};
  }

  void on_message(Link& bare, const Label& label, Buffer payload) override {
    const std::shared_ptr<GuardedLink> link = links_.at(&bare);
    if (link->is_proven) return receiver_.on_message(*link, label, std::move(payload));
    const auto step = static_cast<Step>(label[0]);
    if (step == Step::kRefusal) return fail(*link, kOtherKey);
    if (step != link->expected || !payload.empty()) return fail(*link, kOtherProtocol);
    take_step(*link, label);
  }

  void on_closed(Link& bare, const std::string& reason) override {
    const auto found = links_.find(&bare);
    if (found != links_.end()) fail(*std::shared_ptr(found->second), reason);
  }

  void take_step(GuardedLink& link, const Label& label) {
    switch (link.expected) {
      case Step::kGreeting:
        link.numbers += text_of(label);
        link.expected = Step::kClaim;
        unproven_.erase(link.arrival);
        unproven_.emplace(link.arrival |= kHasGreeted, &link);
        return send_number(link, Step::kChallenge);
      case Step::kChallenge:
        link.numbers += text_of(label);
        link.expected = Step::kWelcome;
        return link.inner->send(proof(link, Step::kClaim), {});
      case Step::kClaim:
        if (!are_equal(label, proof(link, Step::kClaim))) return refuse(link);
        link.inner->send(proof(link, Step::kWelcome), {});
        return open(link);
      default:
        if (!are_equal(label, proof(link, Step::kWelcome))) return fail(link, kOtherKey);
        return open(link);
    }
  }

  static void send_number(GuardedLink& link, Step step) {
    const Label label = random_label(step);
    link.numbers += text_of(label);
    link.inner->send(label, {});
  }

  Label proof(const GuardedLink& link, Step step) const {
    return label_of(step, hmac_sha256(key_, static_cast<char>(step) + link.numbers));
  }

  void open(GuardedLink& link) {
    link.is_proven = true;
    all_unproven -= unproven_.erase(link.arrival);
    for (auto& [label, payload] : std::exchange(link.held, {}))
      link.send(label, std::move(payload));
  }

  // The link stays open, since the other end hangs up when it has read the refusal.
  void refuse(GuardedLink& link) {
    link.expected = Step::kRefusal;
    link.inner->send(label_of(Step::kRefusal, ""), {});
    if (std::exchange(has_refused_, true)) return;
    log(Level::kWarning,
        std::string("A role was turned away, since its BYTEPS_JOB_TOKEN is not this job's. ") +
            kShareTheKey);
  }

  void fail(GuardedLink& link, const std::string& reason) {
    link.close();
    if (link.is_proven || link.arrival == 0) receiver_.on_closed(link, reason);
  }

  Receiver& receiver_;
  std::string key_;
  std::unique_ptr<Van> van_;
  std::unordered_map<const Link*, std::shared_ptr<GuardedLink>> links_;  // By the inner link.
  std::map<uint64_t, GuardedLink*> unproven_;                            // By arrival.
  const size_t max_unproven_ = max_unproven();
  uint64_t arrivals_ = 0;
  bool has_refused_ = false;
};

void GuardedLink::close() {
  if (guard == nullptr) return;
  const std::shared_ptr<Link> alive = shared_from_this();
  inner->close();
  guard->forget(*this);
}

}  // namespace

std::unique_ptr<Van> make_guarded(VanMaker make, const VanContext& context) {
  return std::make_unique<Guard>(make, context);
}

}  // namespace bps

#include "transports/healing.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <deque>
#include <map>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "transports/log.h"
#include "transports/pool.h"
#include "transports/reasons.h"
#include "transports/timer.h"

namespace bps {
namespace {

using Clock = std::chrono::steady_clock;

constexpr uint64_t kAckAfterMessages = 16;
// A tiny payload is always copied, since it may be a slice of a large buffer.
constexpr size_t kTinyBytes = size_t{8} << 10;

constexpr double kTickSeconds = 0.02;
constexpr double kLongestPauseSeconds = 0.25;  // Between two dials.
constexpr double kHungUpSeconds = 1;

// The random ids of the van that has made a link, and of the link.
using LinkId = std::pair<uint64_t, uint64_t>;

// The label of one of this layer's own messages. The first message each way on a connection is
// one. Later ones are known by their id, which no other label begins with.
struct Note {
  enum Kind : uint32_t {
    kOpen,  // A dial for a link that has had no answer yet. The payload is where to knock.
    kOpenByListener,  // The same from a van that listens there itself, and so answers knocks.
    kResume,          // Any other dial.
    kKnock,           // The connection of this dial has broken.
    kWelcome,         // The answer to a dial.
    kUnknown,         // The answer to a dial or a knock for a link that is closed.
    kAck,
  };
  uint64_t van;
  uint64_t link;
  uint64_t received;  // How many messages the note's sender has received.
  uint32_t dial;      // Counts the link's dials.
  Kind kind;

  static Note of(const Label& label) { return load<Note>(label.data()); }
  LinkId id() const { return {van, link}; }
};

class HealingVan;

struct HealingLink final : Link {
  HealingLink(HealingVan& owner, LinkId own_id, bool is_dialer, std::string other_address)
      : van(&owner), id(std::move(own_id)), dials(is_dialer), address(std::move(other_address)) {}

  void send(const Label& label, Buffer payload) override;
  void close() override;
  std::string trouble() const override { return reason; }

  Label note(Note::Kind kind) const {
    return to_label(Note{id.first, id.second, received, dial, kind});
  }

  HealingVan* van;  // Null once it is closed.
  LinkId id;
  bool dials;                 // Otherwise this end knocks.
  std::string address;        // Where it does that. It may be empty at the end that knocks.
  bool gets_answers = false;  // Whether a knock would show that the other end has closed the link.
  // While the link is down, this is the dial or the knock that is under way, or null.
  std::shared_ptr<Link> connection;
  uint32_t dial = 0;
  bool is_up = false;
  bool has_worked = false;

  std::deque<Unsent> unacknowledged;
  uint64_t acknowledged = 0;
  uint64_t received = 0;
  uint64_t received_at_last_ack = 0;
  size_t bytes_since_last_ack = 0;

  // These concern the present break. The times are in seconds.
  std::string reason;
  bool was_silent = false;
  double down_for = 0;
  double patience = 0;
  double next_dial = 0;  // As a value of `down_for`.
  // A network may let dials through, but not the messages. These three notice that.
  uint64_t sent_at_last_dial = 0;
  uint64_t acknowledged_at_last_dial = 0;
  uint32_t fruitless_dials = 0;
};

class HealingVan final : public Van, Receiver {
 public:
  HealingVan(const VanMaker& make, const VanContext& context, size_t ack_after_bytes)
      : context_(context),
        ack_after_bytes_(ack_after_bytes),
        own_address_(context.process_address),
        timer_(context.poller, [this] { on_tick(); }),
        inner_(make(context.with_receiver(*this))) {}
  // The inner van ends the connections as it goes.
  ~HealingVan() override {
    for (const auto& [id, link] : links_) {
      link->van = nullptr;
      link->unacknowledged.clear();
      link->connection.reset();
    }
  }

  std::string listen(const std::string& where) override {
    own_address_ = inner_->listen(where);
    listens_ = true;
    return own_address_;
  }
  std::shared_ptr<Link> connect(const std::string& address) override {
    auto link = std::make_shared<HealingLink>(*this, LinkId{id_, random_id()}, true, address);
    dial(*link);
    links_.emplace(link->id, link);
    go_down(*link, "");
    return link;
  }
  bool progress() override { return inner_->progress(); }
  bool arm() override { return inner_->arm(); }
  bool drives_device() const override { return inner_->drives_device(); }
  Buffer share(Buffer payload) override { return inner_->share(keepable(std::move(payload))); }

  void send(HealingLink& link, const Label& label, Buffer payload) const {
    payload = keepable(std::move(payload));
    if (link.is_up) link.connection->send(label, payload);
    link.unacknowledged.push_back({label, std::move(payload)});
  }

  void close(HealingLink& link) {
    link.van = nullptr;
    link.unacknowledged.clear();
    hang_up(link);
    down_.erase(&link);
    links_.erase(link.id);
  }

 private:
  Buffer keepable(Buffer payload) const {
    const size_t size = payload.size();
    const bool is_copied = size < kTinyBytes || (size < ack_after_bytes_ && payload.is_borrowed());
    return is_copied ? context_.pool.copy(payload.data(), size) : std::move(payload);
  }

  void attach(HealingLink& link, std::shared_ptr<Link> connection) {
    by_connection_[connection.get()] = &link;
    link.connection = std::move(connection);
  }

  void hang_up(HealingLink& link) {
    link.is_up = false;
    if (link.connection == nullptr) return;
    by_connection_.erase(link.connection.get());
    std::exchange(link.connection, nullptr)->close();
  }

  void end(HealingLink& link, const std::string& reason) {
    const std::shared_ptr<Link> alive = link.shared_from_this();
    close(link);
    context_.receiver.on_closed(link, reason);
  }

  void dial(HealingLink& link) {
    attach(link, inner_->connect(link.address));
    if (!link.dials) return link.connection->send(link.note(Note::kKnock), {});
    ++link.dial;
    if (link.has_worked) return link.connection->send(link.note(Note::kResume), {});
    link.connection->send(link.note(listens_ ? Note::kOpenByListener : Note::kOpen),
                          context_.pool.copy(own_address_.data(), own_address_.size()));
  }

  void go_down(HealingLink& link, const std::string& reason) {
    link.reason = reason;
    link.was_silent = is_silence(reason);
    link.down_for = link.next_dial = 0;
    const bool seems_closed = !link.dials && !link.gets_answers && reason == kHungUp;
    link.patience = seems_closed ? kHungUpSeconds : context_.timeout_seconds + kHealingSeconds;
    if (down_.empty()) last_tick_ = Clock::now();
    down_.insert(&link);
    timer_.start(kTickSeconds);
  }

  // The other end knocks only at the next tick. By then this dial has usually healed the link.
  void on_break(HealingLink& link, const std::string& reason) {
    hang_up(link);
    if (link.fruitless_dials > context_.timeout_seconds + kHealingSeconds) {
      return end(link, "it breaks again and again before a message gets through (" + reason + ")");
    }
    go_down(link, reason);
    if (link.dials) dial(link);
  }

  void on_failed_dial(HealingLink& link, const std::string& reason) {
    hang_up(link);
    link.was_silent |= is_silence(reason);
    const bool is_the_networks = is_silence(reason) || is_interruption(reason);
    const bool is_lasting = !link.has_worked && !is_the_networks && reason == link.reason;
    if (is_refusal(reason) ? !link.was_silent : is_lasting) return end(link, reason);
    if (link.dials) link.reason = reason;
    link.next_dial = link.down_for + std::min(link.down_for / 2, kLongestPauseSeconds);
  }

  // Time during which this process was paused says nothing about the other end.
  void on_tick() {
    const Clock::time_point now = Clock::now();
    const std::chrono::duration<double> elapsed = now - std::exchange(last_tick_, now);
    std::vector<std::shared_ptr<Link>> links;  // A callback may close any of them.
    links.reserve(down_.size());
    for (HealingLink* link : down_) links.push_back(link->shared_from_this());
    for (const auto& each : links) {
      auto& link = static_cast<HealingLink&>(*each);
      if (link.van == nullptr) continue;
      link.down_for += std::min(elapsed.count(), kLongestPauseSeconds);
      if (link.down_for > link.patience) {
        end(link, why_it_is_given_up(link));
      } else if (link.connection == nullptr && link.down_for >= link.next_dial) {
        dial_again(link);
      }
    }
    if (!down_.empty()) timer_.start(kTickSeconds);
  }

  void dial_again(HealingLink& link) {
    try {
      if (!link.address.empty()) dial(link);
    } catch (const std::invalid_argument&) {
      link.address.clear();  // The other end has given one that makes no sense.
    }
  }

  static std::string why_it_is_given_up(const HealingLink& link) {
    if (link.patience == kHungUpSeconds) return kHungUp;
    return "no answer in " + std::to_string(std::lround(link.down_for)) + " s" +
           (link.reason.empty() ? "" : " (" + link.reason + ")");
  }

  // Returns false if the other end counts messages that were never sent.
  static bool take_ack(HealingLink& link, uint64_t received) {
    const uint64_t count = received - link.acknowledged;
    if (count > link.unacknowledged.size()) return false;
    link.acknowledged = received;
    const auto first = link.unacknowledged.begin();
    link.unacknowledged.erase(first, first + static_cast<ptrdiff_t>(count));
    return true;
  }

  void come_up(HealingLink& link, uint64_t received_there) {
    if (!take_ack(link, received_there)) return end(link, kOtherProtocol);
    const bool is_stuck = link.acknowledged == link.acknowledged_at_last_dial &&
                          link.acknowledged < link.sent_at_last_dial;
    link.fruitless_dials = is_stuck ? link.fruitless_dials + 1 : 0;
    link.acknowledged_at_last_dial = link.acknowledged;
    link.sent_at_last_dial = link.acknowledged + link.unacknowledged.size();
    if (std::exchange(link.has_worked, true) && link.dials) {
      log(Level::kInfo, "The link to " + link.address + " has healed, after: " + link.reason + ".");
    }
    link.is_up = true;
    link.reason.clear();
    down_.erase(&link);
    for (const auto& [label, payload] : link.unacknowledged) link.connection->send(label, payload);
  }

  // Only the van that has made a link can say that the link is closed. A knock may also reach
  // another van of that process, which then shows no more than that the process lives.
  void on_knock(Link& connection, const Note& note) {
    const auto found = links_.find(note.id());
    if (found == links_.end() && note.van == id_) return turn_away(connection, note);
    connection.close();
    if (found == links_.end()) return;
    HealingLink& link = *found->second;
    if (link.dials && link.dial == note.dial) {
      if (link.is_up) return on_break(link, "the other end has lost the connection");
      hang_up(link);
    }
  }

  // The other end hangs up when it has read this.
  static void turn_away(Link& connection, Note note) {
    note.kind = Note::kUnknown;
    connection.send(to_label(note), {});
  }

  void on_first_message(Link& connection, const Note& note, const Buffer& payload) {
    if (note.kind == Note::kKnock) return on_knock(connection, note);
    auto found = links_.find(note.id());
    if (found == links_.end() && note.kind == Note::kResume) return turn_away(connection, note);
    if (found == links_.end() && note.kind < Note::kResume) {
      const std::string address(reinterpret_cast<const char*>(payload.data()), payload.size());
      const auto link = std::make_shared<HealingLink>(*this, note.id(), false, address);
      link->gets_answers = note.kind == Note::kOpenByListener;
      found = links_.emplace(note.id(), link).first;
    }
    // A dial may arrive after a later one.
    if (note.kind > Note::kResume || found->second->dials || note.dial <= found->second->dial) {
      return connection.close();
    }
    HealingLink& link = *found->second;
    hang_up(link);
    attach(link, connection.shared_from_this());
    link.dial = note.dial;
    connection.send(link.note(Note::kWelcome), {});
    come_up(link, note.received);
  }

  HealingLink* link_of(const Link& connection) const {
    const auto found = by_connection_.find(&connection);
    return found != by_connection_.end() ? found->second : nullptr;
  }

  // The link whose user gets this message. It is null for this layer's own messages.
  Link* users_link(const Link& connection, const Label& label) const {
    HealingLink* const link = link_of(connection);
    return link != nullptr && link->is_up && Note::of(label).id() != link->id ? link : nullptr;
  }

  Buffer destination(Link& connection, const Label& label, size_t size) override {
    Link* const link = users_link(connection, label);
    if (link == nullptr) return {};
    return context_.receiver.destination(*link->shared_from_this(), label, size);
  }

  Buffer destination_in_advance(Link& connection, const Label& label, size_t size) override {
    Link* const link = users_link(connection, label);
    if (link == nullptr) return {};
    return context_.receiver.destination_in_advance(*link->shared_from_this(), label, size);
  }

  void on_message(Link& connection, const Label& label, Buffer payload) override {
    const Note note = Note::of(label);
    HealingLink* const link = link_of(connection);
    if (link == nullptr) return on_first_message(connection, note, payload);
    if (!link->is_up) {
      if (note.kind == Note::kWelcome && link->dials) return come_up(*link, note.received);
      return end(*link, note.kind == Note::kUnknown ? kHungUp : kOtherProtocol);
    }
    if (note.id() == link->id) {
      if (!take_ack(*link, note.received)) end(*link, kOtherProtocol);
      return;
    }
    link->bytes_since_last_ack += payload.size();
    if (++link->received - link->received_at_last_ack >= kAckAfterMessages ||
        link->bytes_since_last_ack >= ack_after_bytes_) {
      link->received_at_last_ack = link->received;
      link->bytes_since_last_ack = 0;
      connection.send(link->note(Note::kAck), {});
    }
    context_.receiver.on_message(*link->shared_from_this(), label, std::move(payload));
  }

  void on_closed(Link& connection, const std::string& reason) override {
    HealingLink* const link = link_of(connection);
    if (link == nullptr) return;
    if (link->is_up) return on_break(*link, reason);
    on_failed_dial(*link, reason);
  }

  VanContext context_;
  size_t ack_after_bytes_;
  uint64_t id_ = random_id();
  std::string own_address_;
  bool listens_ = false;
  Timer timer_;  // It runs only while some link is down.
  Clock::time_point last_tick_;
  std::unique_ptr<Van> inner_;
  std::map<LinkId, std::shared_ptr<HealingLink>> links_;
  std::unordered_map<const Link*, HealingLink*> by_connection_;
  std::unordered_set<HealingLink*> down_;
};

void HealingLink::send(const Label& label, Buffer payload) {
  if (van != nullptr) van->send(*this, label, std::move(payload));
}

void HealingLink::close() {
  const std::shared_ptr<Link> alive = shared_from_this();
  if (van != nullptr) van->close(*this);
}

}  // namespace

std::unique_ptr<Van> make_healing(const VanMaker& make, const VanContext& context,
                                  size_t ack_after_bytes) {
  return std::make_unique<HealingVan>(make, context, ack_after_bytes);
}

}  // namespace bps

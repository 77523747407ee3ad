#include "tests/support/simulation/roles.h"

namespace bps::test {
namespace {

constexpr double kLongestThinkingSeconds = 0.4;

std::string root_port_of(char host) { return {host, ':', '1'}; }
bool is_rank_0(const Member& member) { return !member.is_server && member.rank == 0; }

}  // namespace

void SchedulerRole::do_due_work() {
  if (!channel_) {
    channel_ =
        std::make_unique<Channel>(ControlAddress{"tcp", root_port_of(host), {}}, kTimeouts.peer);
    membership_ = std::make_unique<Membership>(
        *channel_, setting_.config, channel_->van->listen(root_port_of(host)), kTimeouts);
  }
  membership_->do_due_work();
  if (!membership_->can_exit()) return;
  has_ended_well = !membership_->failure();
  if (!has_ended_well) failure = membership_->failure()->what();
  setting_.chronicle.note(name, "exits. " + failure);
  exit();
}

void SchedulerRole::exit() {
  membership_.reset();
  channel_.reset();
  has_ended = true;
}

MemberRole::MemberRole(Setting& setting, const std::string& own_name, char own_host, bool is_server,
                       char root)
    : Role(own_name, own_host),
      setting_(setting),
      root_{"tcp", root_port_of(root), {}},
      registration_{setting.config, {}, kTimeouts.peer, "", false} {
  Member& member = registration_.member;
  member.is_server = is_server;
  member.launch = member.process = member.location = name;
  member.machine = host;
  member.addresses.resize(1);
}

bool MemberRole::is_running() const {
  return !nodes_.empty() && nodes_.back().stage == Standing::kRunning;
}

bool MemberRole::is_scheduler() const { return deputy_ && followed_ == deputy_->address(); }

void MemberRole::add_node(bool resumes) {
  Node& node = nodes_.emplace_back();
  registration_.resumes = resumes;
  node.client = std::make_unique<ControlClient>(
      ControlClient::Options{root_, "the scheduler", kTimeouts, deputy_->address(),
                             deputy_->record()},
      Control::kRegister, Writer(kProtocolVersion, registration_),
      [this, &node](Control type, Reader& reader) { on_control(node, type, reader); });
}

void MemberRole::reach(Node& node, Standing::Stage stage) {
  if (stage <= node.stage) setting_.chronicle.note_violation(name + " is told a step twice.");
  node.stage = stage;
  node.acts_at = now() + setting_.hosts.up_to(kLongestThinkingSeconds);
  node.has_acted = false;
}

void MemberRole::on_control(Node& node, Control type, Reader& reader) {
  Chronicle& chronicle = setting_.chronicle;
  const bool needs_roster = type == Control::kStart || type == Control::kServerChange ||
                            type == Control::kHolderNews || type == Control::kNewcomers;
  if (needs_roster && node.generation == nullptr) {
    return chronicle.note_violation(name + " hears of a generation whose roster it lacks.");
  }
  switch (type) {
    case Control::kRosterEnd: {
      const Briefing briefing = node.client->accept_briefing(reader, setting_.config);
      const std::vector<Member>& members = briefing.roster.members;
      if (members.at(briefing.own_index).process != name ||
          std::count_if(members.begin(), members.end(), is_rank_0) != 1) {
        chronicle.note_violation(name + " has a garbled roster.");
      }
      node.generation = &chronicle.note_briefing(name, briefing);
      return reach(node, Standing::kConnecting);
    }
    case Control::kStart:
      first_start_ = std::min(first_start_, now());
      chronicle.note_start(name, *node.generation);
      if (setting_.has_tables && !is_server()) node.client->send(Control::kHold);
      return reach(node, Standing::kRunning);
    case Control::kRegrouping:
      chronicle.note(name, "regroups. " + reader.get<std::string>());
      node.resumes =
          setting_.config.min_ranks == 0 && !is_server() && node.stage == Standing::kRunning;
      return reach(node, Standing::kAway);
    case Control::kNewcomers:
      if (node.generation->plan == SeenGeneration::kTrain) {
        node.generation->plan = SeenGeneration::kSuspend;
      }
      return;
    case Control::kServerChange:
    case Control::kHolderNews:
      return chronicle.note_news(name, *node.generation, node.news++, type, reader);
    case Control::kHold:
      return node.client->send(Control::kHolding, reader.get<uint64_t>(), false,
                               registration_.member.addresses);
    default:
      node.is_released |= type == Control::kRelease;
  }
}

void MemberRole::act(Node& node) {
  if (node.has_acted || now() < node.acts_at || node.stage == Standing::kWaiting) return;
  if (node.stage == Standing::kConnecting) {
    node.client->send(Control::kReady);
  } else if (node.stage == Standing::kAway) {
    if (node.generation != nullptr && node.generation->plan == SeenGeneration::kFinish &&
        !is_server()) {
      node.client->send(Control::kFinished);
    } else {
      add_node(node.resumes);
    }
  } else if (is_server() || node.generation->plan == SeenGeneration::kTrain) {
    return;
  } else {
    const bool finishes = node.generation->plan == SeenGeneration::kFinish;
    node.client->send(finishes ? Control::kFinished : Control::kSuspended);
  }
  node.has_acted = true;
}

// The script waits for its latest Node, so only that one's end is the process's.
void MemberRole::do_due_work() {
  if (!deputy_) {
    deputy_ = std::make_unique<Deputy>(
        Deputy::Options{root_, {host, ':', '0'}, root_port_of(host), name, kTimeouts});
    registration_.member.deputy = deputy_->address();
    add_node(false);
  }
  for (auto node = nodes_.begin(); node != nodes_.end();) {
    std::string error;
    try {
      if (!node->is_released) node->client->do_due_work();
      if (!node->is_released) act(*node);
    } catch (const Failure& thrown) {
      error = thrown.what();
    }
    if (!node->is_released && error.empty()) {
      ++node;
      continue;
    }
    node->client->close();
    if (&*node != &nodes_.back()) {
      node = nodes_.erase(node);
      continue;
    }
    failure = error;
    has_ended_well = error.empty();
    setting_.chronicle.note(name, has_ended_well ? "is released" : "fails. " + error);
    nodes_.clear();
    break;
  }
  deputy_->do_due_work();
  const std::string followed = deputy_->record()->get(&JobRecord::scheduler);
  if (std::exchange(followed_, followed) != followed) {
    setting_.chronicle.note(name + " (" + deputy_->address() + ")", "follows " + followed);
  }
  if (nodes_.empty() && !deputy_->is_telling_the_end()) exit();
}

void MemberRole::exit() {
  nodes_.clear();
  deputy_.reset();
  has_ended = true;
}

}  // namespace bps::test

// A Node's part in tables: it starts the process's holders when the scheduler asks, and passes the
// scheduler's news of all holders on to the rank's client.
#include "ps_core/node/node.h"

namespace bps {

void Node::want_holders() {
  if (!is_single_rank_job()) return on_control_thread([this] { client_->send(Control::kHold); });
  tables_.add_news({HolderNews::kServing, false, self().process, self().name(), "",
                    config_.holders->serve(topology_->job())});
  open_tables();
}

void Node::hold_tables(uint64_t generation) {
  holds_for_ = generation;
  client_->send(Control::kHolding, generation, config_.holders->is_leaving(),
                config_.holders->serve(generation));
}

void Node::leave_tables() {
  config_.holders->leave();
  if (is_single_rank_job()) return;
  on_control_thread([this] {
    if (holds_for_) hold_tables(*holds_for_);
  });
}

void Node::open_tables() {
  tables_.open(config_.holders->options(),
               {topology_->job(), static_cast<uint32_t>(self().rank),
                self().host(config_.registration.job.shared_memory), &config_.holders->traffic()});
}

void Node::on_unreachable_holder(const std::string& process, const std::string& reason) {
  if (is_single_rank_job()) throw std::runtime_error("its tables are gone: " + reason);
  on_control_thread([this, process, text = reason.substr(0, kMaxTextBytes)] {
    client_->send(Control::kUnreachable, process, text);
  });
}

}  // namespace bps

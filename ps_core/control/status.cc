#include "ps_core/control/status.h"

#include <unistd.h>

#include <map>

#include "ps_core/text.h"
#include "ps_core/thread.h"
#include "transports/guard.h"

namespace bps {
namespace {

class Asker final : Receiver {
 public:
  Asker(const ControlAddress& address, double patience)
      : channel_(address, *this, patience), link_(channel_.van->connect(address.address)) {
    channel_.send(*link_, Control::kStatus, kProtocolVersion);
  }

  Status wait(double patience) {
    const double deadline = now() + patience;
    while (!closed_ && !(has_roles() && unanswered_.empty()) && now() < deadline) {
      channel_.turn(std::clamp(deadline - now(), 0.0, 0.1));
    }
    if (has_roles()) return std::move(status_);
    if (closed_ == kOtherKey) throw Failure(Cause::kConfig, "has another BYTEPS_JOB_TOKEN.");
    throw Failure(Cause::kPeerLost, closed_
                                        ? "does not answer: " + *closed_ + "."
                                        : "does not answer within " + seconds_text(patience) + ".");
  }

 private:
  bool has_roles() const { return has_overview_ && status_.roles.size() == status_.overview.roles; }

  void on_message(Link& link, const Label& label, Buffer payload) override {
    Reader reader(std::move(payload));
    try {
      take(type_of(label), reader);
    } catch (const Garbled& error) {
      link.close();
      on_closed(link, error.what());
    }
  }
  void on_closed(Link& /*link*/, const std::string& reason) override { closed_ = reason; }

  void take(Control type, Reader& reader) {
    if (type == Control::kStatus && !has_overview_) {
      if (reader.get<uint32_t>() != kProtocolVersion) {
        throw Failure(Cause::kConfig, "runs another version of byteps_like. Ask with that one.");
      }
      status_.overview = reader.get<Overview>();
      if (status_.overview.stage > Overview::kEnded) throw Garbled();
      has_overview_ = true;
    } else if (type == Control::kRole && status_.roles.size() < status_.overview.roles) {
      const auto role = reader.get<RoleStatus>();
      if (role.state > RoleStatus::kLost) throw Garbled();
      if (role.is_asked()) unanswered_[role.tag] = status_.roles.size();
      status_.roles.emplace_back(role, "");
    } else if (type == Control::kSample) {
      const auto entry = unanswered_.extract(reader.get<int32_t>());
      if (!entry.empty()) status_.roles[entry.mapped()].second = reader.get<std::string>();
    } else {
      throw Garbled();
    }
  }

  Channel channel_;
  std::shared_ptr<Link> link_;
  Status status_;
  bool has_overview_ = false;
  std::map<int32_t, size_t> unanswered_;
  std::optional<std::string> closed_;
};

}  // namespace

std::string status_socket_prefix() {
  return "byteps_like-status-" + std::to_string(geteuid()) + "-";
}

Status ask_status(const ControlAddress& address, double patience) {
  return Asker(address, patience).wait(patience);
}

}  // namespace bps

// The processes of a simulated job. Each runs the product's control code, and has no data path.
#pragma once

#include <cmath>
#include <list>

#include "ps_core/control/client/client.h"
#include "ps_core/control/scheduler/deputy.h"
#include "tests/support/simulation/chronicle.h"
#include "tests/support/simulation/hosts.h"

namespace bps::test {

constexpr Timeouts kTimeouts{2, 20};

// What all roles of one job have in common.
struct Setting {
  Hosts hosts;
  Chronicle chronicle = {};
  JobConfig config = {};
  bool has_tables = false;
};

struct Role : SimulatedProcess {
  using SimulatedProcess::SimulatedProcess;

  // Unless it was killed, these say how it has ended.
  bool has_ended_well = false;
  std::string failure;
};

// The job's first scheduler. It does what Scheduler does.
class SchedulerRole final : public Role {
 public:
  SchedulerRole(Setting& setting, char own_host) : Role("scheduler", own_host), setting_(setting) {}

  void do_due_work() override;
  void exit() override;

 private:
  Setting& setting_;
  std::unique_ptr<Channel> channel_;
  std::unique_ptr<Membership> membership_;
};

// A rank or a server. It does what a healthy script and its Nodes do, each time after a random
// delay.
class MemberRole final : public Role {
 public:
  // `root` is the host that DMLC_PS_ROOT_URI names.
  MemberRole(Setting& setting, const std::string& own_name, char own_host, bool is_server,
             char root);

  void do_due_work() override;
  void exit() override;

  bool is_server() const { return registration_.member.is_server; }
  bool is_running() const;
  double first_start() const { return first_start_; }
  // Whether it follows its own deputy.
  bool is_scheduler() const;

 private:
  // The process's part in one generation.
  struct Node {
    std::unique_ptr<ControlClient> client;
    SeenGeneration* generation = nullptr;
    size_t news = 0;
    Standing::Stage stage = Standing::kWaiting;
    double acts_at = 0;
    bool has_acted = false;  // In this stage.
    bool resumes = false;    // Whether the next Node does.
    bool is_released = false;
  };

  void add_node(bool resumes);
  void reach(Node& node, Standing::Stage stage);
  void on_control(Node& node, Control type, Reader& reader);
  void act(Node& node);

  Setting& setting_;
  ControlAddress root_;
  Registration registration_;
  std::unique_ptr<Deputy> deputy_;
  std::list<Node> nodes_;
  double first_start_ = HUGE_VAL;
  std::string followed_;
};

}  // namespace bps::test

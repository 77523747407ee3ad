// The threads, `bps-holder`, that hold a process's rows. They belong to the process, and so outlive
// its Nodes. They start only once the job has a table. Any thread may call these methods.
#pragma once

#include <future>
#include <thread>

#include "ps_core/member.h"
#include "ps_core/tables/holder.h"
#include "ps_core/van_pair.h"

namespace bps {

class HolderThreads {
 public:
  // There is one thread for each of `listen_addresses`, which are empty in a job on one machine.
  HolderThreads(VanOptions options, std::vector<std::string> listen_addresses, size_t memory_limit);
  ~HolderThreads() { stop(); }

  const VanOptions& options() const { return options_; }
  // From now on, serves only the ranks of this generation. Returns where the threads listen.
  std::vector<EndpointAddress> serve(uint64_t generation);
  // Whether the process has been asked to stop. It goes on serving all the same.
  bool is_leaving() const { return is_leaving_; }
  void leave() { is_leaving_ = true; }
  void stop();                                  // Frees all rows.
  TableTraffic& traffic() { return traffic_; }  // The process's client counts here too.
  std::vector<TableUse> uses() const { return budget_.uses(); }

 private:
  struct Lane {
    Poller poller;
    Pool pool;
    std::unique_ptr<Holder> holder;
    std::unique_ptr<VanPair> vans;
    std::promise<void> ending;
    std::thread thread;
  };

  void run(Lane& lane);

  const VanOptions options_;
  const std::vector<std::string> listen_addresses_;
  MemoryBudget budget_;
  TableTraffic traffic_;
  std::atomic<uint64_t> generation_{0};
  std::atomic<bool> is_leaving_{false};
  std::atomic<bool> is_stopping_{false};

  std::mutex mutex_;  // Guards the two lists.
  std::list<Lane> lanes_;
  std::vector<EndpointAddress> addresses_;
};

}  // namespace bps

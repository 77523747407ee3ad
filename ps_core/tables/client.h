// A rank's client of the holders, for one generation. It runs the Sender on a thread of its own,
// `bps-tables`, which starts with the first news of a holder. Any thread may call these methods.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "ps_core/failure.h"
#include "ps_core/tables/sender.h"

namespace bps {

class TableClient final : Sender::Owner {
 public:
  using OnUnreachable = std::function<void(const std::string& process, const std::string& reason)>;
  using OnFailure = std::function<void(const Failure&)>;

  // The two functions are called on the client's thread.
  TableClient(OnUnreachable on_unreachable, OnFailure on_failure)
      : on_unreachable_(std::move(on_unreachable)), on_failure_(std::move(on_failure)) {}
  ~TableClient() override { close(job_has_shut_down()); }

  // For the scheduler's messages. Every rank gets the same news in the same order.
  void add_news(const HolderNews& news);
  // Starts the thread. The news so far are the generation's first list of holders.
  void open(const VanOptions& options, SenderIdentity identity);
  // Returns whether the thread ended within `timeout`. One that is stuck in a library never ends.
  bool ask_to_stop(std::chrono::milliseconds timeout);
  // Stops the thread. No call's memory is touched afterwards, and all waits throw `failure`.
  void close(const Failure& failure);

  size_t first_news_count() const { return first_news_count_; }
  size_t news_count() const { return news_count_; }
  std::vector<HolderNews> news();
  // By holder: the room that it has last reported, or SIZE_MAX.
  std::vector<size_t> rooms();

  void start(const std::shared_ptr<TableCall>& call);
  void hurry();

  // These return false at the timeout.
  bool wait_open(std::chrono::milliseconds timeout);
  bool wait_done(const TableCall& call, std::chrono::milliseconds timeout);
  bool wait_idle(std::chrono::milliseconds timeout);  // Until every call is done.

 private:
  using Task = std::function<void(Sender&)>;

  void on_done(TableCall& call) override;
  void on_room(uint32_t holder, size_t bytes) override;
  void on_unreachable(const std::string& process, const std::string& reason) override {
    on_unreachable_(process, reason);
  }
  void post(Task task);  // The caller has the lock.
  void run(const VanOptions& options, const SenderIdentity& identity);
  template <typename Condition>
  bool wait(std::chrono::milliseconds timeout, Condition condition);

  const OnUnreachable on_unreachable_;
  const OnFailure on_failure_;
  std::atomic<size_t> first_news_count_{0};
  std::atomic<size_t> news_count_{0};
  std::mutex closing_;  // Held while the thread is joined.

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  std::optional<Poller> poller_;
  std::vector<Task> tasks_;
  std::vector<HolderNews> news_;
  std::vector<size_t> rooms_;
  size_t open_calls_ = 0;
  bool is_stopping_ = false;
  bool has_thread_ended_ = false;
  std::optional<Failure> failure_;
  std::thread thread_;
};

}  // namespace bps

#include "ps_core/tables/client.h"

#include "ps_core/thread.h"

namespace bps {

void TableClient::post(Task task) {
  if (is_stopping_) return;
  tasks_.push_back(std::move(task));
  if (poller_ && tasks_.size() == 1) poller_->wake();
}

void TableClient::add_news(const HolderNews& news) {
  const std::lock_guard lock(mutex_);
  news_.push_back(news);
  post([news](Sender& sender) { sender.on_news(news); });
  news_count_ = news_.size();
}

void TableClient::open(const VanOptions& options, SenderIdentity identity) {
  const std::lock_guard lock(mutex_);
  if (poller_ || is_stopping_) return;
  poller_.emplace();
  first_news_count_ = news_.size();
  thread_ = start_thread("bps-tables", [this, options, own = std::move(identity)] {
    try {
      run(options, own);
    } catch (const std::exception& error) {
      const Failure failure = system_failure("Rank " + std::to_string(own.rank), error);
      on_failure_(failure);
      const std::lock_guard failing(mutex_);
      failure_ = failure;
    }
    const std::lock_guard ending(mutex_);
    has_thread_ended_ = true;
    changed_.notify_all();
  });
  changed_.notify_all();
}

void TableClient::run(const VanOptions& options, const SenderIdentity& identity) {
  Sender sender(*this, *poller_, options, identity);  // NOLINT(bugprone-unchecked-optional-access)
  for (std::vector<Task> tasks;; tasks.clear()) {
    {
      const std::lock_guard lock(mutex_);
      if (is_stopping_) return;
      tasks.swap(tasks_);
    }
    for (const Task& task : tasks) task(sender);
    sender.poll();
  }
}

bool TableClient::ask_to_stop(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  is_stopping_ = true;
  if (!poller_) return true;
  poller_->wake();
  return changed_.wait_for(lock, timeout, [this] { return has_thread_ended_; });
}

void TableClient::close(const Failure& failure) {
  const std::lock_guard closing(closing_);
  ask_to_stop(std::chrono::milliseconds(0));
  if (thread_.joinable()) thread_.join();
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = failure;
  changed_.notify_all();
}

std::vector<HolderNews> TableClient::news() {
  const std::lock_guard lock(mutex_);
  return news_;
}

std::vector<size_t> TableClient::rooms() {
  const std::lock_guard lock(mutex_);
  return rooms_;
}

void TableClient::start(const std::shared_ptr<TableCall>& call) {
  const std::lock_guard lock(mutex_);
  if (failure_) throw Failure(*failure_);
  ++open_calls_;
  post([call](Sender& sender) { sender.start(call); });
}

void TableClient::hurry() {
  const std::lock_guard lock(mutex_);
  post([](Sender& sender) { sender.hurry(); });
}

void TableClient::on_done(TableCall& call) {
  {
    const std::lock_guard lock(mutex_);
    call.is_done = true;
    --open_calls_;
  }
  changed_.notify_all();
}

void TableClient::on_room(uint32_t holder, size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (holder >= rooms_.size()) rooms_.resize(holder + 1, SIZE_MAX);
  rooms_[holder] = bytes;
}

template <typename Condition>
bool TableClient::wait(std::chrono::milliseconds timeout, Condition condition) {
  std::unique_lock lock(mutex_);
  const bool has_come = changed_.wait_for(lock, timeout, [&] { return failure_ || condition(); });
  if (failure_) throw Failure(*failure_);
  return has_come;
}

bool TableClient::wait_open(std::chrono::milliseconds timeout) {
  return wait(timeout, [this] { return poller_.has_value(); });
}

bool TableClient::wait_done(const TableCall& call, std::chrono::milliseconds timeout) {
  return wait(timeout, [&] { return call.is_done.load(); });
}

bool TableClient::wait_idle(std::chrono::milliseconds timeout) {
  return wait(timeout, [this] { return open_calls_ == 0; });
}

}  // namespace bps

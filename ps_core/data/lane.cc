#include "ps_core/data/lane.h"

#include "ps_core/data/aggregator.h"
#include "ps_core/data/bidder.h"
#include "ps_core/data/matcher.h"
#include "ps_core/data/relay.h"
#include "ps_core/data/store.h"
#include "ps_core/data/transfers.h"
#include "ps_core/thread.h"

namespace bps {
namespace {

constexpr std::chrono::milliseconds kLongSleep{10000};
constexpr std::chrono::milliseconds kShortSleep{200};

// Hands each message to the part of the endpoint that it is for.
class Dispatcher final : public Mesh::Handler {
 public:
  Dispatcher(Post& post, Lane::Owner& owner)
      : owner_(owner),
        pacer_(post.topology, post.site.lanes),
        balancer_(post.topology, post.self == 0),
        bidder_(post, pacer_,
                [&owner](const auto& operation, Plan plan) {
                  owner.on_planned(operation, std::move(plan));
                }),
        matcher_(post, pacer_, balancer_),
        transfers_(post, pacer_, balancer_),
        relay_(post, transfers_),
        aggregator_(post),
        store_client_(post),
        store_server_(post) {}

  void begin(Lane::Task task) {
    switch (task.step) {
      case Lane::Task::kSubmit:
        if (is_for_store(task.operation->signature.kind)) {
          return store_client_.submit(task.operation);
        }
        return bidder_.submit(std::move(task.operation));
      case Lane::Task::kTransfer:
        return transfers_.start(task.operation, *task.plan);
      case Lane::Task::kResume:
        return;  // The pump comes next.
      case Lane::Task::kWithdraw:
        return bidder_.withdraw(*task.operation);
      case Lane::Task::kJoin:
        return bidder_.join();
    }
  }
  void pump() { transfers_.pump(); }

  Buffer destination(const Header& header) override {
    if (header.message == Message::kResult) return transfers_.output_for(header);
    if (header.message == Message::kValue) return store_client_.output_for(header);
    return {};
  }

  void on_message(uint32_t from, const Header& header, Buffer payload) override {
    switch (header.message) {
      case Message::kOffer:
        return matcher_.on_offer(from, header, std::move(payload));
      case Message::kHostOffer:
        return matcher_.on_host_offer(from, header, std::move(payload));
      case Message::kWithdrawal:
        return matcher_.on_withdrawal(from, header, std::move(payload));
      case Message::kHostWithdrawal:
        return matcher_.on_host_withdrawal(from, header, std::move(payload));
      case Message::kHostAnswer:
        return matcher_.on_host_answer(header, payload);
      case Message::kAnswer:
        return bidder_.on_answer(header, std::move(payload));
      case Message::kJoined:
        return matcher_.on_joined(from, header);
      case Message::kHostJoined:
        return matcher_.on_host_joined(from, header);
      case Message::kPart:
        return relay_.on_part(header, piece_from(from, header, std::move(payload)));
      case Message::kPush:
        return aggregator_.on_push(header, piece_from(from, header, std::move(payload)),
                                   transfers_.output_for(header));
      case Message::kRecipe:
        return on_recipe(from, std::move(payload));
      case Message::kResult:
        return relay_.on_result(header, payload);
      case Message::kHostResult:
        return transfers_.on_result(header, payload);
      case Message::kPut:
        return store_server_.on_put(from, header, std::move(payload));
      case Message::kGet:
        return store_server_.on_get(from, header);
      case Message::kStored:
      case Message::kValue:
      case Message::kNoValue:
        return store_client_.on_reply(header, payload);
      default:
        throw Garbled();
    }
  }

  void on_connected() override { owner_.on_lane_connected(); }
  void on_failure(const Failure& failure) override { owner_.on_lane_failure(failure); }

 private:
  void on_recipe(uint32_t from, Buffer payload) {
    const auto recipe = Reader(std::move(payload)).get<Recipe>();
    recipe.check();
    recipes_[from] = std::make_shared<Recipe>(recipe);
  }

  Piece piece_from(uint32_t from, const Header& header, Buffer payload) {
    Piece piece{from, std::move(payload)};
    if (Route::of(header).form == Form::kParcel) piece.recipe = std::move(recipes_[from]);
    return piece;
  }

  Lane::Owner& owner_;
  std::unordered_map<uint32_t, std::shared_ptr<const Recipe>> recipes_;  // By sender.
  Pacer pacer_;
  Balancer balancer_;
  Bidder bidder_;
  Matcher matcher_;
  Transfers transfers_;
  Relay relay_;
  Aggregator aggregator_;
  StoreClient store_client_;
  StoreServer store_server_;
};

}  // namespace

Lane::Lane(Owner& owner, Ledger& ledger, const MeshOptions& options)
    : owner_(owner), ledger_(ledger), mesh_(std::make_unique<Mesh>(poller_, pool_, options)) {}

void Lane::start(const Topology& topology, uint32_t endpoint) {
  thread_ = start_thread("bps-lane", [this, &topology, endpoint] {
    try {
      run(topology, endpoint);
    } catch (const Failure& failure) {
      owner_.on_lane_failure(failure);
    } catch (const std::exception& error) {
      owner_.on_lane_failure(
          {Cause::kSystem, topology.member_at(endpoint).name() + " failed: " + error.what() + "."});
    }
  });
}

void Lane::run(const Topology& topology, uint32_t endpoint) {
  Post post{topology, endpoint, *mesh_, pool_, ledger_};
  Dispatcher dispatcher(post, owner_);
  mesh_->connect(topology, endpoint, dispatcher);
  std::vector<Task> tasks;
  while (take_tasks(tasks)) {
    for (Task& task : tasks) dispatcher.begin(std::move(task));
    dispatcher.pump();
    const auto sleep = mesh_->watch_connecting() ? kShortSleep : kLongSleep;
    const bool idle = !mesh_->progress() && mesh_->arm() && may_sleep();
    poller_.wait(idle ? sleep : std::chrono::milliseconds(0));
  }
}

bool Lane::take_tasks(std::vector<Task>& tasks) {
  tasks.clear();
  const std::lock_guard lock(mutex_);
  asleep_ = false;
  tasks.swap(inbox_);
  return !stopping_;
}

bool Lane::may_sleep() {
  const std::lock_guard lock(mutex_);
  running_on_ = std::this_thread::get_id();
  asleep_ = inbox_.empty() && !stopping_;
  return asleep_;
}

void Lane::post(std::vector<Task> tasks) {
  if (tasks.empty()) return;
  std::unique_lock lock(mutex_);
  std::move(tasks.begin(), tasks.end(), std::back_inserter(inbox_));
  const bool wake = std::exchange(asleep_, false) && std::this_thread::get_id() != running_on_;
  lock.unlock();
  if (wake) poller_.wake();
}

void Lane::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  poller_.wake();
  if (thread_.joinable()) thread_.join();
  mesh_.reset();
}

}  // namespace bps

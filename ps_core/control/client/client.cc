#include "ps_core/control/client/client.h"

#include <algorithm>

#include "ps_core/text.h"
#include "ps_core/thread.h"
#include "transports/erase_where.h"
#include "transports/log.h"
#include "transports/reasons.h"

namespace bps {
namespace {

constexpr double kFirstReminderSeconds = 10;
constexpr double kLongestSleepSeconds = 0.25;

// A successor of the scheduler must hear these two kinds of message again. Of reports it gets all,
// and of states only the latest of each type.
bool is_report(Control type) {
  return type == Control::kBrokenLink || type == Control::kUnreachable;
}
bool is_state(Control type) {
  return type == Control::kReady || type == Control::kFinished || type == Control::kSuspended ||
         type == Control::kAbort || type == Control::kHold || type == Control::kHolding ||
         type == Control::kRecord;
}

}  // namespace

ControlClient::ControlClient(Options options, Control first_type, Writer first, Handler handler)
    : options_(std::move(options)),
      channel_(options_.address, options_.timeouts.peer, options_.deputy),
      first_type_(first_type),
      first_(std::move(first)),
      handler_(std::move(handler)),
      has_job_(!record_.get(&JobRecord::successors).empty()),
      began_(now()),
      next_reminder_(std::min(kFirstReminderSeconds, options_.timeouts.reminder())) {
  channel_.receiver = this;
  if (has_job_) dial(record_.get(&JobRecord::scheduler));
}

void ControlClient::poll() {
  channel_.poll(do_due_work());
  if (error_) std::rethrow_exception(error_);
}

double ControlClient::do_due_work() {
  if (error_) std::rethrow_exception(error_);
  const double time = now();
  const double silent = awake_since(last_heard_);
  if (!has_job_) {
    keep_connecting(time);
  } else if (link_ != nullptr && silent > options_.timeouts.silence()) {
    lose_scheduler("stopped answering " + seconds_text(silent) +
                       " ago. Check that host and the network, or raise BYTEPS_TIMEOUT.",
                   /*was_silent=*/true);
  } else if (!is_answered_ && !search_) {
    // The process's line of the last generation may have found a successor meanwhile.
    if (const auto followed = record_.get(&JobRecord::scheduler); followed != address_) {
      dial(followed);
    }
  }
  leave_with_other_line();
  if (search_) keep_searching(*search_);
  if (link_ == nullptr) return std::clamp(next_attempt_ - time, 0.0, kLongestSleepSeconds);
  if (time >= next_heartbeat_) {
    next_heartbeat_ = time + options_.timeouts.heartbeat();
    send(Control::kHeartbeat, time, scheduler_time_);
  }
  return std::min(next_heartbeat_ - time, kLongestSleepSeconds);
}

std::string ControlClient::scheduler_name() const {
  return address_.empty() ? options_.name : "the scheduler at " + address_;
}

void ControlClient::dial(const std::string& address) {
  hang_up();
  address_ = address;
  try {
    link_ = channel_.van->connect(address.empty() ? options_.address.address : address);
  } catch (const std::invalid_argument& error) {
    throw Failure(Cause::kPeerLost,
                  std::string("The job has named a scheduler, but ") + error.what());
  }
  last_heard_ = now();
  next_heartbeat_ = scheduler_time_ = 0;
  ++standing_.dial;
  record_.with([this](const JobRecord& record) {
    standing_.roster = record.latest_roster;
    standing_.news = static_cast<uint32_t>(record.news.size());
    standing_.has_held = record.has_held;
    standing_.is_keeper = !record.rosters.empty();
    standing_.roster_has_receiver =
        std::count(record.keepers.begin(), record.keepers.end(), address_) != 0;
  });
  Writer first = first_;
  first.put(standing_);
  Channel::send_payload(*link_, first_type_, first.finish(channel_.pool));
  for (const auto& [type, fields] : lasting_) {
    Channel::send_payload(*link_, type, fields.finish(channel_.pool));
  }
}

void ControlClient::hang_up() {
  is_answered_ = false;
  briefing_ = {};
  if (link_ != nullptr) std::exchange(link_, nullptr)->close();
}

void ControlClient::keep_connecting(double time) {
  const double waited = awake_since(began_);
  const auto problem = [&] {
    const std::string trouble = link_ != nullptr ? link_->trouble() : "";
    return "Cannot reach " + options_.name + " after " + seconds_text(waited) + ": " +
           (trouble.empty() ? last_error_ : trouble);
  };
  if (waited > options_.timeouts.start) {
    throw Failure(Cause::kPeerLost,
                  problem() + ". Check that it runs, or raise BYTEPS_START_TIMEOUT.");
  }
  if (waited > next_reminder_) {
    next_reminder_ = waited + options_.timeouts.reminder();
    log(Level::kWarning, problem() + ". Still trying.");
  }
  if (link_ == nullptr && time >= next_attempt_) dial("");
}

void ControlClient::lose_scheduler(const std::string& what_happened, bool was_silent) {
  hang_up();
  if (search_ || release_if_superseded()) return;
  const JobRecord record = record_.copy();
  const std::string loss = scheduler_name() + " " + what_happened;
  if (record.successors.empty()) throw Failure(Cause::kPeerLost, loss);
  search_.emplace(record, options_.timeouts);
  standing_.lost_scheduler = address_;
  next_attempt_ = 0;
  record_.with([&](JobRecord& shared) {
    shared.is_searching |= shared.scheduler == address_;
    if (!shared.lost_schedulers.insert(address_).second) return;
    shared.loss = loss;
    shared.was_silent = was_silent;
  });
}

// Once the process has entered a later generation, the scheduler was about to release this line.
bool ControlClient::release_if_superseded() {
  const uint64_t latest = record_.with([](const JobRecord& all) { return all.latest_roster; });
  if (own_roster_ == 0 || latest == 0 || own_roster_ == latest) return false;
  hang_up();
  Reader nothing({});
  handler_(Control::kRelease, nothing);
  return true;
}

// If the process's other line has lost this scheduler, this line gives it up too. Returns whether
// it has.
bool ControlClient::leave_with_other_line() {
  const auto is_lost = [this](const JobRecord& record) {
    return record.lost_schedulers.count(address_) != 0;
  };
  if (link_ == nullptr || search_ || !record_.with(is_lost)) return false;
  lose_scheduler("is lost.", /*was_silent=*/false);
  return true;
}

void ControlClient::keep_searching(Search& search) {
  if (release_if_superseded()) return search_.reset();
  if (search.is_hopeless()) {
    throw Failure(Cause::kPeerLost, record_.get(&JobRecord::loss) + " No rank has taken over.");
  }
  if (link_ != nullptr && !is_answered_ && awake_since(last_heard_) > search.patience()) hang_up();
  if (link_ != nullptr || now() < next_attempt_) return;
  record_.with([this](JobRecord& record) {
    if (record.scheduler != address_) return;
    record.is_searching = true;
    record.lost_schedulers.insert(address_);
  });
  dial(search.next());
  next_attempt_ = now() + search.pause();
}

void ControlClient::send_fields(Control type, const Writer& fields) {
  if (is_state(type)) {
    erase_where(lasting_, [type](const auto& earlier) { return earlier.first == type; });
  }
  if (is_state(type) || is_report(type)) lasting_.emplace_back(type, fields);
  if (link_ != nullptr) Channel::send_payload(*link_, type, fields.finish(channel_.pool));
}

Briefing ControlClient::accept_briefing(Reader& end, const JobConfig& config) {
  Briefing briefing = briefing_.finish(end, config.shared_memory);
  const Roster& roster = briefing.roster;
  standing_.stage = Standing::kConnecting;
  own_roster_ = roster.job;
  if (options_.deputy.empty()) return briefing;
  record_.with([&](JobRecord& record) {
    record.latest_roster = roster.job;
    record.members = roster.members.size();
    record.keepers = briefing.keepers;
    if (!briefing.whole.empty()) {
      record.rosters.push_back(
          std::make_shared<Roster>(Roster{roster.job, briefing.whole, roster.generation}));
    }
    record.config = config;
    record.news.clear();
  });
  return briefing;
}

// No exception may pass through a van, which close() uses once more.
void ControlClient::on_message(Link& link, const Label& label, Buffer payload) {
  if (&link != link_.get() || error_) return;
  try {
    if (leave_with_other_line()) return;
    is_answered_ = true;
    last_heard_ = now();
    on_control(type_of(label), payload);
  } catch (const Garbled& error) {
    on_closed(link, error.what());
  } catch (const std::exception&) {
    error_ = std::current_exception();
  }
}

void ControlClient::on_control(Control type, const Buffer& payload) {
  Reader reader(payload);
  if (type == Control::kAbort) throw read_failure(reader);
  if (type == Control::kRedirect) return dial(reader.get<std::string>());
  if (type == Control::kGathering) return on_gathering(reader.get<uint32_t>());
  if (type == Control::kHeartbeat && payload.empty()) return;  // From a deputy.
  // All other messages come from the acting scheduler.
  if (!std::exchange(has_job_, true) || search_ || scheduler_time_ == 0) {
    search_.reset();
    record_.with([this](JobRecord& record) {
      record.scheduler = address_;
      record.is_searching = false;
      record.lost_schedulers.erase(address_);
    });
  }
  if (type == Control::kHeartbeat) return on_heartbeat(reader);
  if (briefing_.add(type, payload)) return;
  if (remember(type, payload)) handler_(type, reader);
}

void ControlClient::on_heartbeat(Reader& reader) {
  const auto sent_at = reader.get<double>();
  scheduler_time_ = reader.get<double>();
  const auto united_before = reader.get<double>();
  record_.with([&](JobRecord& record) {
    record.united_at = sent_at - united_before;
    record.clock_offset = scheduler_time_ - (sent_at + now()) / 2;
  });
}

// A deputy is taking over, and has counted this member in.
void ControlClient::on_gathering(uint32_t news_there) {
  record_.with([&](JobRecord& record) {
    record.scheduler = address_;
    record.is_searching = false;
    for (uint32_t index = news_there; index < record.news.size(); ++index) {
      send(Control::kNews, index, record.news[index]);
    }
  });
  send(Control::kGathering);
}

// Enters a message in the job's record. Returns whether the handler should get it too, which it
// must not if a successor only repeats it.
bool ControlClient::remember(Control type, const Buffer& payload) {
  Reader reader(payload);
  return record_.with([&](JobRecord& record) {
    switch (type) {
      case Control::kSuccessors:
        record.successors = reader.get<std::vector<std::string>>();
        return false;
      case Control::kStandbys:
        record.standbys = reader.get<std::vector<Standby>>();
        return false;
      case Control::kStart:
        if (standing_.stage > Standing::kConnecting) return false;
        standing_.stage = Standing::kRunning;
        if (!record.rosters.empty()) record.rosters = {record.rosters.back()};
        return true;
      case Control::kRegrouping:
        if (standing_.stage == Standing::kAway) return false;
        standing_.stage = Standing::kAway;
        standing_.regrouping_cause = reader.get<std::string>();
        return true;
      case Control::kServerChange:
      case Control::kHolderNews:
        record.news.push_back(
            {type, {reinterpret_cast<const char*>(payload.data()), payload.size()}});
        return true;
      default:
        record.has_held |= type == Control::kHold;
        return true;
    }
  });
}

void ControlClient::on_closed(Link& link, const std::string& reason) {
  if (&link != link_.get() || error_) return;
  try {
    if (search_ && is_refusal(reason)) search_->note_refusal(address_);
    if (has_job_) {
      return lose_scheduler(gone_text(reason), awake_since(last_heard_) > options_.timeouts.peer);
    }
    hang_up();
    if (const char* advice = advice_for(reason)) {
      throw Failure(Cause::kConfig, "This role was turned away by " + options_.name + ": " +
                                        reason + ". " + advice);
    }
    last_error_ = reason;
    next_attempt_ = now() + std::clamp((now() - began_) / 10, 0.01, 0.5);
  } catch (const Failure&) {
    error_ = std::current_exception();
  }
}

void ControlClient::close() {
  if (link_ == nullptr) return;
  const std::shared_ptr<Link> link = std::exchange(link_, nullptr);
  channel_.send(*link, Control::kGoodbye);
  channel_.van->progress();
  link->close();
}

void report_early_failure(const ControlAddress& address, const std::string& message,
                          double timeout) {
  ControlClient client({address, "the scheduler", {timeout, timeout, 0, 0}}, Control::kAbort,
                       Writer(Cause::kPeerLost, message),
                       [](Control, Reader&) { throw Garbled(); });
  try {
    for (;;) client.poll();
  } catch (const Failure&) {
    client.close();  // The scheduler has answered or stayed silent. Nothing is left to do.
  }
}

}  // namespace bps

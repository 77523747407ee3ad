#include "ps_core/thread.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <deque>

namespace bps {
namespace {

constexpr double kShortestPauseSeconds = 1;
// This much of each pause counts as awake, so that even a thread that is always slow reaches its
// timeouts.
constexpr double kCountedSeconds = 0.25;
constexpr size_t kMaxPausesKept = 4096;

struct Pause {
  double begin;
  double end;
};

class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
    pthread_sigmask(SIG_BLOCK, &all, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

std::thread start_thread(const char* name, std::function<void()> body) {
  const SignalsBlocked inherited;
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    const DefaultFloatingPoint whatever_the_parent_has;
    body();
  });
}

double awake_since(double start) {
  thread_local double last_call = 0;
  thread_local std::deque<Pause> pauses;  // The latest is first.
  const double time = now();
  if (time - last_call > kShortestPauseSeconds) {
    if (pauses.size() == kMaxPausesKept) pauses.pop_back();
    pauses.push_front({last_call + kCountedSeconds, time});
  }
  last_call = time;
  double awake = time - start;
  for (const Pause& pause : pauses) {
    if (pause.end <= start) break;
    awake -= pause.end - std::max(pause.begin, start);
  }
  return awake;
}

}  // namespace bps

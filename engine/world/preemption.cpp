#include "engine/world/preemption.h"

#include <unistd.h>

#include <csignal>

namespace shardline {
namespace {

// A signal handler has no argument through which to reach these. A process's job is never destroyed.
std::atomic<Job*> watched_job = nullptr;
struct sigaction before_term;
struct sigaction before_usr1;

bool is_function(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

void on_signal(int signal, siginfo_t* info, void* context) {
  const struct sigaction& before = signal == SIGTERM ? before_term : before_usr1;
  Job& job = *watched_job;
  job.stop_requested = true;
  if (is_function(before)) {
    // The program's own handler still runs.
    (before.sa_flags & SA_SIGINFO) != 0 ? before.sa_sigaction(signal, info, context)
                                        : before.sa_handler(signal);
  } else if (signal == SIGTERM && job.team.watchdog().inherited()) {
    // A forked worker takes no steps, and its parent ends it with this signal.
    ::sigaction(signal, &before, nullptr);
    ::raise(signal);
  }
}

void install(int signal, struct sigaction& before) {
  ::sigaction(signal, nullptr, &before);
  struct sigaction action{};
  action.sa_sigaction = &on_signal;
  action.sa_flags = SA_SIGINFO | (is_function(before) ? before.sa_flags & SA_RESTART : SA_RESTART);
  ::sigaction(signal, &action, nullptr);
}

}  // namespace

bool preempted(Job& job) {
  if (watched_job.exchange(&job) == nullptr) {
    install(SIGTERM, before_term);
    install(SIGUSR1, before_usr1);
  }
  return job.stop_agreed;
}

void ignore_preemption() {
  struct sigaction action{};
  action.sa_sigaction = [](int signal, siginfo_t* info, void* /*context*/) {
    if (signal == SIGTERM && info->si_pid == ::getppid()) ::_exit(0);
  };
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int signal : {SIGTERM, SIGUSR1}) ::sigaction(signal, &action, nullptr);
}

}  // namespace shardline

#include <ATen/Parallel.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <system_error>

#include "engine/host/link.h"
#include "engine/util/clock.h"
#include "engine/util/environment.h"
#include "engine/util/failure.h"
#include "engine/util/text.h"
#include "engine/world/join.h"

namespace shardline {
namespace {

constexpr int kMostLocalRanks = 1024;
/// Ranks stop by themselves within ten seconds of a fault, unless they are the stalled ones.
constexpr double kGraceSeconds = 15;

int run_here(const std::function<int()>& main) {
  try {
    return main();
  } catch (...) {
    const std::string cause = Failure::current().message;
    std::cerr << cause + "\n";
    if (const auto world = joined_world()) world->fail(cause);
    return 1;
  }
}

[[noreturn]] void become_rank(int rank, int ranks, Descriptor store, const std::function<int()>& main) {
  const auto set = [](const char* name, int value) { ::setenv(name, std::to_string(value).c_str(), 1); };
  set("RANK", rank);
  set("LOCAL_RANK", rank);
  set("WORLD_SIZE", ranks);
  set("LOCAL_WORLD_SIZE", ranks);
  set("MASTER_PORT", port_of(store));
  ::setenv("MASTER_ADDR", "127.0.0.1", 1);
  ::unsetenv("TORCHELASTIC_USE_AGENT_STORE");
  if (rank == 0) set(kStoreSocketVariable, store.release());
  store = Descriptor();
  if (cpu_set_t cores;
      !process_variable("OMP_NUM_THREADS") && ::sched_getaffinity(0, sizeof cores, &cores) == 0) {
    at::set_num_threads(std::max(1, CPU_COUNT(&cores) / ranks));
  }
  std::exit(run_here(main));
}

/// Passes signals on to the children, and returns the first status that is not zero.
int supervise(std::vector<pid_t> children, const sigset_t& signals, int result) {
  double deadline = result != 0 ? 0 : HUGE_VAL;
  while (!children.empty()) {
    const timespec patience{0, 200'000'000};
    const int signal = ::sigtimedwait(&signals, nullptr, &patience);
    const bool overdue = seconds_now() > deadline;
    for (const pid_t child : children) {
      if (overdue || (signal > 0 && signal != SIGCHLD)) ::kill(child, overdue ? SIGKILL : signal);
    }
    std::erase_if(children, [&](pid_t child) {
      int status = 0;
      const pid_t ended = ::waitpid(child, &status, WNOHANG);
      if (ended == child && status != 0 && result == 0) {
        result = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
        deadline = seconds_now() + kGraceSeconds;
      }
      return ended != 0;
    });
  }
  return result;
}

}  // namespace

int launch(int ranks, const std::function<int()>& main) {
  return run_here([&] {
    if (ranks < 1 || ranks > kMostLocalRanks) {
      throw std::invalid_argument(text("ranks must be from 1 to {}, not {}", kMostLocalRanks, ranks));
    }
    const Launch outer = read_launch(process_variable);
    if (ranks == 1 || outer.size > 1 || outer.launcher == "torchrun") return main();
    Descriptor store = listen_on(0, true);
    sigset_t signals;
    sigset_t before;
    ::sigemptyset(&signals);
    for (const int signal : {SIGTERM, SIGINT, SIGUSR1, SIGCHLD}) ::sigaddset(&signals, signal);
    ::pthread_sigmask(SIG_BLOCK, &signals, &before);
    std::fflush(nullptr);
    std::vector<pid_t> children;
    int error = 0;
    for (int rank = 0; rank < ranks && error == 0; ++rank) {
      const pid_t child = ::fork();
      if (child == 0) {
        ::prctl(PR_SET_PDEATHSIG, SIGKILL);  // no rank outlives a killed launcher
        ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
        become_rank(rank, ranks, std::move(store), main);
      }
      if (child > 0) children.push_back(child);
      if (child < 0) error = errno;
    }
    store = Descriptor();
    const int result = supervise(std::move(children), signals, error);
    ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (error != 0) throw std::system_error(error, std::generic_category(), "cannot start a rank");
    return result;
  });
}

}  // namespace shardline

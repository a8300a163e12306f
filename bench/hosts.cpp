// What the hosts' exchanges cost as the job grows. The ranks are threads of one process, so they share
// the machine's cores with the hub, and the time of a round is that of all of them together.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "engine/util/environment.h"
#include "tests/support/thread_job.h"

namespace {

using shardline::Team;

/// About what a model of 70 B parameters reports in a step: a few flags for each tensor and bucket.
constexpr int kFlags = 4096;

double median_milliseconds(int rounds, const std::function<void()>& round) {
  std::vector<double> times;
  for (int i = 0; i < rounds; ++i) {
    const double start = shardline::seconds_now();
    round();
    times.push_back(1e3 * (shardline::seconds_now() - start));
  }
  std::ranges::sort(times);
  return times[rounds / 2];
}

/// The processor time of the job's hub so far. On a cluster, it is the one part that ranks cannot share.
double hub_milliseconds() {
  double nanoseconds = 0;
  // The last one: the benchmark's own world has a hub too.
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    if (name == "shardline-hub") std::ifstream(task.path() / "schedstat") >> nanoseconds;
  }
  return nanoseconds / 1e6;
}

void host_exchange(benchmark::State& state) {
  const int size = static_cast<int>(state.range(0));
  const int rounds = std::max(15, 2048 / size);
  const shardline::Call call{"step()", 60};
  const shardline::Report report{std::vector<bool>(kFlags, true), {1}};
  while (state.KeepRunning()) {
    if (shardline::process_variable("RANK").value_or("0") != "0") continue;
    ThreadJob(size).run([&](const Team& team) {
      team.barrier(call);
      const double hub_before = team.rank() == 0 ? hub_milliseconds() : 0;
      const std::int64_t bytes_before = team.watchdog().traffic();
      const double round = median_milliseconds(rounds, [&] { static_cast<void>(team.reduce(call, report)); });
      if (team.rank() == 0) {
        state.counters["round_ms"] = round;
        state.counters["bytes_per_rank"] =
            static_cast<double>(team.watchdog().traffic() - bytes_before) / rounds;
        const double hub = (hub_milliseconds() - hub_before) / rounds;
        state.counters["hub_ms"] = hub;
        state.counters["hub_us_per_rank"] = 1e3 * hub / size;
      }
      team.barrier(call);
    });
  }
}
BENCHMARK(host_exchange)->Arg(8)->Arg(64)->Arg(256)->Arg(1024)->Iterations(1)->Unit(benchmark::kMillisecond);

}  // namespace

// What the hosts' exchanges cost as the job grows. The ranks are threads of one process, so they share
// the machine's cores with the hub, and the time of a round is that of all of them together.
#include <benchmark/benchmark.h>

#include <algorithm>

#include "engine/util/environment.h"
#include "tests/support/thread_job.h"

namespace {

using shardline::Team;

/// About what a model of 70 B parameters reports after a backward: a flag and a norm for each tensor.
constexpr int kTensors = 723;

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

void host_exchange(benchmark::State& state) {
  const int size = static_cast<int>(state.range(0));
  const int rounds = std::max(15, 2048 / size);
  const shardline::Call call{"step()", 60};
  const shardline::Report report{std::vector<bool>(kTensors, true), std::vector<double>(kTensors, 1)};
  while (state.KeepRunning()) {
    if (shardline::process_variable("RANK").value_or("0") != "0") continue;
    ThreadJob(size).run([&](const Team& team) {
      team.barrier(call);
      const double barrier = median_milliseconds(rounds, [&] { team.barrier(call); });
      const std::int64_t before = team.watchdog().traffic();
      const double reduce =
          median_milliseconds(rounds, [&] { static_cast<void>(team.reduce(call, report)); });
      if (team.rank() != 0) return;
      state.counters["barrier_ms"] = barrier;
      state.counters["reduce_ms"] = reduce;
      state.counters["reduce_us_per_rank"] = 1e3 * reduce / size;
      state.counters["bytes_per_rank"] = static_cast<double>(team.watchdog().traffic() - before) / rounds;
    });
  }
}
BENCHMARK(host_exchange)->Arg(8)->Arg(64)->Arg(256)->Arg(1024)->Iterations(1)->Unit(benchmark::kMillisecond);

}  // namespace

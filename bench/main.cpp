// shardline_bench [--ranks=N] [Google Benchmark's options]
#include <c10/core/impl/VirtualGuardImpl.h>

#include "bench/race.h"
#include "engine/util/clock.h"
#include "engine/world/job.h"

namespace {

struct Silent final : benchmark::BenchmarkReporter {
  bool ReportContext(const Context& /*context*/) override { return true; }
  void ReportRuns(const std::vector<Run>& /*runs*/) override {}
};

double milliseconds_of(const std::function<void()>& work) {
  const c10::Device device = world().device();
  const auto finish = [&] {
    if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
  };
  finish();
  world().barrier();
  const double start = shardline::seconds_now();
  work();
  finish();
  return 1e3 *
         std::ranges::max(world().job()->team.all_gather({"race", 600}, shardline::seconds_now() - start));
}

}  // namespace

std::map<std::string, double> race(benchmark::State& state, const Rivals& rivals) {
  for (int warm_up = 0; warm_up < 2; ++warm_up) {
    for (const auto& [name, work] : rivals) work();
  }
  std::map<std::string, std::vector<double>> times;
  std::size_t first = 0;
  while (state.KeepRunning()) {
    // Who goes first rotates, so that none always inherits the same cache.
    for (std::size_t turn = ++first; turn < first + rivals.size(); ++turn) {
      const auto& [name, work] = rivals[turn % rivals.size()];
      times[name].push_back(milliseconds_of(work));
    }
  }
  std::map<std::string, double> medians;
  for (auto& [name, samples] : times) {
    std::ranges::sort(samples);
    state.counters[name + "_ms"] = medians[name] = samples[samples.size() / 2];
  }
  return medians;
}

int main(int argc, char** argv) {
  constexpr std::string_view kRanks = "--ranks=";
  benchmark::Initialize(&argc, argv);
  const bool given = argc == 2 && std::string_view(argv[1]).starts_with(kRanks);
  if (!given && benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  return shardline::launch(given ? std::stoi(argv[1] + kRanks.size()) : 2, [] {
    Silent silent;
    world().rank() == 0 ? benchmark::RunSpecifiedBenchmarks() : benchmark::RunSpecifiedBenchmarks(&silent);
    return 0;
  });
}

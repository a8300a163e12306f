// Overlap, and the profiler against known truth, over a SIMULATED link.
#include "bench/race.h"
#include "bench/slow_link.h"
#include "engine/util/clock.h"
#include "engine/world/job.h"

namespace {

using namespace shardline;

constexpr int kLayers = 48;
constexpr std::int64_t kWidth = 256;
constexpr int kSteps = 4;

constexpr std::int64_t kModelBytes = kLayers * kWidth * kWidth * sizeof(float);

/// On a link that takes `ms` to reduce the model, as long again to gather it, and `fetch_ms` to fetch it
/// once.
Trainer trainer_with(double ms, Options options, double fetch_ms = 0) {
  simulate_link(1e-3 * ms / kModelBytes, 1e-3 * fetch_ms / kModelBytes);
  options.bucket_bytes = 2 * kModelBytes / kLayers;
  Trainer trainer(std::make_shared<Stack>(kLayers, kWidth), 192, options);
  simulate_link(0, 0);
  return trainer;
}

double backward_ms() {
  Stack model(kLayers, kWidth);
  std::vector<double> times;
  for (int round = 0; round < 7; ++round) {
    const torch::Tensor loss = model.forward(torch::randn({192, kWidth}));
    world().barrier();
    const double start = seconds_now();
    loss.backward();
    times.push_back(1e3 * (seconds_now() - start));
    model.zero_grad();
  }
  std::ranges::sort(times);
  return world().job()->team.all_gather({"race", 600}, times[times.size() / 2]).front();
}

/// The argument is the time of the reduce alone, in percent of backward's. At 50, all of a step's
/// communication takes as long as backward.
void overlap_on_a_simulated_link(benchmark::State& state) {
  if (!world().device().is_cpu()) return state.SkipWithError("the simulated link is for CPU ranks");
  const double link_ms = backward_ms() * static_cast<double>(state.range(0)) / 100;
  std::map<std::string, Trainer> trainers;
  trainers.emplace("free", trainer_with(0, {}));
  for (const Overlap overlap : {Overlap::none, Overlap::backward, Overlap::automatic}) {
    trainers.emplace(name_of(overlap), trainer_with(link_ms, {.overlap = overlap}));
  }
  std::map<std::string, std::vector<Summary>> summaries;
  Rivals rivals;
  for (auto& [name, trainer] : trainers) {
    rivals.emplace_back(name, [&] {
      summaries[name].push_back(trainer.engine.profile([&] { trainer.steps(kSteps); }).summary());
    });
  }
  auto ms = race(state, rivals);
  const auto median = [&](const std::string& name, double Summary::* figure) {
    std::ranges::sort(summaries[name], {}, figure);
    return summaries[name][summaries[name].size() / 2].*figure;
  };
  state.counters["reduce_hidden"] = median("backward", &Summary::reduce_overlap);
  state.counters["all_hidden_when_auto"] = median("auto", &Summary::overlap);
  state.counters["all_hidden_when_none"] = median("none", &Summary::overlap);
  for (const std::string name : {"none", "backward"}) {
    state.counters["exposed_over_growth_" + name] =
        (median(name, &Summary::exposed_ms) - median("free", &Summary::exposed_ms)) /
        ((ms[name] - ms["free"]) / kSteps);
  }
}
RACE(overlap_on_a_simulated_link, 7)->Arg(50)->Arg(100);

/// Stage 3 through a cache of a sixth of the model, on a link where a step's fetches take half as long as its
/// forward and backward.
void fetching_on_a_simulated_link(benchmark::State& state) {
  if (!world().device().is_cpu() || world().size() == 1)
    return state.SkipWithError("needs several CPU ranks");
  // Forward takes half as long as backward, and a step fetches the model twice, but for what stays in the
  // cache.
  const double fetch_ms = 1.5 * backward_ms() / 2 / (2 - 1.0 / 6);
  Trainer trainer = trainer_with(0, {.stage = 3, .cache_bytes = kModelBytes / 6}, fetch_ms);
  std::vector<Summary> summaries;
  race(state, {{"steps", [&] {
                  summaries.push_back(trainer.engine.profile([&] { trainer.steps(kSteps); }).summary());
                }}});
  std::ranges::sort(summaries, {}, &Summary::copy_overlap);
  const Summary& median = summaries[summaries.size() / 2];
  state.counters["fetching_hidden"] = median.copy_overlap;
  state.counters["fetching_over_compute"] = median.copy_ms / median.compute_ms;
  state.counters["models_fetched"] = median.uploaded_bytes / kModelBytes;
}
RACE(fetching_on_a_simulated_link, 9);

}  // namespace

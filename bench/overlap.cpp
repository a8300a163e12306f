// Overlap, and the profiler against known truth, over a SIMULATED link. Each collective sleeps for
// as long as its bytes would take, which leaves the cores to compute as a network card would.
#include <thread>

#include "bench/race.h"
#include "engine/util/clock.h"
#include "engine/world/job.h"

namespace {

using namespace shardline;

class SlowGroup final : public Group {
 public:
  SlowGroup(std::unique_ptr<Group> fast, double seconds_per_byte)
      : fast_(std::move(fast)), seconds_per_byte_(seconds_per_byte) {}

  void reduce_scatter(const View& whole, const Sum& sum) override {
    (travel(whole), fast_->reduce_scatter(whole, sum));
  }
  void all_gather(const View& whole) override { (travel(whole), fast_->all_gather(whole)); }
  void broadcast(const View& bytes) override { fast_->broadcast(bytes); }
  void all_reduce(const View& values, std::int64_t maxima) override { fast_->all_reduce(values, maxima); }
  void all_to_all(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) override {
    fast_->all_to_all(sends, receives);
  }
  [[nodiscard]] std::string_view name() const override { return "a simulated link"; }
  [[nodiscard]] std::int64_t scratch_bytes() const override { return fast_->scratch_bytes(); }

 private:
  void travel(const View& whole) const {
    std::this_thread::sleep_for(
        std::chrono::duration<double>(seconds_per_byte_ * static_cast<double>(whole.bytes())));
  }

  std::unique_ptr<Group> fast_;
  double seconds_per_byte_;
};

class SlowBackend final : public Backend {
 public:
  SlowBackend(std::shared_ptr<Backend> fast, double seconds_per_byte)
      : fast_(std::move(fast)), seconds_per_byte_(seconds_per_byte) {}

  [[nodiscard]] c10::DeviceType type() const override { return fast_->type(); }
  [[nodiscard]] std::vector<std::string> visible_devices() const override { return {}; }
  std::unique_ptr<Streams> make_streams(c10::Device device, Watchdog& watchdog) override {
    return fast_->make_streams(device, watchdog);
  }
  std::unique_ptr<Kernels> make_kernels(c10::Device device, int rank) override {
    return fast_->make_kernels(device, rank);
  }
  std::unique_ptr<Group> make_group(const Team& team, Kernels& kernels,
                                    const GroupOptions& options) override {
    return std::make_unique<SlowGroup>(fast_->make_group(team, kernels, options), seconds_per_byte_);
  }

 private:
  std::shared_ptr<Backend> fast_;
  double seconds_per_byte_;
};

constexpr int kLayers = 48;
constexpr std::int64_t kWidth = 256;
constexpr int kSteps = 4;

/// On a link that takes `ms` to reduce the model, and as long again to gather it.
Trainer trainer_with(double ms, Overlap overlap) {
  Job& job = *world().job();
  const auto fast = job.backend;
  job.backend = std::make_shared<SlowBackend>(fast, 1e-3 * ms / (kLayers * kWidth * kWidth * sizeof(float)));
  Trainer trainer(std::make_shared<Stack>(kLayers, kWidth), 192,
                  {.bucket_bytes = 2 * kWidth * kWidth * sizeof(float), .overlap = overlap});
  job.backend = fast;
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
  trainers.emplace("free", trainer_with(0, Overlap::backward));
  for (const Overlap overlap : {Overlap::none, Overlap::backward, Overlap::full}) {
    trainers.emplace(name_of(overlap), trainer_with(link_ms, overlap));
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
  state.counters["all_hidden_when_full"] = median("full", &Summary::overlap);
  state.counters["all_hidden_when_none"] = median("none", &Summary::overlap);
  for (const std::string name : {"none", "backward"}) {
    state.counters["exposed_over_growth_" + name] =
        (median(name, &Summary::exposed_ms) - median("free", &Summary::exposed_ms)) /
        ((ms[name] - ms["free"]) / kSteps);
  }
}
RACE(overlap_on_a_simulated_link, 7)->Arg(50)->Arg(100);

}  // namespace

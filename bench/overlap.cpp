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

/// Fetching weights takes as long as it would on the link.
class SlowMapper final : public Mapper {
 public:
  explicit SlowMapper(double seconds_per_byte) : seconds_per_byte_(seconds_per_byte) {}

  [[nodiscard]] std::int64_t granularity() const override { return fast_->granularity(); }
  Descriptor create(std::int64_t bytes) override { return fast_->create(bytes); }
  View map(const std::vector<Piece>& pieces, Access access) override { return fast_->map(pieces, access); }
  void copy(const View& to, const View& from) override {
    const auto arrival = std::chrono::steady_clock::now() +
                         std::chrono::duration<double>(seconds_per_byte_ * static_cast<double>(from.bytes()));
    fast_->copy(to, from);
    std::this_thread::sleep_until(arrival);
  }

 private:
  std::unique_ptr<Mapper> fast_ = host_mapper();
  double seconds_per_byte_;
};

class SlowBackend final : public Backend {
 public:
  SlowBackend(std::shared_ptr<Backend> fast, double seconds_per_byte, double fetch_seconds_per_byte)
      : fast_(std::move(fast)),
        seconds_per_byte_(seconds_per_byte),
        fetch_seconds_per_byte_(fetch_seconds_per_byte) {}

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
  std::unique_ptr<Mapper> make_mapper(c10::Device /*device*/, bool /*offloaded*/) override {
    return std::make_unique<SlowMapper>(fetch_seconds_per_byte_);
  }

 private:
  std::shared_ptr<Backend> fast_;
  double seconds_per_byte_;
  double fetch_seconds_per_byte_;
};

constexpr int kLayers = 48;
constexpr std::int64_t kWidth = 256;
constexpr int kSteps = 4;

constexpr std::int64_t kModelBytes = kLayers * kWidth * kWidth * sizeof(float);

/// On a link that takes `ms` to reduce the model, as long again to gather it, and `fetch_ms` to fetch it
/// once.
Trainer trainer_with(double ms, Options options, double fetch_ms = 0) {
  Job& job = *world().job();
  const auto fast = job.backend;
  job.backend = std::make_shared<SlowBackend>(fast, 1e-3 * ms / kModelBytes, 1e-3 * fetch_ms / kModelBytes);
  options.bucket_bytes = 2 * kModelBytes / kLayers;
  Trainer trainer(std::make_shared<Stack>(kLayers, kWidth), 192, options);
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
  trainers.emplace("free", trainer_with(0, {}));
  for (const Overlap overlap : {Overlap::none, Overlap::backward, Overlap::full}) {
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
  state.counters["all_hidden_when_full"] = median("full", &Summary::overlap);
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

// Whole steps, and what the engine's checks, profiler and growth cost them.
#include <fstream>

#include "bench/race.h"
#include "engine/shard/communicator.h"

namespace {

using namespace shardline;

/// The same sizes would leave a GPU idle.
std::int64_t scaled(std::int64_t size) { return world().device().is_cpu() ? size : 8 * size; }

/// Data parallelism as DDP does it, on the engine's own transport: all-reduce each gradient as it
/// arrives, clip, and run ATen's fused AdamW on everything.
class Unsharded {
 public:
  Unsharded(std::shared_ptr<Stack> model, std::int64_t rows)
      : model_(std::move(model)),
        weights_(model_->parameters()),
        device_(*world().job()),
        comm_(*world().job(), world().job()->team, device_, {}, 4 * weights_[0].numel()),
        done_(comm_.make_event()) {
    model_->to(world().device());
    batch_ = torch::randn({rows, weights_[0].size(1)}, world().device());
    for (const torch::Tensor& weight : weights_) {
      for (auto* list : {&gradients_, &firsts_, &seconds_}) list->push_back(torch::zeros_like(weight));
      counts_.push_back(torch::ones({}, world().device()));
      const View whole = View::of(gradients_.back());
      const Sum sum{whole.shard(world().rank(), world().size()), false};
      weight.register_hook([this, whole, sum](const torch::Tensor& gradient) {
        device_.kernels->pack(whole, View::of(gradient.contiguous()), false);
        comm_.reduce_scatter(-1, whole, sum, *done_);
        comm_.all_gather(-1, whole, *done_);
      });
    }
  }

  void step() {
    (model_->forward(batch_) / world().size()).backward();
    model_->zero_grad();
    comm_.wait(*done_);
    const torch::NoGradGuard no_grad;
    at::_foreach_mul_(gradients_,
                      torch::stack(at::_foreach_norm(gradients_)).norm().reciprocal().clamp_max(1));
    at::_fused_adamw_(weights_, gradients_, firsts_, seconds_, {}, counts_, 1e-4, 0.9, 0.999, 0.01, 1e-8,
                      false, false);
  }

 private:
  std::shared_ptr<Stack> model_;
  std::vector<torch::Tensor> weights_, gradients_, firsts_, seconds_, counts_;
  DeviceContext device_;
  Communicator comm_;
  std::unique_ptr<Event> done_;
  torch::Tensor batch_;
};

void step_against_all_reduce(benchmark::State& state) {
  const auto model = [](bool into_bucket) { return std::make_shared<Stack>(16, scaled(512), into_bucket); };
  Unsharded unsharded(model(false), scaled(32));
  Trainer one(model(false), scaled(32), {.stage = 1});
  Trainer two(model(false), scaled(32));
  Trainer direct(model(true), scaled(32));
  auto ms = race(state, {{"unsharded", [&] { unsharded.step(); }},
                         {"stage1", [&] { one.steps(); }},
                         {"stage2", [&] { two.steps(); }},
                         {"stage2_linear", [&] { direct.steps(); }}});
  for (const std::string name : {"stage1", "stage2", "stage2_linear"}) {
    state.counters[name + "_ratio"] = ms[name] / ms["unsharded"];
  }
}
RACE(step_against_all_reduce, 21);

void cost_of_audit_and_profiler(benchmark::State& state) {
  const auto model = [] { return std::make_shared<Stack>(16, scaled(256)); };
  Trainer plain(model(), scaled(128), {.audit_steps = 0});
  Trainer usual(model(), scaled(128));
  Trainer audited(model(), scaled(128), {.audit_steps = -1});
  Trainer profiled(model(), scaled(128), {.audit_steps = 0});
  std::map<std::string, double> ms;
  profiled.engine.profile([&] {
    ms = race(state, {{"plain", [&] { plain.steps(2); }},
                      {"default", [&] { usual.steps(2); }},
                      {"always_audited", [&] { audited.steps(2); }},
                      {"profiled", [&] { profiled.steps(2); }}});
  });
  for (const std::string name : {"default", "always_audited", "profiled"}) {
    state.counters[name + "_ratio"] = ms[name] / ms["plain"];
  }
}
RACE(cost_of_audit_and_profiler, 201);

/// A step with no forward: autograd only hands over gradients that exist already.
struct Bare {
  Bare(int tensors, std::int64_t width)
      : model(std::make_shared<Stack>(tensors, width)), trainer(model, 1), weights(model->parameters()) {
    for (const torch::Tensor& weight : weights) gradients.push_back(torch::ones_like(weight));
  }
  void step() {
    torch::autograd::backward(weights, gradients);
    trainer.engine.step();
  }

  std::shared_ptr<Stack> model;
  Trainer trainer;
  std::vector<torch::Tensor> weights, gradients;
};

void growth(benchmark::State& state) {
  Bare small(64, 256);
  Bare large(64, 810);
  Bare few(200, 32);
  Bare many(2000, 32);
  auto ms = race(state, {{"small", [&] { small.step(); }},
                         {"large", [&] { large.step(); }},
                         {"few", [&] { few.step(); }},
                         {"many", [&] { many.step(); }}});
  state.counters["ten_times_the_parameters"] = ms["large"] / ms["small"];
  state.counters["ten_times_the_tensors"] = ms["many"] / ms["few"];
}
RACE(growth, 15);

/// What all ranks have sent, headers included, with anything else on the loopback interface.
double loopback_bytes() {
  world().barrier();
  std::ifstream table("/proc/self/net/dev");
  double bytes = 0;
  for (std::string word; table >> word && word != "lo:";) {
  }
  table >> bytes;
  world().barrier();
  return bytes;
}

void traffic_over_gloo(benchmark::State& state) {
  if (!world().device().is_cpu() || !world().job()->network.one_machine || world().size() == 1) {
    return state.SkipWithError("needs CPU ranks on one host");
  }
  const char* chosen = std::getenv("SHARDLINE_TRANSPORT");
  const std::string before = chosen != nullptr ? chosen : "auto";
  ::setenv("SHARDLINE_TRANSPORT", "gloo", 1);
  Trainer trainer(std::make_shared<Stack>(16, 512), 8);
  ::setenv("SHARDLINE_TRANSPORT", before.c_str(), 1);
  const double start = loopback_bytes();
  while (state.KeepRunning()) trainer.steps();
  const double ideal = 2.0 * (world().size() - 1) * 16 * 512 * 512 * sizeof(float);
  state.counters["bytes_over_ideal"] =
      (loopback_bytes() - start) / static_cast<double>(state.iterations()) / ideal;
}
RACE(traffic_over_gloo, 10);

}  // namespace

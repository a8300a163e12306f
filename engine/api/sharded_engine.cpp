// The C++ interface, on the core.
#include "engine/checkpoint/weights.h"
#include "engine/core.h"
#include "engine/model/libtorch_sources.h"
#include "engine/util/failure.h"
#include "shardline/engine.h"

namespace shardline {
namespace {

/// The user's groups and state, with a step() that is the engine's.
class TakenOver final : public torch::optim::Optimizer {
 public:
  explicit TakenOver(Optimizer&& original) : Optimizer(std::move(original)) {}

  at::Tensor step(LossClosure closure) override {
    at::Tensor loss;
    if (closure) {
      const at::AutoGradMode differentiable(true);
      loss = closure();
    }
    core->step();
    return loss;
  }

  void save(torch::serialize::OutputArchive& /*archive*/) const override { refuse(); }
  void load(torch::serialize::InputArchive& /*archive*/) override { refuse(); }

  void give_back(Optimizer& original) {
    original.param_groups() = std::move(param_groups_);
    original.state() = std::move(state_);
  }

  Core* core = nullptr;

 private:
  [[noreturn]] static void refuse() {
    throw Error(
        "The optimizer's state is partitioned across the ranks. Use engine.save() and engine.load().");
  }
};

template <class Work>
void noting_errors(const Core& core, const Work& work) {
  try {
    work();
  } catch (...) {
    core.note(Failure::current());
    throw;
  }
}

}  // namespace

Engine::Engine(std::shared_ptr<torch::nn::Module> model, torch::optim::Optimizer&& optimizer,
               const World& world, const Options& options) {
  if (!model) throw std::invalid_argument("the model is null");
  const std::type_info& type = typeid(optimizer);
  auto taken = std::make_unique<TakenOver>(std::move(optimizer));
  try {
    core_ = std::make_unique<Core>(model_source(std::move(model)), optimizer_source(*taken, type),
                                   world.job(), options);
  } catch (...) {
    taken->give_back(optimizer);  // NOLINT(bugprone-use-after-move): this fills it again
    throw;
  }
  taken->core = core_.get();
  optimizer_ = std::move(taken);
}

Engine::Engine(Engine&& other) noexcept = default;
Engine& Engine::operator=(Engine&& other) noexcept = default;
Engine::~Engine() = default;

void Engine::guarded(const std::function<void()>& forward) {
  noting_errors(*core_, [&] {
    const Core::Forward scope(*core_);
    forward();
  });
}

at::Tensor Engine::place_tensor(const at::Tensor& tensor, const std::string& path) {
  return core_->place(tensor, path);
}

void Engine::backward(const at::Tensor& loss, const BackwardOptions& options) {
  noting_errors(
      *core_, [&] { core_->backward(loss, options, [&](const at::Tensor& seed) { loss.backward(seed); }); });
}

StepResult Engine::step() { return core_->step(); }
torch::optim::Optimizer& Engine::optimizer() { return *optimizer_; }
void Engine::set_max_grad_norm(std::optional<double> norm) { core_->set_max_grad_norm(norm); }
void Engine::save(const std::filesystem::path& folder, const std::string& extra) {
  core_->save(folder, extra);
}
std::string Engine::load(const std::filesystem::path& folder) { return core_->load(folder); }
void Engine::export_weights(const std::filesystem::path& file) { core_->export_weights(file); }
Memory Engine::memory() const { return core_->memory(); }
void Engine::wait_for_parameters() { core_->wait_for_parameters(); }
void Engine::ignore(const at::Tensor& tensor) { core_->ignore(tensor); }

Profile Engine::profile(const std::function<void()>& steps) {
  core_->start_profile();
  try {
    steps();
  } catch (...) {
    core_->abandon_profile();
    throw;
  }
  return core_->finish_profile();
}

void load_weights(torch::nn::Module& model, const std::filesystem::path& source) {
  read_weights(registry_of(model), source);
}

}  // namespace shardline

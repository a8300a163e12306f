// The C++ interface, on the core.
#include "engine/core.h"
#include "engine/model/libtorch_sources.h"
#include "engine/util/failure.h"
#include "engine/world/preemption.h"
#include "shardline/engine.h"

namespace shardline {
namespace {

/// The user's groups and state, with a step() that is the engine's.
class TakenOver final : public torch::optim::Optimizer {
 public:
  TakenOver(Optimizer&& original, const std::type_info& type, int index)
      : Optimizer(std::move(original)), type_(type), index_(index) {}

  at::Tensor step(LossClosure closure) override {
    at::Tensor loss;
    if (closure) {
      const at::AutoGradMode differentiable(true);
      loss = closure();
    }
    core->step({.optimizer = index_});
    return loss;
  }

  void save(torch::serialize::OutputArchive& archive) const override {
    const std::vector<ParameterState> state = core->whole_state(index_, "torch::save(optimizer)");
    const auto stock = stock_twin(*this, type_);
    optimizer_source(*stock, type_)->show_state(state);
    stock->save(archive);
  }

  /// The engine takes its share of the state at the next collective call.
  void load(torch::serialize::InputArchive& archive) override {
    const auto stock = stock_twin(*this, type_);
    stock->load(archive);
    state_ = std::move(stock->state());
    for (std::size_t g = 0; g < param_groups_.size(); ++g)
      param_groups_[g].set_options(stock->param_groups()[g].options().clone());
  }

  void give_back(Optimizer& original) {
    original.param_groups() = std::move(param_groups_);
    original.state() = std::move(state_);
  }

  Core* core = nullptr;

 private:
  const std::type_info& type_;
  int index_;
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
               const World& world, const Options& options)
    : Engine(std::move(model), std::vector<OptimizerRef>{std::move(optimizer)}, world, options) {}

Engine::Engine(std::shared_ptr<torch::nn::Module> model, const std::vector<OptimizerRef>& optimizers,
               const World& world, const Options& options) {
  if (!model) throw std::invalid_argument("the model is null");
  std::vector<std::unique_ptr<TakenOver>> taken;
  OptimizerSources sources;
  for (const OptimizerRef& given : optimizers) {
    torch::optim::Optimizer& optimizer = given.get();
    const std::type_info& type = typeid(optimizer);
    taken.push_back(std::make_unique<TakenOver>(std::move(optimizer), type, static_cast<int>(taken.size())));
    sources.push_back(optimizer_source(*taken.back(), type, options.rule));
  }
  try {
    core_ = std::make_unique<Core>(model_source(std::move(model)), std::move(sources), world.job(), options);
  } catch (...) {
    for (std::size_t i = 0; i < taken.size(); ++i) taken[i]->give_back(optimizers[i].get());
    throw;
  }
  for (std::unique_ptr<TakenOver>& optimizer : taken) {
    optimizer->core = core_.get();
    optimizers_.push_back(std::move(optimizer));
  }
}

Engine::Engine(std::shared_ptr<torch::nn::Module> model, const World& world, const Options& options) {
  if (!model) throw std::invalid_argument("the model is null");
  std::vector<at::Tensor> frozen = model->parameters();
  std::erase_if(frozen, [](const at::Tensor& tensor) { return !tensor.requires_grad() || owner_of(tensor); });
  for (const at::Tensor& tensor : frozen) tensor.set_requires_grad(false);
  try {
    core_ = std::make_unique<Core>(model_source(std::move(model)), OptimizerSources(), world.job(), options);
  } catch (...) {
    for (const at::Tensor& tensor : frozen) tensor.set_requires_grad(true);
    throw;
  }
}

Engine::Engine(Engine&& other) noexcept = default;
Engine& Engine::operator=(Engine&& other) noexcept = default;

Engine::~Engine() {
  // A forked child has none of the engine's threads, so it must not wait for them to end.
  if (core_ && core_->job().team.watchdog().inherited()) std::ignore = core_.release();
}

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

StepResult Engine::step() try { return core_->step({}); } catch (const c10::OutOfMemoryError&) {
  core_->note(Failure::current());
  throw;
}

torch::optim::Optimizer& Engine::optimizer() {
  if (optimizers_.empty()) throw Error("optimizer(): this engine was made without one.");
  return *optimizers_.front();
}

std::vector<torch::optim::Optimizer*> Engine::optimizers() {
  std::vector<torch::optim::Optimizer*> all;
  for (const auto& optimizer : optimizers_) all.push_back(optimizer.get());
  return all;
}

std::vector<std::string> Engine::rules() const {
  std::vector<std::string> rules;
  for (int o = 0; o < std::ssize(optimizers_); ++o) rules.emplace_back(name_of(core_->rule(o)));
  return rules;
}

std::map<std::string, at::Tensor> Engine::master_weights() {
  std::map<std::string, at::Tensor> weights;
  for (const NamedTensor& entry : core_->master_weights()) weights[entry.name] = entry.tensor;
  return weights;
}

bool Engine::save_if_preempted(const std::filesystem::path& folder, const std::string& extra,
                               const SaveOptions& options) {
  if (!preempted(core_->job())) return false;
  save(folder, extra, options).wait();
  return true;
}

void Engine::set_max_grad_norm(std::optional<double> norm) { core_->set_max_grad_norm(norm); }
Memory Engine::memory() const { return core_->memory(); }
std::vector<std::string> Engine::quantized() { return core_->quantized(); }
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

}  // namespace shardline

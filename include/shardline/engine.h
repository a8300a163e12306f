#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>
#include <torch/optim/optimizer.h>

#include <filesystem>
#include <functional>
#include <map>
#include <optional>

#include "shardline/batch.h"
#include "shardline/checkpoint.h"
#include "shardline/errors.h"
#include "shardline/memory.h"
#include "shardline/options.h"
#include "shardline/profile.h"
#include "shardline/step_result.h"
#include "shardline/world.h"

namespace shardline {

class Core;

/// One of several optimizers that an engine is to take over, as in `{AdamW(a), RMSprop(b)}`.
class OptimizerRef {
 public:
  OptimizerRef(torch::optim::Optimizer&& optimizer) : optimizer_(&optimizer) {}
  [[nodiscard]] torch::optim::Optimizer& get() const { return *optimizer_; }

 private:
  torch::optim::Optimizer* optimizer_;
};

/// All of ShardedEngine that does not depend on the model's type.
class Engine {
 public:
  /// Collective. Moves the model to the rank's device, starts all ranks from rank 0's weights, and
  /// takes over the optimizer, which must be LibTorch's Adam, AdamW, SGD, RMSprop or Adagrad.
  Engine(std::shared_ptr<torch::nn::Module> model, torch::optim::Optimizer&& optimizer, const World& world,
         const Options& options = {});
  Engine(std::shared_ptr<torch::nn::Module> model, const std::vector<OptimizerRef>& optimizers,
         const World& world, const Options& options = {});
  /// A companion, such as a teacher: freezes the model, and partitions, packs or offloads it.
  Engine(std::shared_ptr<torch::nn::Module> model, const World& world, const Options& options = {});
  Engine(Engine&& other) noexcept;
  Engine& operator=(Engine&& other) noexcept;
  ~Engine();

  /// Collective. Gradients add up until step(), and are averaged over ranks.
  void backward(const at::Tensor& loss, const BackwardOptions& options = {});

  /// Collective. Clips, updates, and clears the gradients.
  StepResult step();

  /// The first optimizer, for schedulers and the plain loop. Its step() updates its own parameters.
  /// torch::save() of it is collective, and writes what a plain optimizer loads.
  torch::optim::Optimizer& optimizer();
  /// All of them, in the order in which they were given.
  [[nodiscard]] std::vector<torch::optim::Optimizer*> optimizers();
  /// How each optimizer's update is divided among the ranks: "fused", "by slice" or "by tensor".
  [[nodiscard]] std::vector<std::string> rules() const;

  /// Collective. The model's parameters and buffers in host memory, with fp32 master weights.
  std::map<std::string, at::Tensor> master_weights();

  /// Changes the clipping for the steps that follow.
  void set_max_grad_norm(std::optional<double> norm);

  /// Collective. Replaces the checkpoint in `folder` atomically. `extra` is JSON; rank 0's is kept.
  PendingSave save(const std::filesystem::path& folder, const std::string& extra = "null",
                   const SaveOptions& options = {});

  /// Collective. Returns the JSON that was saved as `extra`, and puts the tensors that were saved
  /// beside it in `tensors`, on the CPU.
  std::string load(const std::filesystem::path& folder, std::map<std::string, at::Tensor>* tensors = nullptr);

  /// Collective. Writes the model as one ordinary .safetensors file, or as a folder of them.
  void export_weights(const std::filesystem::path& file, const ExportOptions& options = {});

  /// Call it after each step, and stop if it returns true. If any rank had received SIGTERM or SIGUSR1
  /// before that step, all ranks save() and wait for it. From the first call on, those signals do not end
  /// the process.
  bool save_if_preempted(const std::filesystem::path& folder, const std::string& extra = "null",
                         const SaveOptions& options = {});

  /// The bytes that the engine holds on this rank.
  [[nodiscard]] Memory memory() const;
  /// The names of the weights that `quantize` holds packed.
  [[nodiscard]] std::vector<std::string> quantized();

  /// Records the steps that `steps` takes.
  Profile profile(const std::function<void()>& steps);

  /// Makes all later work wait until the last step's weights have arrived.
  void wait_for_parameters();

  /// Exempts from the placement rule a tensor that has no path in the model.
  void ignore(const at::Tensor& tensor);

  /// Moves the tensors in `batch` to the rank's device, and casts floating ones in 16 bits.
  template <class Batch>
  [[nodiscard]] auto place(const Batch& batch) {
    return detail::map_tensors(batch, "", [this](const at::Tensor& tensor, const std::string& path) {
      return place_tensor(tensor, path);
    });
  }

 protected:
  /// Runs `forward` under the placement guard and the profiler.
  void guarded(const std::function<void()>& forward);

 private:
  at::Tensor place_tensor(const at::Tensor& tensor, const std::string& path);

  std::vector<std::unique_ptr<torch::optim::Optimizer>> optimizers_;
  std::unique_ptr<Core> core_;
};

/// Trains any torch::nn::Module with its optimizer state (stage 1), gradients (2) and weights (3)
/// partitioned across ranks. `Model` is deduced.
template <class Model>
class ShardedEngine : public Engine {
 public:
  ShardedEngine(std::shared_ptr<Model> model, torch::optim::Optimizer&& optimizer, const World& world,
                const Options& options = {})
      : Engine(model, std::move(optimizer), world, options), model_(std::move(model)) {}

  ShardedEngine(const torch::nn::ModuleHolder<Model>& model, torch::optim::Optimizer&& optimizer,
                const World& world, const Options& options = {})
      : ShardedEngine(model.ptr(), std::move(optimizer), world, options) {}

  ShardedEngine(std::shared_ptr<Model> model, const std::vector<OptimizerRef>& optimizers, const World& world,
                const Options& options = {})
      : Engine(model, optimizers, world, options), model_(std::move(model)) {}

  ShardedEngine(const torch::nn::ModuleHolder<Model>& model, const std::vector<OptimizerRef>& optimizers,
                const World& world, const Options& options = {})
      : ShardedEngine(model.ptr(), optimizers, world, options) {}

  ShardedEngine(std::shared_ptr<Model> model, const World& world, const Options& options = {})
      : Engine(model, world, options), model_(std::move(model)) {}

  ShardedEngine(const torch::nn::ModuleHolder<Model>& model, const World& world, const Options& options = {})
      : ShardedEngine(model.ptr(), world, options) {}

  /// Places the inputs, then calls the model.
  template <class... Inputs>
  auto forward(Inputs&&... inputs) {
    const auto call = [&] { return model_->forward(placed(std::forward<Inputs>(inputs))...); };
    if constexpr (std::is_void_v<decltype(call())>) {
      guarded(call);
    } else {
      std::optional<decltype(call())> output;
      guarded([&] { output.emplace(call()); });
      return std::move(*output);
    }
  }

 private:
  template <class Input>
  decltype(auto) placed(Input&& input) {
    if constexpr (detail::holds_tensors<std::remove_cvref_t<Input>>()) {
      return place(input);
    } else {
      return std::forward<Input>(input);
    }
  }

  std::shared_ptr<Model> model_;
};

/// Copies the weights and buffers of a checkpoint, a .safetensors file, an index or a Transformers
/// folder into `model`. Local, and needs no engine. Nothing changes unless every name and shape fits.
IncompatibleKeys load_weights(torch::nn::Module& model, const std::filesystem::path& source,
                              const LoadWeightsOptions& options = {});

}  // namespace shardline

#include <torch/nn/module.h>

#include "engine/model/libtorch_sources.h"

namespace shardline {
namespace {

class ModuleSource final : public ModelSource {
 public:
  explicit ModuleSource(std::shared_ptr<torch::nn::Module> model) : model_(std::move(model)) {}
  Registry registry(bool /*with_names*/) override { return registry_of(*model_); }

  PackingHints packing_hints() override {
    PackingHints hints;
    for (const auto& module : model_->named_modules()) {
      const auto is_of = [&](const char* kind) {
        return module.value()->name().find(kind) != std::string::npos;
      };
      if (std::ranges::none_of(std::array{"Embedding", "Norm", "Router", "RNN", "LSTM", "GRU"}, is_of))
        continue;
      for (const std::string& name : module.value()->named_parameters(false).keys())
        hints.exempt.push_back(module.key().empty() ? name : module.key() + "." + name);
    }
    return hints;
  }

 private:
  std::shared_ptr<torch::nn::Module> model_;
};

}  // namespace

Registry registry_of(const torch::nn::Module& model) {
  Registry registry;
  for (const auto& item : model.named_parameters()) registry.parameters.push_back({item.key(), item.value()});
  for (const auto& item : model.named_buffers()) registry.buffers.push_back({item.key(), item.value()});
  return registry;
}

std::unique_ptr<ModelSource> model_source(std::shared_ptr<torch::nn::Module> model) {
  return std::make_unique<ModuleSource>(std::move(model));
}

}  // namespace shardline

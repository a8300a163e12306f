#include "engine/model/libtorch_sources.h"

#include <c10/util/Type.h>
#include <nlohmann/json.hpp>
#include <torch/nn/module.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include "engine/util/text.h"

namespace shardline {
namespace {

namespace optim = torch::optim;
using kernels::Hyper;
using nlohmann::json;

class ModuleSource final : public ModelSource {
 public:
  explicit ModuleSource(std::shared_ptr<torch::nn::Module> model) : model_(std::move(model)) {}
  Registry registry(bool /*with_names*/) override { return registry_of(*model_); }

 private:
  std::shared_ptr<torch::nn::Module> model_;
};

template <class Options>
Hyper hyper_of(const Options& o) {
  if constexpr (std::is_same_v<Options, optim::SGDOptions>) {
    return {.lr = o.lr(),
            .weight_decay = o.weight_decay(),
            .momentum = o.momentum(),
            .dampening = o.dampening(),
            .nesterov = o.nesterov()};
  } else {
    if (o.amsgrad()) throw std::invalid_argument("amsgrad is not supported. Turn it off.");
    return {.lr = o.lr(),
            .weight_decay = o.weight_decay(),
            .beta1 = std::get<0>(o.betas()),
            .beta2 = std::get<1>(o.betas()),
            .eps = o.eps(),
            .adam = true,
            .decoupled = std::is_same_v<Options, optim::AdamWOptions>};
  }
}

template <class Options, class State>
class StockSource final : public OptimizerSource {
 public:
  explicit StockSource(optim::Optimizer& optimizer) : optimizer_(optimizer) {}

  std::vector<ParameterGroup> groups() override {
    std::vector<ParameterGroup> groups;
    for (auto& group : optimizer_.param_groups()) {
      groups.push_back({hyper_of(options_of(group)), group.params()});
    }
    return groups;
  }

  std::vector<PriorState> state() override {
    std::vector<PriorState> states;
    if (optimizer_.state().empty()) return states;
    for (const auto& group : optimizer_.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        const auto found = optimizer_.state().find(parameter.unsafeGetTensorImpl());
        if (found == optimizer_.state().end()) continue;
        const auto& state = dynamic_cast<const State&>(*found->second);
        if constexpr (kSgd) {
          states.push_back({parameter, 1, state.momentum_buffer(), {}});
        } else {
          states.push_back({parameter, state.step(), state.exp_avg(), state.exp_avg_sq()});
        }
      }
    }
    return states;
  }

  void clear_state() override { optimizer_.state().clear(); }

  std::string settings() override {
    json all = json::array();
    for (auto& group : optimizer_.param_groups()) {
      const Hyper h = hyper_of(options_of(group));
      all.push_back(kSgd
                        ? json{{"momentum", h.momentum}, {"dampening", h.dampening}, {"nesterov", h.nesterov}}
                        : json{{"betas", {h.beta1, h.beta2}}, {"eps", h.eps}});
      all.back().update({{"lr", h.lr}, {"weight_decay", h.weight_decay}});
    }
    return all.dump();
  }

  void set_settings(const std::string& settings, bool dry_run) override {
    const json all = json::parse(settings);
    for (std::size_t g = 0; g < all.size(); ++g) {
      Options& present = options_of(optimizer_.param_groups().at(g));
      Options copy = present;
      Options& o = dry_run ? copy : present;
      const json& saved = all[g];
      if (saved.value("maximize", false)) {
        throw std::invalid_argument("LibTorch's optimizers have no maximize.");
      }
      o.lr(saved.at("lr").get<double>()).weight_decay(saved.at("weight_decay").get<double>());
      if constexpr (kSgd) {
        o.momentum(saved.at("momentum").get<double>()).dampening(saved.at("dampening").get<double>());
        o.nesterov(saved.at("nesterov").get<bool>());
      } else {
        o.betas(saved.at("betas").get<std::tuple<double, double>>()).eps(saved.at("eps").get<double>());
      }
    }
  }

 private:
  static constexpr bool kSgd = std::is_same_v<Options, optim::SGDOptions>;
  static Options& options_of(optim::OptimizerParamGroup& group) {
    return dynamic_cast<Options&>(group.options());
  }

  optim::Optimizer& optimizer_;
};

class UnsupportedSource final : public OptimizerSource {
 public:
  explicit UnsupportedSource(std::string name) : name_(std::move(name)) {}
  /// Refusing here, and not at once, lets the other ranks hear of it.
  std::vector<ParameterGroup> groups() override {
    throw std::invalid_argument(text("{} is not supported. Use a stock Adam, AdamW or SGD.", name_));
  }
  std::vector<PriorState> state() override { return {}; }
  void clear_state() override {}
  std::string settings() override { return "[]"; }
  void set_settings(const std::string& /*json*/, bool /*dry_run*/) override {}

 private:
  std::string name_;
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

std::unique_ptr<OptimizerSource> optimizer_source(optim::Optimizer& optimizer, const std::type_info& type) {
  if (type == typeid(optim::AdamW)) {
    return std::make_unique<StockSource<optim::AdamWOptions, optim::AdamWParamState>>(optimizer);
  }
  if (type == typeid(optim::Adam)) {
    return std::make_unique<StockSource<optim::AdamOptions, optim::AdamParamState>>(optimizer);
  }
  if (type == typeid(optim::SGD)) {
    return std::make_unique<StockSource<optim::SGDOptions, optim::SGDParamState>>(optimizer);
  }
  return std::make_unique<UnsupportedSource>(c10::demangle(type.name()));
}

}  // namespace shardline

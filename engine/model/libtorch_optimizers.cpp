#include <c10/util/Type.h>
#include <nlohmann/json.hpp>

#include "engine/model/libtorch_classes.h"
#include "engine/model/libtorch_sources.h"
#include "engine/util/digest.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

namespace optim = torch::optim;
using nlohmann::json;

void* key_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

/// An optimizer that the engine does not know. Refusing in rule(), and not at once, lets the other
/// ranks hear of it.
class LibTorchSource : public OptimizerSource {
 public:
  LibTorchSource(optim::Optimizer& optimizer, std::string name)
      : optimizer_(optimizer), name_(std::move(name)) {}

  std::string name() override { return name_; }
  Rule rule() override {
    throw std::invalid_argument(
        text("{} is not supported. Use LibTorch's Adam, AdamW, SGD, RMSprop or Adagrad.", name_));
  }
  std::uint64_t membership() override {
    Digest digest;
    for (const auto& group : optimizer_.param_groups()) {
      for (const at::Tensor& parameter : group.params()) digest.add(key_of(parameter));
    }
    return digest.value();
  }
  std::vector<ParameterGroup> groups() override { return {}; }
  std::string settings() override { return "[]"; }
  void set_settings(const std::string& /*json*/, bool /*dry_run*/) override {}
  std::vector<ParameterState> state() override { return {}; }
  void show_state(const std::vector<ParameterState>& /*states*/) override {}
  void show_steps(const std::vector<at::Tensor>& /*parameters*/,
                  const std::vector<std::int64_t>& /*steps*/) override {}
  LocalStep step_local(const std::vector<at::Tensor>& /*own*/) override { return {}; }
  void set_local_state(const ParameterState& /*state*/) override {}

 protected:
  optim::Optimizer& optimizer_;
  std::string name_;
};

template <class Class>
class StockSource final : public LibTorchSource {
  using Options = Class::Options;
  using State = Class::State;
  static constexpr bool kSgd = std::is_same_v<Class, libtorch::Sgd>;
  static constexpr bool kAdam = requires(Options o) { o.amsgrad(); };

 public:
  StockSource(optim::Optimizer& optimizer, std::optional<Rule> rule)
      : LibTorchSource(optimizer, Class::kName),
        rule_(rule.value_or(can_fuse() ? Rule::fused : Rule::by_slice)) {}

  /// All of these classes are elementwise.
  Rule rule() override {
    if (rule_ != Rule::fused || can_fuse()) return rule_;
    throw std::invalid_argument(text(
        "{} cannot be fused: only Adam, AdamW and SGD can, without amsgrad. Leave the rule unset.", name_));
  }

  std::vector<ParameterGroup> groups() override {
    if (rule_ == Rule::fused && !can_fuse()) {
      throw std::invalid_argument("amsgrad was turned on after wrapping. Set it from the start.");
    }
    std::vector<ParameterGroup> groups;
    for (auto& group : optimizer_.param_groups())
      groups.push_back({hyper_of(options_of(group)), group.params()});
    return groups;
  }

  std::string settings() override {
    json all = json::array();
    for (auto& group : optimizer_.param_groups()) {
      json& one = all.emplace_back(json::object());
      visit_settings(options_of(group), [&](const char* name, const auto& value) { one[name] = value; });
    }
    return all.dump();
  }

  void set_settings(const std::string& settings, bool dry_run) override {
    const json all = json::parse(settings);
    for (std::size_t g = 0; g < all.size(); ++g) {
      Options& present = options_of(optimizer_.param_groups().at(g));
      Options copy = present;
      if (all[g].value("maximize", false))
        throw std::invalid_argument("LibTorch's optimizers have no maximize.");
      visit_settings(dry_run ? copy : present,
                     [&](const char* name, auto& value) { all[g].at(name).get_to(value); });
    }
  }

  std::vector<ParameterState> state() override {
    std::vector<ParameterState> states;
    for (const auto& group : optimizer_.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        const auto found = optimizer_.state().find(key_of(parameter));
        if (found != optimizer_.state().end()) states.push_back(ours(parameter, *found->second));
      }
    }
    return states;
  }

  void show_state(const std::vector<ParameterState>& states) override {
    for (const ParameterState& state : states) {
      optimizer_.state().erase(key_of(state.parameter));
      if (!state.slots.empty()) optimizer_.state()[key_of(state.parameter)] = theirs(state);
    }
  }

  void show_steps(const std::vector<at::Tensor>& parameters,
                  const std::vector<std::int64_t>& steps) override {
    if constexpr (!kSgd) {
      for (std::size_t i = 0; i < parameters.size(); ++i) {
        dynamic_cast<State&>(*optimizer_.state().at(key_of(parameters[i]))).step(steps[i]);
      }
    }
  }

  LocalStep step_local(const std::vector<at::Tensor>& own) override {
    std::vector<optim::OptimizerParamGroup> groups = optimizer_.param_groups();
    // Adagrad's constructor makes state for all that it is given.
    for (auto& group : groups)
      std::erase_if(group.params(), [](const at::Tensor& parameter) { return !parameter.grad().defined(); });
    typename Class::Optimizer stock(groups, dynamic_cast<const Options&>(optimizer_.defaults()));
    for (const at::Tensor& parameter : own) {
      const ParameterState& state = local_state_[key_of(parameter)];
      if (!state.slots.empty()) stock.state()[key_of(parameter)] = theirs(state);
    }
    stock.step();
    LocalStep step;
    for (const at::Tensor& parameter : own) {
      const auto found = stock.state().find(key_of(parameter));
      if (found != stock.state().end())
        set_local_state(step.states.emplace_back(ours(parameter, *found->second)));
    }
    return step;
  }

  void set_local_state(const ParameterState& state) override {
    local_state_[key_of(state.parameter)] = state;
  }

 private:
  static Options& options_of(optim::OptimizerParamGroup& group) {
    return dynamic_cast<Options&>(group.options());
  }

  static void visit_settings(Options& options, const auto& visit) {
    visit("lr", options.lr());
    visit("weight_decay", options.weight_decay());
    Class::settings(options, visit);
  }

  bool can_fuse() {
    if constexpr (kAdam) {
      return std::ranges::none_of(optimizer_.param_groups(),
                                  [](auto& group) { return options_of(group).amsgrad(); });
    }
    return kSgd;
  }

  static kernels::Hyper hyper_of(const Options& o) {
    kernels::Hyper hyper{.lr = o.lr(), .weight_decay = o.weight_decay()};
    if constexpr (kSgd) {
      hyper.momentum = o.momentum();
      hyper.dampening = o.dampening();
      hyper.nesterov = o.nesterov();
    } else if constexpr (kAdam) {
      hyper.algorithm =
          std::is_same_v<Class, libtorch::AdamW> ? kernels::Algorithm::adamw : kernels::Algorithm::adam;
      std::tie(hyper.beta1, hyper.beta2) = o.betas();
      hyper.eps = o.eps();
    }
    return hyper;
  }

  static ParameterState ours(const at::Tensor& parameter, optim::OptimizerParamState& held) {
    auto& state = dynamic_cast<State&>(held);
    ParameterState result{parameter, -1};
    if constexpr (!kSgd) result.steps = state.step();
    Class::slots(state, [&](const char* name, const at::Tensor& slot) {
      if (slot.defined()) result.slots[name] = slot;
    });
    return result;
  }

  static std::unique_ptr<State> theirs(const ParameterState& state) {
    auto result = std::make_unique<State>();
    if constexpr (!kSgd) result->step(state.steps);
    Class::slots(*result, [&](const char* name, at::Tensor& slot) {
      if (state.slots.contains(name)) slot = state.slots.at(name);
    });
    return result;
  }

  Rule rule_;
  std::unordered_map<void*, ParameterState> local_state_;
};

}  // namespace

std::unique_ptr<OptimizerSource> optimizer_source(optim::Optimizer& optimizer, const std::type_info& type,
                                                  std::optional<Rule> rule) {
  std::unique_ptr<OptimizerSource> source =
      std::make_unique<LibTorchSource>(optimizer, c10::demangle(type.name()));
  libtorch::with_class(
      type, [&]<class Class>(Class) { source = std::make_unique<StockSource<Class>>(optimizer, rule); });
  return source;
}

std::unique_ptr<optim::Optimizer> stock_twin(const optim::Optimizer& optimizer, const std::type_info& type) {
  std::unique_ptr<optim::Optimizer> twin;
  libtorch::with_class(type, [&]<class Class>(Class) {
    // Groups that are added later get no state, where Adagrad's constructor would allocate it.
    twin = std::make_unique<typename Class::Optimizer>(
        std::vector<optim::OptimizerParamGroup>(), dynamic_cast<const Class::Options&>(optimizer.defaults()));
  });
  for (const auto& group : optimizer.param_groups()) twin->add_param_group(group);
  return twin;
}

}  // namespace shardline

// What differs between LibTorch's optimizers: their settings and slots, under the names that Python uses.
#pragma once

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

namespace shardline::libtorch {

namespace optim = torch::optim;

template <class OptimizerClass, class OptionsClass, class StateClass>
struct Classes {
  using Optimizer = OptimizerClass;
  using Options = OptionsClass;
  using State = StateClass;
};

template <class Optimizer, class Options, class State>
struct AdamLike : Classes<Optimizer, Options, State> {
  static void settings(Options& o, const auto& visit) {
    visit("betas", o.betas());
    visit("eps", o.eps());
  }
  static void slots(State& s, const auto& visit) {
    visit("exp_avg", s.exp_avg());
    visit("exp_avg_sq", s.exp_avg_sq());
    visit("max_exp_avg_sq", s.max_exp_avg_sq());
  }
};

struct Adam : AdamLike<optim::Adam, optim::AdamOptions, optim::AdamParamState> {
  static constexpr const char* kName = "Adam";
};

struct AdamW : AdamLike<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState> {
  static constexpr const char* kName = "AdamW";
};

struct Sgd : Classes<optim::SGD, optim::SGDOptions, optim::SGDParamState> {
  static constexpr const char* kName = "SGD";
  static void settings(Options& o, const auto& visit) {
    visit("momentum", o.momentum());
    visit("dampening", o.dampening());
    visit("nesterov", o.nesterov());
  }
  static void slots(State& s, const auto& visit) { visit("momentum_buffer", s.momentum_buffer()); }
};

struct RmsProp : Classes<optim::RMSprop, optim::RMSpropOptions, optim::RMSpropParamState> {
  static constexpr const char* kName = "RMSprop";
  static void settings(Options& o, const auto& visit) {
    visit("alpha", o.alpha());
    visit("eps", o.eps());
    visit("momentum", o.momentum());
    visit("centered", o.centered());
  }
  static void slots(State& s, const auto& visit) {
    visit("square_avg", s.square_avg());
    visit("momentum_buffer", s.momentum_buffer());
    visit("grad_avg", s.grad_avg());
  }
};

struct Adagrad : Classes<optim::Adagrad, optim::AdagradOptions, optim::AdagradParamState> {
  static constexpr const char* kName = "Adagrad";
  static void settings(Options& o, const auto& visit) {
    visit("lr_decay", o.lr_decay());
    visit("initial_accumulator_value", o.initial_accumulator_value());
    visit("eps", o.eps());
  }
  static void slots(State& s, const auto& visit) { visit("sum", s.sum()); }
};

/// Calls `visit` with the one of the structs above that describes `type`, if any.
template <class Visit>
void with_class(const std::type_info& type, const Visit& visit) {
  const auto offer = [&]<class Class>(Class described) {
    if (type == typeid(typename Class::Optimizer)) visit(described);
  };
  offer(Adam());
  offer(AdamW());
  offer(Sgd());
  offer(RmsProp());
  offer(Adagrad());
}

}  // namespace shardline::libtorch

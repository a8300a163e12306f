// The maths of a step, written once for the CPU and for CUDA.
#pragma once

#include <cmath>

#include "kernels/formats.h"

namespace shardline::kernels {

constexpr double kInitialLossScale = 65536;
constexpr std::int32_t kLossScaleGrowthInterval = 2000;
/// Below this, fp16 gradients underflow wholesale, so the engine stops instead.
constexpr double kSmallestLossScale = 1.0 / 64;
constexpr double kLargestLossScale = 0x1p32;

/// An update rule, numbered by the moments that it keeps.
enum class Rule : std::uint8_t { sgd, momentum, adam };

/// Calls `body` with the rule of `args` as a constant.
template <class Body>
void with_rule(const UpdateArgs& args, Body&& body) {
  if (args.second != nullptr) {
    body(std::integral_constant<Rule, Rule::adam>{});
  } else if (args.first != nullptr) {
    body(std::integral_constant<Rule, Rule::momentum>{});
  } else {
    body(std::integral_constant<Rule, Rule::sgd>{});
  }
}

template <Rule R, class Real>
SHARDLINE_INLINE Real updated(const Coefficients<Real>& c, Real weight, Real gradient,
                              [[maybe_unused]] Real& first, [[maybe_unused]] Real& second) {
  const Real g = gradient * c.grad_scale + c.l2 * weight;
  if constexpr (R == Rule::sgd) {
    return weight - c.step_size * g;
  } else {
    const Real m = c.keep1 * first + c.take1 * g;
    first = m;
    if constexpr (R == Rule::momentum) {
      return weight - c.step_size * (c.use_grad * g + c.use_momentum * m);
    } else {
      const Real v = c.keep2 * second + c.take2 * g * g;
      second = v;
      return weight * c.decay - c.step_size * m / (std::sqrt(v) * c.bias2 + c.eps);
    }
  }
}

template <class Real>
SHARDLINE_INLINE Coefficients<Real> rounded_to(const Coefficients<double>& c) {
  return {Real(c.grad_scale), Real(c.l2),           Real(c.decay), Real(c.step_size), Real(c.keep1),
          Real(c.take1),      Real(c.keep2),        Real(c.take2), Real(c.bias2),     Real(c.eps),
          Real(c.use_grad),   Real(c.use_momentum), c.active};
}

/// The first half of the decision: the norm, clipping, skipping and the next loss scale.
SHARDLINE_INLINE void decide_step(const DecideArgs& args) {
  Control& control = *args.control;
  double squares = 0;
  for (int rank = 0; rank < args.ranks; ++rank) squares += args.squares[rank * kPack];
  const double unscale = 1 / (args.divisor * control.loss_scale);
  control.grad_norm = std::sqrt(squares) * unscale;
  const bool finite = control.grad_norm < HUGE_VAL;  // false for NaN too
  const double clip = args.max_norm / (control.grad_norm + 1e-6);
  control.grad_scale = unscale * (clip < 1 ? clip : 1);
  control.applied = finite ? 1 : 0;
  control.skipped_in_a_row = finite ? 0 : control.skipped_in_a_row + 1;
  if (!args.dynamic_scale) return;
  control.good_steps = finite ? control.good_steps + 1 : 0;
  if (!finite && control.loss_scale > kSmallestLossScale) control.loss_scale /= 2;
  if (control.good_steps >= kLossScaleGrowthInterval) {
    control.good_steps = 0;
    if (control.loss_scale < kLargestLossScale) control.loss_scale *= 2;
  }
}

/// The second half: one parameter's step count and coefficients.
SHARDLINE_INLINE void decide_parameter(const DecideArgs& args, std::int64_t parameter) {
  Coefficients<double> c{};
  c.active = args.control->applied != 0 && args.group_of[parameter] >= 0;
  if (c.active) {
    const Hyper& h = args.groups[args.group_of[parameter]];
    c.grad_scale = h.maximize ? -args.control->grad_scale : args.control->grad_scale;
    c.l2 = h.decoupled ? 0 : h.weight_decay;
    c.decay = h.decoupled ? 1 - h.lr * h.weight_decay : 1;
    c.step_size = h.lr;
    if (h.adam) {
      const auto step = static_cast<double>(++args.steps[parameter]);
      c.step_size /= 1 - std::pow(h.beta1, step);
      c.bias2 = 1 / std::sqrt(1 - std::pow(h.beta2, step));
      c.keep1 = h.beta1;
      c.take1 = 1 - h.beta1;
      c.keep2 = h.beta2;
      c.take2 = 1 - h.beta2;
      c.eps = h.eps;
    } else if (h.momentum != 0) {
      // PyTorch starts the momentum as the first gradient, undamped.
      const bool first = ++args.steps[parameter] == 1;
      c.keep1 = first ? 0 : h.momentum;
      c.take1 = first ? 1 : 1 - h.dampening;
      c.use_grad = h.nesterov ? 1 : 0;
      c.use_momentum = h.nesterov ? h.momentum : 1;
    } else {
      c.keep1 = 1;
      c.use_grad = 1;
    }
  }
  args.coefficients[parameter] = c;
}

template <class T>
SHARDLINE_INLINE const T* piece_of(const AccumulateArgs& args, int rank) {
  return rank == args.own_index ? static_cast<const T*>(args.own)
                                : static_cast<const T*>(args.others) + rank * args.stride;
}

}  // namespace shardline::kernels

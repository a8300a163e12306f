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

/// What an update keeps: SGD nothing or its momentum, and Adam two moments.
enum class Moments : std::uint8_t { none, first, both };

/// Calls `body` with values of the types of the weights and the gradients, and with the moments as a
/// constant.
template <class Body>
void with_operands(const UpdateArgs& args, const Body& body) {
  with_type(args.dtype, [&](auto weight) {
    with_gradient_type<decltype(weight)>(args.gradient_dtype, [&](auto gradient) {
      if (args.second != nullptr) {
        body(weight, gradient, std::integral_constant<Moments, Moments::both>{});
      } else if (args.first != nullptr) {
        body(weight, gradient, std::integral_constant<Moments, Moments::first>{});
      } else {
        body(weight, gradient, std::integral_constant<Moments, Moments::none>{});
      }
    });
  });
}

template <Moments R, class Real>
SHARDLINE_INLINE Real updated(const Coefficients<Real>& c, Real weight, Real gradient,
                              [[maybe_unused]] Real& first, [[maybe_unused]] Real& second) {
  // Without that term, an infinite weight, as in a mask, must stay what it is.
  const Real g = gradient * c.grad_scale + c.l2 * (c.l2 != 0 ? weight : Real(0));
  if constexpr (R == Moments::none) {
    return weight - c.step_size * g;
  } else {
    const Real m = c.beta1 * first + c.one_minus_beta1 * g;
    first = m;
    if constexpr (R == Moments::first) {
      return weight - c.step_size * (c.use_grad * g + c.use_momentum * m);
    } else {
      const Real v = c.beta2 * second + c.one_minus_beta2 * g * g;
      second = v;
      return weight * c.decay - c.step_size * m / (std::sqrt(v) * c.bias_correction2 + c.eps);
    }
  }
}

template <class Real>
SHARDLINE_INLINE Coefficients<Real> rounded_to(const Coefficients<double>& c) {
  return {Real(c.grad_scale),
          Real(c.l2),
          Real(c.decay),
          Real(c.step_size),
          Real(c.beta1),
          Real(c.one_minus_beta1),
          Real(c.beta2),
          Real(c.one_minus_beta2),
          Real(c.bias_correction2),
          Real(c.eps),
          Real(c.use_grad),
          Real(c.use_momentum),
          c.active,
          c.step};
}

SHARDLINE_INLINE Norms merged(const Norms& a, const Norms& b) {
  return {a.squares + b.squares, a.magnitudes + b.magnitudes, a.largest > b.largest ? a.largest : b.largest};
}

SHARDLINE_INLINE void store_norms(const FoldArgs& args, std::int64_t parameter, const Norms& norms) {
  args.norms[parameter] = norms.squares;
  args.norms[args.parameters + parameter] = norms.magnitudes;
  args.norms[2 * args.parameters + parameter] = norms.largest;
}

template <class T>
SHARDLINE_INLINE void convert_master(const MasterArgs& args, std::int64_t i) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (args.small) {
      T& weight = static_cast<T*>(args.weights)[i];
      std::int8_t& residual = static_cast<std::int8_t*>(args.residual)[i];
      if (args.to_master) {
        args.master[i] = join<T>(
            weight, static_cast<std::int16_t>(residual == -128 ? -32767 : residual * 256));  // see split()
      } else {
        std::int16_t rest = 0;
        split<T>(args.master[i], weight, rest);
        residual = static_cast<std::int8_t>(rest < 127 * 256 ? (rest + 128) >> 8 : 127);
      }
      return;
    }
  }
  if constexpr (kHasResidual<T>) {
    T& weight = static_cast<T*>(args.weights)[i];
    Residual<T>& residual = static_cast<Residual<T>*>(args.residual)[i];
    if (args.to_master) {
      args.master[i] = join<T>(weight, residual);
    } else {
      split<T>(args.master[i], weight, residual);
    }
  }
}

/// A parameter's part of the global squared norm.
SHARDLINE_INLINE double scaled_squares(const DecideArgs& args, std::int64_t parameter) {
  return args.squares[parameter] * args.factors[parameter] * args.factors[parameter];
}

/// The norm, clipping, skipping and the next loss scale, from the sum of scaled_squares().
SHARDLINE_INLINE void decide_step(const DecideArgs& args, double squares) {
  Control& control = *args.control;
  const double unscale = 1 / (args.divisor * *args.loss_scale);
  control.grad_norm = std::sqrt(squares) * unscale;
  const bool finite = control.grad_norm < HUGE_VAL;  // false for NaN too
  const double clip = args.max_norm / (control.grad_norm + 1e-6);
  control.grad_scale = unscale * (clip < 1 ? clip : 1);
  control.applied = finite ? 1 : 0;
  control.applied_steps += control.applied;
  control.skipped_in_a_row = finite ? 0 : control.skipped_in_a_row + 1;
  if (!args.dynamic_scale) return;
  control.good_steps = finite ? control.good_steps + 1 : 0;
  if (!finite && control.loss_scale > kSmallestLossScale) control.loss_scale /= 2;
  if (control.good_steps >= kLossScaleGrowthInterval) {
    control.good_steps = 0;
    if (control.loss_scale < kLargestLossScale) control.loss_scale *= 2;
  }
}

SHARDLINE_INLINE void set_coefficients(const CoefficientArgs& args, std::int64_t parameter) {
  Coefficients<double> c{};
  c.active = args.control->applied != 0 && args.group_of[parameter] >= 0;
  if (c.active) {
    const Hyper& h = args.groups[args.group_of[parameter]];
    const bool decoupled = h.algorithm == Algorithm::adamw;
    c.grad_scale = (h.maximize ? -1 : 1) * args.control->grad_scale * args.factors[parameter];
    c.l2 = decoupled ? 0 : h.weight_decay;
    c.decay = decoupled ? 1 - h.lr * h.weight_decay : 1;
    c.step_size = h.lr;
    if (h.algorithm != Algorithm::sgd) {
      const auto step = static_cast<double>(++args.steps[parameter]);
      c.step_size /= 1 - std::pow(h.beta1, step);
      c.bias_correction2 = 1 / std::sqrt(1 - std::pow(h.beta2, step));
      c.beta1 = h.beta1;
      c.one_minus_beta1 = 1 - h.beta1;
      c.beta2 = h.beta2;
      c.one_minus_beta2 = 1 - h.beta2;
      c.eps = h.eps;
    } else if (h.momentum != 0) {
      // PyTorch starts the momentum as the first gradient, undamped.
      const bool first = ++args.steps[parameter] == 1;
      c.beta1 = first ? 0 : h.momentum;
      c.one_minus_beta1 = first ? 1 : 1 - h.dampening;
      c.use_grad = h.nesterov ? 1 : 0;
      c.use_momentum = h.nesterov ? h.momentum : 1;
    } else {
      c.beta1 = 1;
      c.use_grad = 1;
    }
    // Adam's own count comes back with a state dict. SGD has none there, and must not start over.
    c.step = static_cast<std::uint32_t>(h.algorithm != Algorithm::sgd && args.steps[parameter] > 1
                                            ? args.steps[parameter]
                                            : args.control->applied_steps);
  }
  args.coefficients[parameter] = c;
}

template <class T>
SHARDLINE_INLINE const T* piece_of(const AccumulateArgs& args, int rank) {
  return rank == args.own_index ? static_cast<const T*>(args.own)
                                : static_cast<const T*>(args.others) + rank * args.stride;
}

}  // namespace shardline::kernels

// What the kernels read and write. Plain data, the same on the host and on a device.
#pragma once

#include <cstdint>

namespace shardline::kernels {

enum class DType : std::uint8_t { f32, f64, bf16, f16, byte };

constexpr std::int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::f64: return 8;
    case DType::f32: return 4;
    case DType::byte: return 1;
    default: return 2;
  }
}

/// The dtype of master weights, gradient shards and optimizer state.
constexpr DType wide_of(DType dtype) { return dtype == DType::f64 ? DType::f64 : DType::f32; }

/// Bytes an element needs beside its working copy to make up the master weight.
constexpr std::int64_t extra_size_of(DType dtype) {
  if (dtype == DType::bf16) return 2;
  return dtype == DType::f16 ? 4 : 0;
}

/// Parameters and shards start at multiples of this many elements. So 128-bit accesses are
/// aligned, and none of them spans two parameters.
constexpr std::int64_t kPack = 8;

/// Copies or adds a gradient into a bucket, and zeroes the padding behind it.
struct PackArgs {
  DType dtype;
  void* to;
  const void* from;
  std::int64_t count;
  std::int64_t padded;  ///< At least `count`.
  bool add;
};

/// Sums one piece from each rank into a gradient shard, and takes the result's squared norm.
struct AccumulateArgs {
  DType dtype;  ///< Of the pieces. The shard is wide.
  void* shard;  ///< May be `own` itself.
  std::int64_t count;
  bool add;  ///< Keep what the shard holds.
  int pieces = 0;
  int own_index = 0;
  const void* own = nullptr;
  const void* others = nullptr;  ///< Piece r starts `r * stride` elements in, unless it is `own`.
  std::int64_t stride = 0;
};

/// One parameter group's hyperparameters.
struct Hyper {
  double lr = 0, weight_decay = 0;
  double beta1 = 0, beta2 = 0, eps = 0;
  double momentum = 0, dampening = 0;
  bool adam = false, decoupled = false, nesterov = false, maximize = false;
};

/// A step's hyperparameters for one parameter, with bias correction and clipping folded in.
template <class Real>
struct Coefficients {
  Real grad_scale, l2, decay, step_size;
  Real keep1, take1;              // first moment, or momentum
  Real keep2, take2, bias2, eps;  // second moment
  Real use_grad, use_momentum;    // the direction of SGD
  bool active;
};

/// State that outlives a step, and the step's outcome.
struct Control {
  double grad_norm = 0;
  double grad_scale = 0;
  double loss_scale = 1;
  std::int32_t applied = 0;
  std::int32_t good_steps = 0;  ///< Since the loss scale last changed.
  std::int64_t skipped_in_a_row = 0;
};

/// Decides whether and how far to step, on the device, so that the host need not wait.
struct DecideArgs {
  Control* control;
  const double* squares;  ///< Each rank's squared norm, `kPack` apart.
  int ranks;
  double divisor;   ///< Turns the sum over ranks into their mean.
  double max_norm;  ///< Infinite where there is no clipping.
  bool dynamic_scale;
  std::int64_t parameters;
  const Hyper* groups;
  const std::int32_t* group_of;  ///< Negative for a parameter that no rank used.
  std::int64_t* steps;
  Coefficients<double>* coefficients;
};

/// The part of a shard that belongs to one parameter. It starts where the one before ends.
struct Segment {
  std::int64_t end;
  std::int64_t parameter;
};

/// Unscales, clips, updates and casts a shard in one pass.
struct UpdateArgs {
  DType dtype;
  void* weights;
  void* extra;  ///< Remainders in bf16, master weights in fp16.
  const void* gradients;
  void* first;   ///< Null for SGD without momentum.
  void* second;  ///< Null for SGD.
  std::int64_t count;
  const Segment* segments;
  std::int64_t segment_count;
  const Coefficients<double>* coefficients;
};

}  // namespace shardline::kernels

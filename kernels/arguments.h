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

/// The dtype of master weights, and by default of gradient shards and optimizer state.
constexpr DType wide_of(DType dtype) { return dtype == DType::f64 ? DType::f64 : DType::f32; }

/// Bytes of an element's residual: what it needs beside its working copy to make up the master weight.
/// `small` is for state in eight bits.
constexpr std::int64_t residual_size_of(DType dtype, bool small = false) {
  if (dtype == DType::bf16) return small ? 1 : 2;
  return dtype == DType::f16 ? 4 : 0;
}

/// Consecutive elements of a quantised weight, or of a small moment, that share one scale.
constexpr std::int64_t kBlock = 64;

/// See MomentCodes, in small.h.
struct alignas(4) MomentScale {
  std::uint16_t base;
  std::uint16_t shift;
};

/// A small moment is an array of these. All zeros are zeros.
struct MomentBlock {
  /// The low bytes are the first half of the block, and the high bytes the second, which spares SIMD code all
  /// shuffles.
  std::uint16_t codes[kBlock / 2];  // NOLINT(modernize-avoid-c-arrays): device code
  MomentScale scale;
};

/// Bytes of one moment of `count` weights of `dtype`.
constexpr std::int64_t moment_bytes(DType dtype, std::int64_t count, bool small) {
  return small ? (count + kBlock - 1) / kBlock * std::int64_t{sizeof(MomentBlock)}
               : count * size_of(wide_of(dtype));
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

/// The indices from `begin` up to `end`.
struct Interval {
  std::int64_t begin;
  std::int64_t end;
};

/// The most elements in a tile: a part of a shard that lies within one parameter. Norms are taken
/// for each tile, and then added up for each parameter.
constexpr std::int64_t kTile = 16384;

/// What the 2-norm, the 1-norm and the infinity norm of some elements are made from.
struct Norms {
  double squares = 0;
  double magnitudes = 0;  ///< NaN if any element is.
  double largest = 0;
};

/// Sums one piece from each rank into a gradient shard, and takes the result's norms.
struct AccumulateArgs {
  DType dtype;        ///< Of the pieces.
  DType shard_dtype;  ///< Wide, or bf16. The sum is wide, and is rounded once.
  void* shard;        ///< May be `own` itself.
  std::int64_t count;
  int held;  ///< Sums that the shard holds already, and keeps.
  int pieces = 0;
  int own_index = 0;
  const void* own = nullptr;
  const void* others = nullptr;  ///< Piece r starts `r * stride` elements in, unless it is `own`.
  std::int64_t stride = 0;
  double scale = 1;  ///< Multiplies each piece.
  /// In ascending order. Only their elements are summed. Null sums all, and takes no norms.
  const Interval* tiles = nullptr;
  std::int64_t tile_count = 0;
  Norms* norms = nullptr;  ///< One for each tile.
  /// On the CPU a shard may be summed in parts, in order. This is where the present part starts.
  std::int64_t first = 0;
};

/// Adds up the norms of each parameter's tiles, always in the same order.
struct FoldArgs {
  const Norms* tiles;
  const Interval* tiles_of;  ///< For each parameter.
  std::int64_t parameters;
  double* norms;  ///< All parameters' squares, then their magnitudes, then their largest elements.
};

/// Converts between 16-bit weights with their residuals, and fp32 master weights.
struct MasterArgs {
  DType dtype;
  void* weights;
  void* residual;
  float* master;
  std::int64_t count;
  bool to_master;
  bool small;
};

/// Converts whole blocks between values, and their codes and scales.
struct QuantizedArgs {
  DType dtype;
  int bits;  ///< 4 for NF4, or 8.
  void* values;
  std::uint8_t* codes;
  float* scales;
  std::int64_t blocks;

  [[nodiscard]] constexpr QuantizedArgs part(std::int64_t begin, std::int64_t end) const {
    return {dtype,
            bits,
            static_cast<char*>(values) + begin * kBlock * size_of(dtype),
            codes + begin * kBlock * bits / 8,
            scales + begin,
            end - begin};
  }
};

enum class Algorithm : std::uint8_t { sgd, adam, adamw };

/// One parameter group's hyperparameters.
struct Hyper {
  Algorithm algorithm = Algorithm::sgd;
  double lr = 0, weight_decay = 0;
  double beta1 = 0, beta2 = 0, eps = 0;
  double momentum = 0, dampening = 0;
  bool nesterov = false, maximize = false;

  /// SGD without momentum keeps no state, and so no step count.
  [[nodiscard]] constexpr bool has_state() const { return algorithm != Algorithm::sgd || momentum != 0; }
};

/// A step's hyperparameters for one parameter, with bias correction and clipping folded in.
template <class Real>
struct Coefficients {
  Real grad_scale, l2, decay, step_size;
  Real beta1, one_minus_beta1;                         // for SGD, momentum and one minus dampening
  Real beta2, one_minus_beta2, bias_correction2, eps;  // the correction multiplies the square root
  Real use_grad, use_momentum;                         // the direction of SGD
  bool active;
  std::uint32_t step;  // decides how small state is rounded
};

/// State that outlives a step, and the step's outcome.
struct Control {
  double grad_norm = 0;
  double grad_scale = 0;  ///< Turns a sum in the shards into the clipped mean.
  double loss_scale = 1;
  std::int32_t applied = 0;
  std::int32_t good_steps = 0;  ///< Since the loss scale last changed.
  std::int64_t skipped_in_a_row = 0;
  std::int64_t applied_steps = 0;  ///< In the whole run.
};

/// Decides whether and how far to step, on the device, so that the host need not wait.
struct DecideArgs {
  Control* control;
  std::int64_t parameters;
  const double* squares;     ///< Each parameter's squared norm, over all ranks.
  const double* factors;     ///< What the user multiplied each parameter's gradient by.
  const double* loss_scale;  ///< That the gradients were made with.
  double divisor;            ///< Turns the sum over ranks into their mean.
  double max_norm;           ///< Infinite where there is no clipping.
  bool dynamic_scale;
};

/// Counts a step for each parameter that takes it, and works out its coefficients.
struct CoefficientArgs {
  const Control* control;
  std::int64_t parameters;
  const double* factors;
  const Hyper* groups;
  const std::int32_t* group_of;  ///< Negative for a parameter that is not stepped.
  std::int64_t* steps;
  Coefficients<double>* coefficients;
};

/// The part of a shard that belongs to one parameter. It starts where the one before ends.
struct Segment {
  std::int64_t end;
  std::int64_t parameter;
  std::int64_t to_parameter = 0;  ///< Turns an index in the shard into one in the parameter.
};

/// Unscales, clips, updates and casts a shard in one pass.
struct UpdateArgs {
  DType dtype;
  DType gradient_dtype;  ///< Wide, or bf16.
  bool small;            ///< The moments are MomentBlocks, and every segment has whole blocks.
  void* weights;
  void* residual;  ///< The master weight's low bits in bf16, and all of it in fp16.
  const void* gradients;
  void* first;   ///< Null for SGD without momentum.
  void* second;  ///< Null for SGD.
  std::int64_t count;
  const Segment* segments;
  std::int64_t segment_count;
  const Coefficients<double>* coefficients;
};

}  // namespace shardline::kernels

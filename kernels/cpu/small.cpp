// A block is unpacked in lanes of 16 bits, updated in lanes of 32, and packed in lanes of 16 again.
#include "kernels/small.h"

#include <array>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/simd.h"

namespace shardline::kernels::cpu {
namespace {

template <class T>
using Values = std::array<T, kBlock>;

template <bool Signed>
SHARDLINE_INLINE void unpack_block(const MomentBlock& block, Values<Word16>& values) {
  const MomentCodes<Signed> codes(block.scale);
#pragma omp simd
  for (int i = 0; i < kBlock / 2; ++i) {
    values[i] = codes.value(block.codes[i], true);
    values[i + kBlock / 2] = codes.value(block.codes[i], false);
  }
}

template <bool Signed>
SHARDLINE_INLINE MomentScale scale_of(const Values<Word16>& values) {
  Range range;
  for (int i = 0; i < kBlock; ++i) range.include(Range::of(values[i]));
  return MomentCodes<Signed>::covering(range);
}

template <bool Signed>
SHARDLINE_INLINE void pack_block(const Values<Word16>& values, const MomentScale scale, std::uint32_t dither,
                                 MomentBlock& block) {
  block.scale = scale;
  const MomentCodes<Signed> codes(scale, dither);
#pragma omp simd
  for (int i = 0; i < kBlock / 2; ++i) block.codes[i] = codes.codes(values[i], values[i + kBlock / 2]);
}

template <class T, class Gradient, Moments R>
SHARDLINE_SIMD void update_loop(const UpdateArgs args, const Coefficients<float> c, std::int64_t to_parameter,
                                std::int64_t begin, std::int64_t end) {
  alignas(64) Values<Word16> first{};
  alignas(64) Values<Word16> second{};
  alignas(64) Values<Residual<T>> rests{};
  for (std::int64_t block = begin / kBlock; block < end / kBlock; ++block) {
    T* weights = static_cast<T*>(args.weights) + block * kBlock;
    const auto* gradients = static_cast<const Gradient*>(args.gradients) + block * kBlock;
    const auto residuals = [&] { return static_cast<SmallResidual<T>*>(args.residual) + block * kBlock; };
    const auto moment = [&](void* blocks) -> MomentBlock& {
      return static_cast<MomentBlock*>(blocks)[block];
    };
    if constexpr (R != Moments::none) unpack_block<true>(moment(args.first), first);
    if constexpr (R == Moments::both) unpack_block<false>(moment(args.second), second);
    if constexpr (kHasResidual<T>) {
#pragma GCC ivdep
      for (int i = 0; i < kBlock; ++i) rests[i] = widened_residual<T>(weights[i], residuals()[i]);
    }
    const Dither dither = Dither::of(c.step, block + to_parameter / kBlock);
#pragma GCC ivdep
#pragma GCC unroll 4
    for (int i = 0; i < kBlock; i += 2)
      update_pair<R>(c, dither, weights + i, &rests[i], gradients + i, &first[i], &second[i]);
    if constexpr (kHasResidual<T>) {
#pragma GCC ivdep
      for (int i = 0; i < kBlock; ++i) residuals()[i] = narrowed_residual<T>(rests[i]);
    }
    const MomentScale first_scale = scale_of<true>(first);
    const MomentScale second_scale = scale_of<false>(second);
    if constexpr (R != Moments::none) pack_block<true>(first, first_scale, dither.first, moment(args.first));
    if constexpr (R == Moments::both)
      pack_block<false>(second, second_scale, dither.second, moment(args.second));
  }
}

template <bool Signed>
SHARDLINE_SIMD void pack_loop(const float* values, MomentBlock* blocks, std::int64_t count) {
  for (std::int64_t b = 0; b < count; ++b) {
    Values<Word16> narrowed;
    for (int i = 0; i < kBlock; ++i)
      narrowed[i] =
          static_cast<Word16>(narrow<BFloat16>(values[b * kBlock + i])) & (Signed ? 0xffff : 0x7fff);
    const MomentScale scale = scale_of<Signed>(narrowed);
    pack_block<Signed>(narrowed, scale, 1U << (15 + scale.shift), blocks[b]);  // half a level: to nearest
  }
}

template <bool Signed>
SHARDLINE_SIMD void unpack_loop(const MomentBlock* blocks, float* values, std::int64_t count) {
  for (std::int64_t b = 0; b < count; ++b) {
    Values<Word16> narrowed;
    unpack_block<Signed>(blocks[b], narrowed);
    for (int i = 0; i < kBlock; ++i) values[b * kBlock + i] = widen(static_cast<BFloat16>(narrowed[i]));
  }
}

}  // namespace

void update_blocks(const UpdateArgs& args, const Segment& segment, std::int64_t begin, std::int64_t end) {
  with_operands(args, [&]<class T, class Gradient>(T, Gradient, auto moments) {
    if constexpr (sizeof(T) <= sizeof(float)) {
      update_loop<T, Gradient, decltype(moments)::value>(
          args, small_coefficients(args.coefficients[segment.parameter]), segment.to_parameter, begin, end);
    }
  });
}

void pack_moment(bool is_signed, const float* values, MomentBlock* blocks, std::int64_t block_count) {
  is_signed ? pack_loop<true>(values, blocks, block_count) : pack_loop<false>(values, blocks, block_count);
}

void unpack_moment(bool is_signed, const MomentBlock* blocks, float* values, std::int64_t block_count) {
  is_signed ? unpack_loop<true>(blocks, values, block_count)
            : unpack_loop<false>(blocks, values, block_count);
}

}  // namespace shardline::kernels::cpu

// Optimizer state in eight bits, written once for the CPU and for CUDA. docs/small-state.md gives the
// reasons.
//
// A moment is a bf16 number that is cut short: its block's scale names a run of evenly spaced bit patterns,
// and its code picks one. So unpacking and packing again changes no value, and both take only 16-bit integer
// arithmetic.
#pragma once

#include "kernels/math.h"

namespace shardline::kernels {

using Word16 = std::uint16_t;

/// A value is rounded by adding some of these bits to those that are then cut off. From step to step each
/// number moves on by an irrational share of its range, and so covers it evenly. Changes that are too small
/// to be stored then add up as they should.
struct Dither {
  std::uint32_t weight, first, second;  // of 8, 21 and 21 bits

  /// `block` counts from the start of the parameter, which makes it the same on any number of ranks.
  SHARDLINE_INLINE static Dither of(std::uint32_t step, std::int64_t block) {
    const std::uint32_t start = static_cast<std::uint32_t>(block) * 0xC13FA9A9U;
    const std::uint32_t golden = start + step * kGoldenRatio;
    return {(start + step * 0x6A09E667U) >> 24, (start + step * 0xBB67AE85U) >> 11,
            golden >> 12 | golden << 20};
  }
};

/// The magnitudes in a block. Both ends are kept as minima, which x86 finds across lanes in one instruction.
struct Range {
  Word16 to_infinity = UINT16_MAX;     ///< 0x7fff less the largest.
  Word16 below_smallest = UINT16_MAX;  ///< One less than the smallest that is not zero.

  SHARDLINE_INLINE static Range of(Word16 x) {
    return {static_cast<Word16>(~x & 0x7fff), static_cast<Word16>((x & 0x7fff) - 1)};
  }
  SHARDLINE_INLINE void include(const Range& other) {
    to_infinity = other.to_infinity < to_infinity ? other.to_infinity : to_infinity;
    below_smallest = other.below_smallest < below_smallest ? other.below_smallest : below_smallest;
  }
};

/// Level 0 is zero, and any other has the magnitude whose bits are `base + (level << shift)`. The code of a
/// first moment is a sign and one of 127 levels, and that of a second moment one of 255.
template <bool Signed>
struct MomentCodes {
  static constexpr int kLevels = Signed ? 127 : 255;
  /// At its coarsest, a block spans values that differ by 2^32 in a first moment, and by the square of that
  /// in a second.
  static constexpr int kCoarsest = 5;

  /// The finest that covers the range.
  SHARDLINE_INLINE static MomentScale covering(const Range& range) {
    const int largest = 0x7fff - range.to_infinity;
    const auto smallest = static_cast<Word16>(range.below_smallest + 1);
    const auto top = [&](int shift) { return (largest + (1 << shift) - 1) >> shift; };
    int shift = bit_width((largest - smallest) | kLevels) - bit_width(kLevels);
    shift += top(shift) - (smallest >> shift) >= kLevels ? 1 : 0;
    shift = shift < kCoarsest ? shift : kCoarsest;
    return {static_cast<Word16>((top(shift) - kLevels) * (1 << shift)), static_cast<Word16>(shift)};
  }

  SHARDLINE_INLINE explicit MomentCodes(MomentScale scale, std::uint32_t dither = 0)
      : base_(scale.base),
        step_(static_cast<Word16>(1 << (scale.shift & 7))),
        to_high_byte_(static_cast<Word16>(256 >> (scale.shift & 7))),
        offset_(static_cast<Word16>(((dither >> 16) & (step_ - 1)) - base_)) {}

  /// The value of the code in the low byte of `codes`, or else in the high byte.
  [[nodiscard]] SHARDLINE_INLINE Word16 value(Word16 codes, bool low) const {
    const auto level = static_cast<Word16>((low ? codes : codes >> 8) & kLevels);
    const auto size = static_cast<Word16>(level == 0 ? 0 : base_ + level * step_);
    return Signed ? static_cast<Word16>(size | ((low ? codes << 8 : codes) & 0x8000)) : size;
  }

  [[nodiscard]] SHARDLINE_INLINE Word16 codes(Word16 low, Word16 high) const {
    return static_cast<Word16>(in_high_byte(low) >> 8 | (in_high_byte(high) & 0xff00));
  }

 private:
  /// Below the range, a first moment becomes zero and a second one the lowest level. Both shorten the next
  /// update, where a second moment of zero would blow it up.
  [[nodiscard]] SHARDLINE_INLINE Word16 in_high_byte(Word16 x) const {
    const auto size = static_cast<Word16>(Signed ? x & 0x7fff : x);
    const auto above_base = static_cast<std::int16_t>(size + offset_);
    const auto lowest = static_cast<std::int16_t>(Signed ? 0 : (size < step_ ? size : step_));
    const auto level =
        static_cast<Word16>(static_cast<Word16>(above_base > lowest ? above_base : lowest) * to_high_byte_);
    return Signed ? static_cast<Word16>(level | (x & 0x8000)) : level;
  }

  Word16 base_, step_, to_high_byte_, offset_;
};

/// Two neighbouring elements. Two of 16 bits are one word, and taking that apart needs no shuffle.
template <class T>
struct Pair {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): device code
  std::conditional_t<sizeof(T) == 2, std::uint32_t, T[2]> both;

  template <class Stored>
  SHARDLINE_INLINE static Pair of(const Stored* two) {
    if constexpr (sizeof(T) == 2) {
      std::uint32_t word = 0;
      memcpy(&word, two, sizeof word);
      return {word};
    } else {
      return {{two[0], two[1]}};
    }
  }
  template <class Stored>
  SHARDLINE_INLINE void store(Stored* two) const {
    if constexpr (sizeof(T) == 2) {
      const std::uint32_t word = both;
      memcpy(two, &word, sizeof word);
    } else {
      two[0] = both[0];
      two[1] = both[1];
    }
  }

  /// Of 16 bits: the element, in the high half of a word.
  [[nodiscard]] SHARDLINE_INLINE std::uint32_t high(int i) const {
    return i == 0 ? both << 16 : both & 0xffff0000;
  }
  SHARDLINE_INLINE void set_high(int i, std::uint32_t word) {
    both = i == 0 ? word >> 16 : both | (word & 0xffff0000);
  }

  [[nodiscard]] SHARDLINE_INLINE T at(int i) const {
    if constexpr (sizeof(T) == 2) {
      return static_cast<T>(high(i) >> 16);
    } else {
      return both[i];
    }
  }
  SHARDLINE_INLINE void set(int i, T x) {
    if constexpr (sizeof(T) == 2) {
      set_high(i, static_cast<std::uint32_t>(x) << 16);
    } else {
      both[i] = x;
    }
  }
  [[nodiscard]] SHARDLINE_INLINE float wide(int i) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return bits_as<float>(high(i));
    } else {
      return widen(at(i));
    }
  }
};

template <class T>
using SmallResidual = std::conditional_t<std::is_same_v<T, BFloat16>, std::int8_t, Residual<T>>;

template <class T>
SHARDLINE_INLINE Residual<T> widened_residual(T weight, SmallResidual<T> residual) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return static_cast<std::int16_t>(is_ordinary(weight) ? residual * 256 : 0);
  } else {
    return residual;
  }
}

template <class T>
SHARDLINE_INLINE SmallResidual<T> narrowed_residual(Residual<T> residual) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return static_cast<std::int8_t>(residual >> 8);
  } else {
    return residual;
  }
}

/// A GPU's NaN has all of its low bits set, so rounding would carry it over into zero. A CPU's has none.
SHARDLINE_INLINE std::uint32_t bits_to_round(float x) {
#ifdef __CUDA_ARCH__
  if (x != x) return 0x7fc00000;
#endif
  return bits_as<std::uint32_t>(x);
}

/// Updates two neighbouring elements, whose moments are unpacked and whose residuals are widened.
template <Moments R, class T, class Gradient>
SHARDLINE_INLINE void update_pair(const Coefficients<float>& c, const Dither& dither, T* weights,
                                  Residual<T>* residuals, const Gradient* gradients, Word16* firsts,
                                  Word16* seconds) {
  struct Elements {
    Pair<T> weights;
    Pair<Residual<T>> residuals;
    Pair<BFloat16> first, second;
  };
  const Elements old{Pair<T>::of(weights), Pair<Residual<T>>::of(residuals), Pair<BFloat16>::of(firsts),
                     Pair<BFloat16>::of(seconds)};
  Elements next{};
  SHARDLINE_UNROLL
  for (int i = 0; i < 2; ++i) {
    const float gradient = Pair<Gradient>::of(gradients).wide(i);
    float first = old.first.wide(i);
    float second = old.second.wide(i);
    if constexpr (std::is_same_v<T, BFloat16>) {
      const auto master =
          bits_as<float>(old.weights.high(i) + (static_cast<std::int32_t>(old.residuals.high(i)) >> 16));
      const std::uint32_t bits =
          bits_to_round(updated<R>(c, master, gradient, first, second)) + dither.weight;
      // A tie goes away from zero, so that every value has a residual, and none stops a slow drift.
      next.weights.set_high(i, bits + 0x8000);
      next.residuals.set_high(i, bits << 16);
    } else {
      T weight = old.weights.at(i);
      Residual<T> residual = old.residuals.at(i);
      split<T>(updated<R>(c, join<T>(weight, residual), gradient, first, second), weight, residual);
      next.weights.set(i, weight);
      next.residuals.set(i, residual);
    }
    next.first.set_high(i, bits_to_round(first) + (dither.first & 0xffff));
    next.second.set_high(i, bits_to_round(second) + (dither.second & 0xffff));
  }
  next.weights.store(weights);
  next.residuals.store(residuals);
  next.first.store(firsts);
  next.second.store(seconds);
}

/// Without any epsilon, the padding of a block would become NaN, and take the block's scale with it.
SHARDLINE_INLINE Coefficients<float> small_coefficients(const Coefficients<double>& wide) {
  Coefficients<float> c = rounded_to<float>(wide);
  c.eps = c.eps > 0 ? c.eps : 0x1p-126F;
  return c;
}

}  // namespace shardline::kernels

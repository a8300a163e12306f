// Number formats, and how a master weight is stored in each. Free of branches, so that loops over
// these functions vectorise.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/arguments.h"

#ifdef __CUDACC__
#define SHARDLINE_INLINE __host__ __device__ __forceinline__
#define SHARDLINE_UNROLL  // nvcc unrolls a loop of constant length by itself
#else
#define SHARDLINE_INLINE inline __attribute__((always_inline))
#define SHARDLINE_UNROLL _Pragma("GCC unroll 16")
#endif

namespace shardline::kernels {

enum class BFloat16 : std::uint16_t {};
enum class Half : std::uint16_t {};

template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
using Residual = std::conditional_t<std::is_same_v<T, BFloat16>, std::int16_t, Wide<T>>;

template <class T>
constexpr bool kHasResidual = sizeof(T) == 2;

template <class To, class From>
SHARDLINE_INLINE To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

/// `x` is not zero.
SHARDLINE_INLINE int bit_width(std::uint32_t x) {
#ifdef __CUDA_ARCH__
  return 32 - __clz(static_cast<int>(x));
#else
  return 32 - __builtin_clz(x);
#endif
}

SHARDLINE_INLINE float widen(float x) { return x; }
SHARDLINE_INLINE double widen(double x) { return x; }
SHARDLINE_INLINE float widen(BFloat16 x) { return bits_as<float>(static_cast<std::uint32_t>(x) << 16); }
SHARDLINE_INLINE float widen(Half x) {
  const auto bits = static_cast<std::int32_t>(x);
  const std::int32_t size = bits & 0x7fff;
  const std::int32_t rebased = (size << 13) + (size >= 0x7c00 ? 0x70000000 : 0x38000000);
  const auto subnormal = bits_as<std::int32_t>(static_cast<float>(size) * 0x1p-24F);
  return bits_as<float>((size < 0x400 ? subnormal : rebased) | ((bits & 0x8000) << 16));
}

/// Rounds to nearest, ties to even.
template <class T>
SHARDLINE_INLINE T narrow(Wide<T> x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits = bits_as<std::uint32_t>(x);
    const std::uint32_t rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return static_cast<T>((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : rounded);
  } else if constexpr (std::is_same_v<T, Half>) {
    const auto bits = bits_as<std::uint32_t>(x);
    const auto size = static_cast<std::int32_t>(bits & 0x7fffffff);
    const std::int32_t normal = (size - 0x38000000 + 0xfff + ((size >> 13) & 1)) >> 13;
    // Floats just above one half are 2^-24 apart, as fp16's subnormals are: the sum rounds for us.
    const std::int32_t subnormal = bits_as<std::int32_t>(bits_as<float>(size) + 0.5F) - 0x3f000000;
    const std::int32_t finite = size < 0x38800000 ? subnormal : normal;
    const std::int32_t special = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    return static_cast<T>((size >= 0x47800000 ? special : finite) | ((bits >> 16) & 0x8000));
  } else {
    return x;
  }
}

/// Its fractional part, in 32 bits. Its multiples cover the range as evenly as any can.
constexpr std::uint32_t kGoldenRatio = 0x9E3779B9;

/// A sum of gradients, for a shard that held `held` sums before. Rounding to nearest would drop every term
/// that is small beside the sum, so later sums round up or down by a fraction that is made from their bits
/// and number.
SHARDLINE_INLINE BFloat16 rounded_sum(float sum, int held) {
  const auto bits = bits_as<std::uint32_t>(sum);
  // Both are hashed together. An even sequence that started anew with each value of the sum would round up
  // too often.
  const std::uint32_t seed = (bits + static_cast<std::uint32_t>(held) * kGoldenRatio) * 0x85EBCA6BU;
  const std::uint32_t mixed = (seed ^ seed >> 16) * 0xC2B2AE35U;
  const std::uint32_t fraction = held == 0 ? 0x7fff + ((bits >> 16) & 1) : mixed >> 16;
  return static_cast<BFloat16>((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : (bits + fraction) >> 16);
}

/// Neither zero, infinite nor NaN. A stale residual would turn a weight that the user zeroed into NaN.
SHARDLINE_INLINE bool is_ordinary(BFloat16 x) {
  return static_cast<std::uint16_t>((static_cast<std::uint16_t>(x) & 0x7fff) - 1) < 0x7f7f;
}

/// The master weight. It follows a user's write to the working copy.
template <class T>
SHARDLINE_INLINE Wide<T> join(T working, [[maybe_unused]] Residual<T> residual) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return bits_as<float>((static_cast<std::uint32_t>(working) << 16) +
                          static_cast<std::uint32_t>(is_ordinary(working) ? residual : 0));
  } else if constexpr (std::is_same_v<T, Half>) {
    return narrow<Half>(residual) == working ? residual : widen(working);
  } else {
    return working;
  }
}

template <class T>
SHARDLINE_INLINE void split(Wide<T> master, T& working, [[maybe_unused]] Residual<T>& residual) {
  const T rounded = narrow<T>(master);
  working = rounded;
  if constexpr (std::is_same_v<T, BFloat16>) {
    // Giving up the last bit of an exact tie lets the residual fit, and makes split(join(w, r))
    // return w for every w.
    const auto rest = static_cast<std::int32_t>(bits_as<std::uint32_t>(master) -
                                                (static_cast<std::uint32_t>(rounded) << 16));
    const std::int32_t capped = rest > 32767 ? 32767 : rest;
    residual = static_cast<std::int16_t>(capped < -32767 ? -32767 : capped);
  } else if constexpr (std::is_same_v<T, Half>) {
    residual = master;
  }
}

/// Calls `body` with a value of the type of the gradient shards for weights of T.
template <class T, class Body>
decltype(auto) with_gradient_type(DType dtype, Body&& body) {
  if constexpr (sizeof(T) <= sizeof(float)) {
    if (dtype == DType::bf16) return body(BFloat16{});
  }
  return body(Wide<T>{});
}

/// Calls `body` with a value of the type that `dtype` names.
template <class Body>
decltype(auto) with_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::f64: return body(double{});
    case DType::bf16: return body(BFloat16{});
    case DType::f16: return body(Half{});
    default: return body(float{});
  }
}

}  // namespace shardline::kernels

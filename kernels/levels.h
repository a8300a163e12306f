// The formats of quantised weights, written once for the CPU and for CUDA. A value is its code's level, from
// -1 to 1, times its block's largest magnitude.
#pragma once

#include "kernels/formats.h"

namespace shardline::kernels {

constexpr int kNf4Levels = 16;

/// From Dettmers et al., "QLoRA" (2023), appendix E. A byte has two codes, the first in its high bits.
SHARDLINE_INLINE constexpr float nf4_level(int code) {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): device code
  constexpr float kLevels[kNf4Levels] = {-1.0F,
                                         -0.6961928009986877F,
                                         -0.5250730514526367F,
                                         -0.39491748809814453F,
                                         -0.28444138169288635F,
                                         -0.18477343022823334F,
                                         -0.09105003625154495F,
                                         0.0F,
                                         0.07958029955625534F,
                                         0.16093020141124725F,
                                         0.24611230194568634F,
                                         0.33791524171829224F,
                                         0.44070982933044434F,
                                         0.5626170039176941F,
                                         0.7229568362236023F,
                                         1.0F};
  return kLevels[code];
}

/// The code is a signed byte.
SHARDLINE_INLINE constexpr float int8_level(std::uint8_t code) {
  return static_cast<float>(static_cast<std::int8_t>(code)) * (1.0F / 127);
}
static_assert(int8_level(127) == 1, "or quantising rounded values would change their scale");

template <class T>
SHARDLINE_INLINE T dequantized(float level, float scale) {
  return narrow<T>(level * scale);
}

/// The code of the nearest level.
template <int Bits>
SHARDLINE_INLINE std::uint8_t code_of(float x) {
  if constexpr (Bits == 8) {
    return static_cast<std::uint8_t>(static_cast<std::int32_t>(127 * x + (x < 0 ? -0.5F : 0.5F)));
  } else {
    std::int32_t code = 0;
    SHARDLINE_UNROLL
    for (int i = 1; i < kNf4Levels; ++i) code += x > (nf4_level(i - 1) + nf4_level(i)) / 2 ? 1 : 0;
    return static_cast<std::uint8_t>(code);
  }
}

/// The scale is not finite if any value is not.
template <class T, int Bits>
SHARDLINE_INLINE void quantize_block(const QuantizedArgs& args, std::int64_t block) {
  const T* values = static_cast<const T*>(args.values) + block * kBlock;
  std::int32_t largest = 0;  // as bits, among which NaN is the largest
  for (int i = 0; i < kBlock; ++i) {
    const std::int32_t size = bits_as<std::int32_t>(static_cast<float>(widen(values[i]))) & 0x7fffffff;
    largest = size > largest ? size : largest;
  }
  const auto scale = bits_as<float>(largest);
  args.scales[block] = scale;
  const float inverse = 1 / (scale > 1e-38F ? scale : 1e-38F);
  std::uint8_t codes[kBlock];  // NOLINT(modernize-avoid-c-arrays): device code
  for (int i = 0; i < kBlock; ++i) codes[i] = code_of<Bits>(static_cast<float>(widen(values[i])) * inverse);
  std::uint8_t* to = args.codes + block * (kBlock * Bits / 8);
  for (std::int64_t i = 0; i < kBlock * Bits / 8; ++i)
    to[i] = Bits == 8 ? codes[i] : static_cast<std::uint8_t>(codes[2 * i] << 4 | codes[2 * i + 1]);
}

/// Calls `body` with a value of the type of `args`, which is never fp64, and with its bits as a constant.
template <class Body>
void with_format(const QuantizedArgs& args, const Body& body) {
  with_type(args.dtype, [&](auto zero) {
    if constexpr (sizeof zero <= sizeof(float))
      args.bits == 4 ? body(zero, std::integral_constant<int, 4>{})
                     : body(zero, std::integral_constant<int, 8>{});
  });
}

}  // namespace shardline::kernels

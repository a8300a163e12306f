// NF4 is unpacked with shuffles: a block has only 16 values, which fit in two registers.
#include <array>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/simd.h"
#include "kernels/levels.h"

namespace shardline::kernels::cpu {
namespace {

using Bytes = std::uint8_t __attribute__((vector_size(16)));
using Words = std::uint32_t __attribute__((vector_size(32)));

/// Each lane takes the lane with its index from `a` followed by `b`.
template <class Lanes>
SHARDLINE_INLINE void look_up(Lanes& lanes, const Lanes& a, const Lanes& b) {
#ifdef __clang__
  constexpr unsigned kCount = sizeof(Lanes) / sizeof a[0];
  for (unsigned i = 0; i < kCount; ++i) lanes[i] = (lanes[i] & kCount ? b : a)[lanes[i] % kCount];
#else
  lanes = __builtin_shuffle(a, b, lanes);
#endif
}

SHARDLINE_INLINE std::array<Bytes, 2> interleaved(Bytes a, Bytes b) {
  return {__builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23),
          __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)};
}

template <class T>
using Table = std::array<T, kNf4Levels>;

SHARDLINE_INLINE void expand(const Table<float>& table, const std::uint8_t* codes, float* values) {
  std::array<Words, 2> halves;
  std::memcpy(halves.data(), table.data(), sizeof table);
  SHARDLINE_UNROLL
  for (std::int64_t i = 0; i < kBlock; i += 8) {
    std::uint32_t eight = 0;
    std::memcpy(&eight, codes + i / 2, sizeof eight);
    Words lanes = (Words{} + eight) >> Words{4, 0, 12, 8, 20, 16, 28, 24};
    look_up(lanes, halves[0], halves[1]);
    std::memcpy(values + i, &lanes, sizeof lanes);
  }
}

/// The low and the high bytes of 16-bit values are looked up apart.
template <class T>
SHARDLINE_INLINE void expand(const Table<T>& table, const std::uint8_t* codes, T* values) {
  const auto [a, b] = bits_as<std::array<Bytes, 2>>(table);
  const Bytes lows = __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
  const Bytes highs =
      __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
  SHARDLINE_UNROLL
  for (std::int64_t i = 0; i < kBlock; i += 32) {
    Bytes pairs;
    std::memcpy(&pairs, codes + i / 2, sizeof pairs);
    const std::array<Bytes, 2> indices = interleaved(pairs >> 4, pairs & 15);
    SHARDLINE_UNROLL
    for (std::int64_t half = 0; half < 2; ++half) {
      Bytes low = indices[half];
      Bytes high = indices[half];
      look_up(low, lows, lows);
      look_up(high, highs, highs);
      const auto [first, second] = interleaved(low, high);
      std::memcpy(values + i + 16 * half, &first, sizeof first);
      std::memcpy(values + i + 16 * half + 8, &second, sizeof second);
    }
  }
}

template <class T, int Bits>
SHARDLINE_SIMD void dequantize_loop(const QuantizedArgs args) {
  Table<float> levels;
  for (int code = 0; code < kNf4Levels; ++code) levels[code] = nf4_level(code);
  for (std::int64_t block = 0; block < args.blocks; ++block) {
    T* __restrict values = static_cast<T*>(args.values) + block * kBlock;
    const std::uint8_t* __restrict codes = args.codes + block * (kBlock * Bits / 8);
    const float scale = args.scales[block];
    if constexpr (Bits == 8) {
#pragma omp simd
      for (int i = 0; i < kBlock; ++i) values[i] = dequantized<T>(int8_level(codes[i]), scale);
    } else {
      Table<T> table;
#pragma omp simd
      for (int code = 0; code < kNf4Levels; ++code) table[code] = dequantized<T>(levels[code], scale);
      expand(table, codes, values);
    }
  }
}

template <class T, int Bits>
SHARDLINE_SIMD void quantize_loop(const QuantizedArgs args) {
  for (std::int64_t block = 0; block < args.blocks; ++block) quantize_block<T, Bits>(args, block);
}

}  // namespace

void quantize(const QuantizedArgs& args) {
  with_format(args, [&]<class T>(T, auto bits) { quantize_loop<T, decltype(bits)::value>(args); });
}

void dequantize(const QuantizedArgs& args) {
  with_format(args, [&]<class T>(T, auto bits) { dequantize_loop<T, decltype(bits)::value>(args); });
}

}  // namespace shardline::kernels::cpu

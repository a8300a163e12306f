#include "kernels/cpu/kernels.h"

#include <algorithm>
#include <array>

#include "kernels/cpu/simd.h"
#include "kernels/math.h"

namespace shardline::kernels::cpu {
namespace {

/// Elements of a shard that stay in the first-level cache while every piece is added to them.
constexpr std::int64_t kRun = 2048;

template <class T>
SHARDLINE_SIMD void add_loop(T* to, const T* from, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) to[i] = narrow<T>(widen(to[i]) + widen(from[i]));
}

/// Adds up to two pieces at a time: two ranks, the common case on one host, need a single loop.
template <class T, int Pieces, bool Add>
SHARDLINE_SIMD Norms sum_loop(Wide<T>* shard, const T* a, const T* b, Wide<T> scale, std::int64_t count) {
  Wide<T> squares = 0;
  Wide<T> magnitudes = 0;
  Wide<T> largest = 0;
#pragma omp simd reduction(+ : squares, magnitudes) reduction(max : largest)
  for (std::int64_t i = 0; i < count; ++i) {
    Wide<T> sum = 0;
    if constexpr (Add) sum = shard[i];
    if constexpr (Pieces > 0) sum += scale * widen(a[i]);
    if constexpr (Pieces > 1) sum += scale * widen(b[i]);
    if constexpr (Pieces > 0) shard[i] = sum;
    const Wide<T> magnitude = std::abs(sum);
    squares += sum * sum;
    magnitudes += magnitude;
    largest = largest > magnitude ? largest : magnitude;
  }
  return {squares, magnitudes, largest};
}

SHARDLINE_SIMD void round_loop(BFloat16* shard, const float* sums, int held, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) shard[i] = rounded_sum(sums[i], held);
}

/// Sums a run of the present part, which starts at `at`, into `sums`.
template <class T>
Norms sum_run(const AccumulateArgs& args, Wide<T>* sums, std::int64_t at, std::int64_t count) {
  // Our own piece goes first, since the shard may be that piece.
  const auto piece = [&](int n) { return piece_of<T>(args, (args.own_index + n) % args.pieces) + at; };
  const auto scale = static_cast<Wide<T>>(args.scale);
  Norms norms = args.pieces == 0 ? sum_loop<T, 0, true>(sums, nullptr, nullptr, scale, count) : Norms();
  for (int n = 0; n < args.pieces; n += 2) {
    const bool add = args.held > 0 || n > 0;
    const T* a = piece(n);
    if (n + 1 < args.pieces) {
      const T* b = piece(n + 1);
      norms = add ? sum_loop<T, 2, true>(sums, a, b, scale, count)
                  : sum_loop<T, 2, false>(sums, a, b, scale, count);
    } else {
      norms = add ? sum_loop<T, 1, true>(sums, a, a, scale, count)
                  : sum_loop<T, 1, false>(sums, a, a, scale, count);
    }
  }
  return norms;
}

/// Sums the elements from `begin` to `end` of the present part.
template <class T, class Shard>
Norms accumulate_as(const AccumulateArgs& args, std::int64_t begin, std::int64_t end) {
  Norms total;
  for (std::int64_t at = begin; at < end; at += kRun) {
    const std::int64_t count = std::min(kRun, end - at);
    Shard* shard = static_cast<Shard*>(args.shard) + at;
    if constexpr (std::is_same_v<Shard, BFloat16>) {
      std::array<float, kRun> sums;
      const auto read = [&] { return sum_loop<Shard, 1, false>(sums.data(), shard, shard, 1, count); };
      if (args.pieces > 0) {
        if (args.held > 0) read();
        sum_run<T>(args, sums.data(), at, count);
        round_loop(shard, sums.data(), args.held, count);
      }
      total = merged(total, read());
    } else {
      total = merged(total, sum_run<T>(args, shard, at, count));
    }
  }
  return total;
}

template <class T, class Gradient, Moments R>
SHARDLINE_SIMD void update_loop(const UpdateArgs& args, const Coefficients<Wide<T>> c, std::int64_t begin,
                                std::int64_t end) {
  auto* __restrict weights = static_cast<T*>(args.weights);
  auto* __restrict residuals = static_cast<Residual<T>*>(args.residual);
  const auto* __restrict gradients = static_cast<const Gradient*>(args.gradients);
  auto* __restrict firsts = static_cast<Wide<T>*>(args.first);
  auto* __restrict seconds = static_cast<Wide<T>*>(args.second);
#pragma GCC ivdep
  for (std::int64_t i = begin; i < end; ++i) {
    Residual<T> residual{};
    Wide<T> first{};
    Wide<T> second{};
    if constexpr (kHasResidual<T>) residual = residuals[i];
    if constexpr (R != Moments::none) first = firsts[i];
    if constexpr (R == Moments::both) second = seconds[i];
    split<T>(updated<R>(c, join<T>(weights[i], residual), widen(gradients[i]), first, second), weights[i],
             residual);
    if constexpr (kHasResidual<T>) residuals[i] = residual;
    if constexpr (R != Moments::none) firsts[i] = first;
    if constexpr (R == Moments::both) seconds[i] = second;
  }
}

}  // namespace

void pack(const PackArgs& args) {
  const std::int64_t size = size_of(args.dtype);
  if (args.add) {
    with_type(args.dtype, [&]<class T>(T) {
      add_loop(static_cast<T*>(args.to), static_cast<const T*>(args.from), args.count);
    });
  } else if (args.count > 0) {
    std::memcpy(args.to, args.from, args.count * size);
  }
  std::memset(static_cast<char*>(args.to) + args.count * size, 0, (args.padded - args.count) * size);
}

void accumulate(const AccumulateArgs& args) {
  const auto sum = [&](std::int64_t begin, std::int64_t end) {
    return with_type(args.dtype, [&]<class T>(T) {
      return with_gradient_type<T>(
          args.shard_dtype, [&]<class Shard>(Shard) { return accumulate_as<T, Shard>(args, begin, end); });
    });
  };
  if (args.tiles == nullptr) return static_cast<void>(sum(0, args.count));
  const Interval* last = args.tiles + args.tile_count;
  for (const Interval* tile = std::ranges::upper_bound(args.tiles, last, args.first, {}, &Interval::end);
       tile != last && tile->begin < args.first + args.count; ++tile) {
    const Norms part = sum(std::max<std::int64_t>(tile->begin - args.first, 0),
                           std::min(tile->end - args.first, args.count));
    Norms& norms = args.norms[tile - args.tiles];
    norms = tile->begin < args.first ? merged(norms, part) : part;
  }
}

void fold(const FoldArgs& args) {
  for (std::int64_t p = 0; p < args.parameters; ++p) {
    Norms norms;
    for (std::int64_t t = args.tiles_of[p].begin; t < args.tiles_of[p].end; ++t)
      norms = merged(norms, args.tiles[t]);
    store_norms(args, p, norms);
  }
}

void decide(const DecideArgs& args) {
  double squares = 0;
  for (std::int64_t p = 0; p < args.parameters; ++p) squares += scaled_squares(args, p);
  decide_step(args, squares);
}

void coefficients(const CoefficientArgs& args) {
  for (std::int64_t p = 0; p < args.parameters; ++p) set_coefficients(args, p);
}

void update(const UpdateArgs& args, std::int64_t begin, std::int64_t end) {
  for (std::int64_t s = 0; s < args.segment_count && begin < end; ++s) {
    const std::int64_t stop = std::min(end, args.segments[s].end);
    if (stop <= begin) continue;
    const Coefficients<double>& c = args.coefficients[args.segments[s].parameter];
    if (c.active && args.small) {
      update_blocks(args, args.segments[s], begin, stop);
    } else if (c.active) {
      with_operands(args, [&]<class T, class Gradient>(T, Gradient, auto moments) {
        update_loop<T, Gradient, decltype(moments)::value>(args, rounded_to<Wide<T>>(c), begin, stop);
      });
    }
    begin = stop;
  }
}

void convert_master(const MasterArgs& args) {
  with_type(args.dtype, [&]<class T>(T) {
    for (std::int64_t i = 0; i < args.count; ++i) kernels::convert_master<T>(args, i);
  });
}

}  // namespace shardline::kernels::cpu

#include "kernels/cpu/kernels.h"

#include <algorithm>

#include "kernels/math.h"

// The resolvers of cloned functions run before ThreadSanitizer has started, and crash under it.
#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12 && !defined(__SANITIZE_THREAD__)
#define SHARDLINE_SIMD __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define SHARDLINE_SIMD
#endif

namespace shardline::kernels::cpu {
namespace {

/// Elements of a shard that stay in the first-level cache while every piece is added to them.
constexpr std::int64_t kTile = 2048;

template <class T>
SHARDLINE_SIMD void add_loop(T* to, const T* from, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) to[i] = narrow<T>(widen(to[i]) + widen(from[i]));
}

/// Adds up to two pieces at a time: two ranks, the common case on one host, need a single loop.
template <class T, int Pieces, bool Add>
SHARDLINE_SIMD Wide<T> sum_loop(Wide<T>* shard, const T* a, const T* b, std::int64_t count) {
  Wide<T> squares = 0;
#pragma omp simd reduction(+ : squares)
  for (std::int64_t i = 0; i < count; ++i) {
    Wide<T> sum = 0;
    if constexpr (Add) sum = shard[i];
    if constexpr (Pieces > 0) sum += widen(a[i]);
    if constexpr (Pieces > 1) sum += widen(b[i]);
    if constexpr (Pieces > 0) shard[i] = sum;
    squares += sum * sum;
  }
  return squares;
}

template <class T>
double accumulate_as(const AccumulateArgs& args) {
  // Our own piece goes first, since the shard may be that piece.
  const auto piece = [&](int n) { return piece_of<T>(args, (args.own_index + n) % args.pieces); };
  double total = 0;
  for (std::int64_t at = 0; at < args.count; at += kTile) {
    const std::int64_t count = std::min(kTile, args.count - at);
    auto* shard = static_cast<Wide<T>*>(args.shard) + at;
    Wide<T> squares = args.pieces == 0 ? sum_loop<T, 0, true>(shard, nullptr, nullptr, count) : 0;
    for (int n = 0; n < args.pieces; n += 2) {
      const bool add = args.add || n > 0;
      const T* a = piece(n) + at;
      if (n + 1 < args.pieces) {
        const T* b = piece(n + 1) + at;
        squares = add ? sum_loop<T, 2, true>(shard, a, b, count) : sum_loop<T, 2, false>(shard, a, b, count);
      } else {
        squares = add ? sum_loop<T, 1, true>(shard, a, a, count) : sum_loop<T, 1, false>(shard, a, a, count);
      }
    }
    total += squares;
  }
  return total;
}

template <class T, Rule R>
SHARDLINE_SIMD void update_loop(const UpdateArgs& args, const Coefficients<Wide<T>> c, std::int64_t begin,
                                std::int64_t end) {
  auto* __restrict weights = static_cast<T*>(args.weights);
  auto* __restrict extras = static_cast<Extra<T>*>(args.extra);
  const auto* __restrict gradients = static_cast<const Wide<T>*>(args.gradients);
  auto* __restrict firsts = static_cast<Wide<T>*>(args.first);
  auto* __restrict seconds = static_cast<Wide<T>*>(args.second);
#pragma GCC ivdep
  for (std::int64_t i = begin; i < end; ++i) {
    Extra<T> extra{};
    Wide<T> first{};
    Wide<T> second{};
    if constexpr (kHasExtra<T>) extra = extras[i];
    if constexpr (R != Rule::sgd) first = firsts[i];
    if constexpr (R == Rule::adam) second = seconds[i];
    split<T>(updated<R>(c, join<T>(weights[i], extra), gradients[i], first, second), weights[i], extra);
    if constexpr (kHasExtra<T>) extras[i] = extra;
    if constexpr (R != Rule::sgd) firsts[i] = first;
    if constexpr (R == Rule::adam) seconds[i] = second;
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

double accumulate(const AccumulateArgs& args) {
  return with_type(args.dtype, [&]<class T>(T) { return accumulate_as<T>(args); });
}

void decide(const DecideArgs& args) {
  decide_step(args);
  for (std::int64_t p = 0; p < args.parameters; ++p) decide_parameter(args, p);
}

void update(const UpdateArgs& args, std::int64_t begin, std::int64_t end) {
  for (std::int64_t s = 0; s < args.segment_count && begin < end; ++s) {
    const std::int64_t stop = std::min(end, args.segments[s].end);
    if (stop <= begin) continue;
    if (const auto& c = args.coefficients[args.segments[s].parameter]; c.active) {
      with_type(args.dtype, [&]<class T>(T) {
        with_rule(args, [&](auto rule) {
          update_loop<T, decltype(rule)::value>(args, rounded_to<Wide<T>>(c), begin, stop);
        });
      });
    }
    begin = stop;
  }
}

void join_master(DType dtype, const void* weights, const void* extra, float* master, std::int64_t count) {
  with_type(dtype, [&]<class T>(T) {
    if constexpr (kHasExtra<T>) {
      for (std::int64_t i = 0; i < count; ++i) {
        master[i] = join<T>(static_cast<const T*>(weights)[i], static_cast<const Extra<T>*>(extra)[i]);
      }
    }
  });
}

void split_master(DType dtype, const float* master, void* weights, void* extra, std::int64_t count) {
  with_type(dtype, [&]<class T>(T) {
    if constexpr (kHasExtra<T>) {
      for (std::int64_t i = 0; i < count; ++i) {
        split<T>(master[i], static_cast<T*>(weights)[i], static_cast<Extra<T>*>(extra)[i]);
      }
    }
  });
}

}  // namespace shardline::kernels::cpu

#include <cub/block/block_reduce.cuh>
#include <thrust/execution_policy.h>
#include <thrust/for_each.h>
#include <thrust/iterator/counting_iterator.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "kernels/cuda/kernels.h"
#include "kernels/levels.h"
#include "kernels/small.h"

namespace shardline::kernels::cuda {
namespace {

constexpr int kThreads = 256;

/// Elements that a thread moves at once: 128 bits of fp32. Neighbouring threads then touch
/// neighbouring addresses in every access, which eight elements would not.
constexpr int kLanes = 4;

template <class T, int N = kLanes>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T lane[N];
};

template <class T>
__device__ Vector<T>& vector_at(void* base, std::int64_t index) {
  return static_cast<Vector<T>*>(base)[index];
}

template <class T>
__device__ Vector<T> load(const void* base, std::int64_t index) {
  return static_cast<const Vector<T>*>(base)[index];
}

__device__ std::int64_t thread_index() {
  return static_cast<std::int64_t>(blockIdx.x) * kThreads + threadIdx.x;
}

unsigned blocks_for(std::int64_t threads) {
  return static_cast<unsigned>(std::max<std::int64_t>(1, (threads + kThreads - 1) / kThreads));
}

void check_launch(const char* kernel) {
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("shardline's CUDA kernel ") + kernel +
                             " did not launch: " + cudaGetErrorString(error) +
                             (error == cudaErrorNoKernelImageForDevice
                                  ? ". shardline was built for other cards. Build it afresh on this machine, "
                                    "or with CUDAARCHS set to this card's architecture, such as 86."
                                  : ""));
  }
}

/// Elements in 128 bits.
template <class T>
constexpr int kPackWidth = 16 / sizeof(T);

/// This thread's elements, as one vector where both pointers allow it.
template <class T>
__device__ void pack_elements(const PackArgs& args) {
  constexpr int N = kPackWidth<T>;
  const std::int64_t begin = thread_index() * N;
  T* to = static_cast<T*>(args.to);
  const T* from = static_cast<const T*>(args.from);
  const auto addresses = reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from);
  if (addresses % 16 == 0 && begin + N <= args.count) {
    auto values = *reinterpret_cast<const Vector<T, N>*>(from + begin);
    if (args.add) {
      const auto old = *reinterpret_cast<const Vector<T, N>*>(to + begin);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        values.lane[i] = narrow<T>(widen(old.lane[i]) + widen(values.lane[i]));
      }
    }
    *reinterpret_cast<Vector<T, N>*>(to + begin) = values;
    return;
  }
  for (std::int64_t i = begin; i < begin + N && i < args.padded; ++i) {
    if (i >= args.count) {
      to[i] = T{};
    } else {
      to[i] = args.add ? narrow<T>(widen(to[i]) + widen(from[i])) : from[i];
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) pack_kernel(PackArgs args) {
  pack_elements<T>(args);
}

/// A row of the grid for each tensor.
template <class T>
__global__ void __launch_bounds__(kThreads) pack_many_kernel(PackBatch batch) {
  const PackArgs args = batch.each[blockIdx.y];
  pack_elements<T>(args);
}

struct Merge {
  __device__ Norms operator()(const Norms& a, const Norms& b) const { return merged(a, b); }
};

/// The norms of all of a block's threads, on its first thread.
__device__ Norms merge_block(const Norms& own) {
  using Reduce = cub::BlockReduce<Norms, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  return Reduce(storage).Reduce(own, Merge());
}

/// One block for each tile.
template <class T, class Shard>
__global__ void __launch_bounds__(kThreads) accumulate_kernel(AccumulateArgs args) {
  using Real = Wide<T>;
  // A lone piece that is the shard itself only needs its norms taken.
  const bool changes = args.pieces > 1 || (args.pieces == 1 && (args.own != args.shard || args.scale != 1));
  const auto scale = static_cast<Real>(args.scale);
  const std::int64_t start = blockIdx.x * kTile;
  const Interval tile = args.tiles != nullptr
                            ? args.tiles[blockIdx.x]
                            : Interval{start, start + kTile < args.count ? start + kTile : args.count};
  Real squares = 0;
  Real magnitudes = 0;
  Real largest = 0;
  for (std::int64_t v = tile.begin / kLanes + threadIdx.x; v < tile.end / kLanes; v += kThreads) {
    Vector<Real> sum{};
    Vector<Shard> stored{};
    if (args.held > 0) stored = load<Shard>(args.shard, v);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) sum.lane[i] = widen(stored.lane[i]);
    for (int n = 0; n < args.pieces; ++n) {
      const auto piece = load<T>(piece_of<T>(args, (args.own_index + n) % args.pieces), v);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) sum.lane[i] += scale * widen(piece.lane[i]);
    }
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if constexpr (std::is_same_v<Shard, BFloat16>) {
        stored.lane[i] = rounded_sum(sum.lane[i], args.held);
      } else {
        stored.lane[i] = sum.lane[i];
      }
      const Real magnitude = std::abs(widen(stored.lane[i]));
      squares += magnitude * magnitude;
      magnitudes += magnitude;
      largest = largest > magnitude ? largest : magnitude;
    }
    if (changes) vector_at<Shard>(args.shard, v) = stored;
  }
  if (args.tiles == nullptr) return;
  const Norms block = merge_block({squares, magnitudes, largest});
  if (threadIdx.x == 0) args.norms[blockIdx.x] = block;
}

/// One block for each parameter.
__global__ void __launch_bounds__(kThreads) fold_kernel(FoldArgs args) {
  const Interval tiles = args.tiles_of[blockIdx.x];
  Norms own;
  for (std::int64_t t = tiles.begin + threadIdx.x; t < tiles.end; t += kThreads)
    own = merged(own, args.tiles[t]);
  const Norms block = merge_block(own);
  if (threadIdx.x == 0) store_norms(args, blockIdx.x, block);
}

__global__ void __launch_bounds__(kThreads) decide_kernel(DecideArgs args) {
  Norms own;
  for (std::int64_t p = threadIdx.x; p < args.parameters; p += kThreads)
    own.squares += scaled_squares(args, p);
  const Norms block = merge_block(own);
  if (threadIdx.x == 0) decide_step(args, block.squares);
}

struct SetCoefficients {
  CoefficientArgs args;
  __device__ void operator()(std::int64_t parameter) const { set_coefficients(args, parameter); }
};

template <class T>
struct ConvertMaster {
  MasterArgs args;
  __device__ void operator()(std::int64_t i) const { kernels::convert_master<T>(args, i); }
};

/// Calls `body` with each index below `count`. This policy does not wait for the stream.
template <class Body>
void for_each_index(std::int64_t count, const Body& body, cudaStream_t stream) {
  thrust::for_each_n(thrust::cuda::par_nosync.on(stream), thrust::counting_iterator<std::int64_t>(0), count,
                     body);
}

__device__ std::int64_t segment_at(const UpdateArgs& args, std::int64_t element) {
  std::int64_t low = 0;
  for (std::int64_t high = args.segment_count - 1; low < high;) {
    const std::int64_t middle = (low + high) / 2;
    if (args.segments[middle].end > element) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

template <class T, class Gradient, Moments R>
__global__ void __launch_bounds__(kThreads) update_kernel(UpdateArgs args) {
  using Real = Wide<T>;
  const std::int64_t v = thread_index();
  if (v >= args.count / kLanes) return;
  // These loads go first, so that they are in flight during the search.
  auto weights = load<T>(args.weights, v);
  const auto gradients = load<Gradient>(args.gradients, v);
  Vector<Residual<T>> residual{};
  Vector<Real> first{};
  Vector<Real> second{};
  if constexpr (kHasResidual<T>) residual = load<Residual<T>>(args.residual, v);
  if constexpr (R != Moments::none) first = load<Real>(args.first, v);
  if constexpr (R == Moments::both) second = load<Real>(args.second, v);

  const Segment& segment = args.segments[segment_at(args, v * kLanes)];
  const auto c = rounded_to<Real>(args.coefficients[segment.parameter]);
  if (!c.active) return;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    const Real master = join<T>(weights.lane[i], residual.lane[i]);
    split<T>(updated<R>(c, master, widen(gradients.lane[i]), first.lane[i], second.lane[i]), weights.lane[i],
             residual.lane[i]);
  }
  vector_at<T>(args.weights, v) = weights;
  if constexpr (kHasResidual<T>) vector_at<Residual<T>>(args.residual, v) = residual;
  if constexpr (R != Moments::none) vector_at<Real>(args.first, v) = first;
  if constexpr (R == Moments::both) vector_at<Real>(args.second, v) = second;
}

/// The threads that share a block of small state. Each has a vector in both halves of it, and so whole words
/// of its codes.
constexpr int kBlockThreads = kBlock / 2 / kLanes;

template <bool Signed>
struct MomentPart {
  Vector<Word16> halves[2]{};

  __device__ void unpack(const MomentBlock& block, int part) {
    const MomentCodes<Signed> codes(block.scale);
    const auto* words = reinterpret_cast<const Vector<Word16, 2>*>(block.codes + part * kLanes);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const Word16 both = words[i / 2].lane[i % 2];
      halves[0].lane[i] = codes.value(both, true);
      halves[1].lane[i] = codes.value(both, false);
    }
  }

  /// All threads of the block call it. Each has read the old scale by the time that it meets the others.
  __device__ void pack(MomentBlock& block, int part, std::uint32_t dither) const {
    Range range;
#pragma unroll
    for (int i = 0; i < 2 * kLanes; ++i) range.include(Range::of(halves[i / kLanes].lane[i % kLanes]));
    const unsigned sharers = ((1U << kBlockThreads) - 1) << (threadIdx.x % warpSize - part);
#pragma unroll
    for (int distance = 1; distance < kBlockThreads; distance *= 2)
      range.include(bits_as<Range>(__shfl_xor_sync(sharers, bits_as<unsigned>(range), distance)));
    const MomentScale scale = MomentCodes<Signed>::covering(range);
    const MomentCodes<Signed> codes(scale, dither);
    auto* words = reinterpret_cast<Vector<Word16, 2>*>(block.codes + part * kLanes);
#pragma unroll
    for (int i = 0; i < kLanes; i += 2) {
      words[i / 2] = {{codes.codes(halves[0].lane[i], halves[1].lane[i]),
                       codes.codes(halves[0].lane[i + 1], halves[1].lane[i + 1])}};
    }
    if (part == 0) block.scale = scale;
  }
};

template <class T, class Gradient, Moments R>
__global__ void __launch_bounds__(kThreads) small_update_kernel(UpdateArgs args) {
  const std::int64_t block = thread_index() / kBlockThreads;
  const int part = static_cast<int>(threadIdx.x % kBlockThreads);
  if (block >= args.count / kBlock) return;
  const auto index = [&](int half) { return (2 * block + half) * kBlockThreads + part; };
  // These loads go first, so that they are in flight during the search.
  Vector<T> weights[2];
  Vector<Gradient> gradients[2];
  Vector<SmallResidual<T>> residuals[2]{};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    weights[half] = load<T>(args.weights, index(half));
    gradients[half] = load<Gradient>(args.gradients, index(half));
    if constexpr (kHasResidual<T>) residuals[half] = load<SmallResidual<T>>(args.residual, index(half));
  }
  MomentPart<true> first;
  MomentPart<false> second;
  if constexpr (R != Moments::none) first.unpack(static_cast<MomentBlock*>(args.first)[block], part);
  if constexpr (R == Moments::both) second.unpack(static_cast<MomentBlock*>(args.second)[block], part);

  const Segment& segment = args.segments[segment_at(args, block * kBlock)];
  const auto c = small_coefficients(args.coefficients[segment.parameter]);
  if (!c.active) return;
  const Dither dither = Dither::of(c.step, block + segment.to_parameter / kBlock);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    T* weight = weights[half].lane;
    SmallResidual<T>* residual = residuals[half].lane;
#pragma unroll
    for (int i = 0; i < kLanes; i += 2) {
      Residual<T> rests[2] = {widened_residual<T>(weight[i], residual[i]),
                              widened_residual<T>(weight[i + 1], residual[i + 1])};
      update_pair<R>(c, dither, weight + i, rests, gradients[half].lane + i, first.halves[half].lane + i,
                     second.halves[half].lane + i);
      residual[i] = narrowed_residual<T>(rests[0]);
      residual[i + 1] = narrowed_residual<T>(rests[1]);
    }
    vector_at<T>(args.weights, index(half)) = weights[half];
    if constexpr (kHasResidual<T>) vector_at<SmallResidual<T>>(args.residual, index(half)) = residuals[half];
  }
  if constexpr (R != Moments::none)
    first.pack(static_cast<MomentBlock*>(args.first)[block], part, dither.first);
  if constexpr (R == Moments::both)
    second.pack(static_cast<MomentBlock*>(args.second)[block], part, dither.second);
}

template <class T, int Bits>
struct QuantizeBlock {
  QuantizedArgs args;
  __device__ void operator()(std::int64_t block) const { quantize_block<T, Bits>(args, block); }
};

/// Vectors that a thread writes, so that filling the table of levels costs little.
constexpr int kDequantizeRounds = 4;

/// A thread writes 128 bits at a time, beside its neighbours'. The 16 levels lie in 16 banks of shared
/// memory, so looking them up has no conflicts.
template <class T, int Bits>
__global__ void __launch_bounds__(kThreads) dequantize_kernel(QuantizedArgs args) {
  constexpr int kWidth = 16 / sizeof(T);
  using Codes = Vector<std::uint8_t, kWidth * Bits / 8>;
  __shared__ float levels[kNf4Levels];
  if (threadIdx.x < kNf4Levels) levels[threadIdx.x] = nf4_level(static_cast<int>(threadIdx.x));
  __syncthreads();
#pragma unroll
  for (int round = 0; round < kDequantizeRounds; ++round) {
    const std::int64_t v = (std::int64_t{blockIdx.x} * kDequantizeRounds + round) * kThreads + threadIdx.x;
    const std::int64_t block = v / (kBlock / kWidth);
    if (block >= args.blocks) return;
    const Codes codes = reinterpret_cast<const Codes*>(args.codes)[v];
    const float scale = args.scales[block];
    Vector<T, kWidth> values;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const std::uint8_t byte = codes.lane[i * Bits / 8];
      values.lane[i] =
          dequantized<T>(Bits == 8 ? int8_level(byte) : levels[i % 2 == 0 ? byte >> 4 : byte & 15], scale);
    }
    static_cast<Vector<T, kWidth>*>(args.values)[v] = values;
  }
}

}  // namespace

void quantize(const QuantizedArgs& args, cudaStream_t stream) {
  with_format(args, [&](auto zero, auto bits) {
    for_each_index(args.blocks, QuantizeBlock<decltype(zero), decltype(bits)::value>{args}, stream);
  });
  check_launch("quantize");
}

void dequantize(const QuantizedArgs& args, cudaStream_t stream) {
  const std::int64_t threads = args.blocks * kBlock * size_of(args.dtype) / 16 / kDequantizeRounds;
  with_format(args, [&](auto zero, auto bits) {
    dequantize_kernel<decltype(zero), decltype(bits)::value>
        <<<blocks_for(threads), kThreads, 0, stream>>>(args);
  });
  check_launch("dequantize");
}

void pack(const PackArgs& args, cudaStream_t stream) {
  with_type(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    const unsigned blocks = blocks_for((args.padded + kPackWidth<T> - 1) / kPackWidth<T>);
    pack_kernel<T><<<blocks, kThreads, 0, stream>>>(args);
  });
  check_launch("pack");
}

void pack_many(const PackBatch& batch, cudaStream_t stream) {
  std::int64_t longest = 0;
  for (int i = 0; i < batch.count; ++i) longest = std::max(longest, batch.each[i].padded);
  with_type(batch.each[0].dtype, [&](auto zero) {
    using T = decltype(zero);
    const dim3 grid(blocks_for((longest + kPackWidth<T> - 1) / kPackWidth<T>), batch.count);
    pack_many_kernel<T><<<grid, kThreads, 0, stream>>>(batch);
  });
  check_launch("pack");
}

void accumulate(const AccumulateArgs& args, cudaStream_t stream) {
  const std::int64_t tiles = args.tiles != nullptr ? args.tile_count : (args.count + kTile - 1) / kTile;
  if (tiles == 0) return;
  with_type(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    with_gradient_type<T>(args.shard_dtype, [&](auto shard) {
      accumulate_kernel<T, decltype(shard)><<<static_cast<unsigned>(tiles), kThreads, 0, stream>>>(args);
    });
  });
  check_launch("accumulate");
}

void fold(const FoldArgs& args, cudaStream_t stream) {
  fold_kernel<<<static_cast<unsigned>(args.parameters), kThreads, 0, stream>>>(args);
  check_launch("fold");
}

void decide(const DecideArgs& args, cudaStream_t stream) {
  decide_kernel<<<1, kThreads, 0, stream>>>(args);
  check_launch("decide");
}

void coefficients(const CoefficientArgs& args, cudaStream_t stream) {
  for_each_index(args.parameters, SetCoefficients{args}, stream);
  check_launch("coefficients");
}

void convert_master(const MasterArgs& args, cudaStream_t stream) {
  with_type(args.dtype,
            [&](auto zero) { for_each_index(args.count, ConvertMaster<decltype(zero)>{args}, stream); });
  check_launch("convert_master");
}

void update(const UpdateArgs& args, cudaStream_t stream) {
  with_operands(args, [&](auto weight, auto gradient, auto moments) {
    using T = decltype(weight);
    if (!args.small) {
      update_kernel<T, decltype(gradient), decltype(moments)::value>
          <<<blocks_for(args.count / kLanes), kThreads, 0, stream>>>(args);
    } else if constexpr (sizeof(T) <= sizeof(float)) {
      small_update_kernel<T, decltype(gradient), decltype(moments)::value>
          <<<blocks_for(args.count / kBlock * kBlockThreads), kThreads, 0, stream>>>(args);
    }
  });
  check_launch("update");
}

}  // namespace shardline::kernels::cuda

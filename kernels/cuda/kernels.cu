#include <cub/block/block_reduce.cuh>
#include <thrust/execution_policy.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/transform.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "kernels/cuda/kernels.h"
#include "kernels/math.h"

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
                             " did not launch: " + cudaGetErrorString(error));
  }
}

/// N is 128 bits' worth where both pointers allow it, and 1 otherwise.
template <class T, int N>
__global__ void __launch_bounds__(kThreads) pack_kernel(PackArgs args) {
  const std::int64_t begin = thread_index() * N;
  T* to = static_cast<T*>(args.to);
  const T* from = static_cast<const T*>(args.from);
  if (begin + N <= args.count) {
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
__global__ void __launch_bounds__(kThreads) accumulate_kernel(AccumulateArgs args, double* partials) {
  using Real = Wide<T>;
  // A lone piece that is the shard itself only needs its norm taken.
  const bool changes = args.pieces > 1 || (args.pieces == 1 && args.own != args.shard);
  double squares = 0;
  for (std::int64_t v = thread_index(); v < args.count / kLanes; v += kPartials * kThreads) {
    Vector<Real> sum{};
    if (args.add) sum = load<Real>(args.shard, v);
    for (int n = 0; n < args.pieces; ++n) {
      const auto piece = load<T>(piece_of<T>(args, (args.own_index + n) % args.pieces), v);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) sum.lane[i] += widen(piece.lane[i]);
    }
    if (changes) vector_at<Real>(args.shard, v) = sum;
    Real local = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) local += sum.lane[i] * sum.lane[i];
    squares += local;
  }
  using Reduce = cub::BlockReduce<double, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  const double block = Reduce(storage).Sum(squares);
  if (threadIdx.x == 0) partials[blockIdx.x] = block;
}

struct StridedSum {
  const double* values;
  std::int64_t count;
  std::int64_t stride;

  __device__ double operator()(std::int64_t start) const {
    double sum = 0;
    for (std::int64_t i = start; i < count; i += stride) sum += values[i];
    return sum;
  }
};

__global__ void __launch_bounds__(kThreads) decide_kernel(DecideArgs args) {
  if (threadIdx.x == 0) decide_step(args);
  __syncthreads();
  for (std::int64_t p = threadIdx.x; p < args.parameters; p += kThreads) decide_parameter(args, p);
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

template <class T, Rule R>
__global__ void __launch_bounds__(kThreads) update_kernel(UpdateArgs args) {
  using Real = Wide<T>;
  const std::int64_t v = thread_index();
  if (v >= args.count / kLanes) return;
  // These loads go first, so that they are in flight during the search.
  auto weights = load<T>(args.weights, v);
  const auto gradients = load<Real>(args.gradients, v);
  Vector<Extra<T>> extra{};
  Vector<Real> first{};
  Vector<Real> second{};
  if constexpr (kHasExtra<T>) extra = load<Extra<T>>(args.extra, v);
  if constexpr (R != Rule::sgd) first = load<Real>(args.first, v);
  if constexpr (R == Rule::adam) second = load<Real>(args.second, v);

  const Segment& segment = args.segments[segment_at(args, v * kLanes)];
  const auto c = rounded_to<Real>(args.coefficients[segment.parameter]);
  if (!c.active) return;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    const Real master = join<T>(weights.lane[i], extra.lane[i]);
    split<T>(updated<R>(c, master, gradients.lane[i], first.lane[i], second.lane[i]), weights.lane[i],
             extra.lane[i]);
  }
  vector_at<T>(args.weights, v) = weights;
  if constexpr (kHasExtra<T>) vector_at<Extra<T>>(args.extra, v) = extra;
  if constexpr (R != Rule::sgd) vector_at<Real>(args.first, v) = first;
  if constexpr (R == Rule::adam) vector_at<Real>(args.second, v) = second;
}

}  // namespace

void pack(const PackArgs& args, cudaStream_t stream) {
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(args.to) | reinterpret_cast<std::uintptr_t>(args.from);
  with_type(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kWidth = 16 / sizeof(T);
    if (addresses % 16 == 0) {
      const std::int64_t threads = (args.padded + kWidth - 1) / kWidth;
      pack_kernel<T, kWidth><<<blocks_for(threads), kThreads, 0, stream>>>(args);
    } else {
      pack_kernel<T, 1><<<blocks_for(args.padded), kThreads, 0, stream>>>(args);
    }
  });
  check_launch("pack");
}

void accumulate(const AccumulateArgs& args, double* partials, cudaStream_t stream) {
  with_type(args.dtype, [&](auto zero) {
    accumulate_kernel<decltype(zero)><<<kPartials, kThreads, 0, stream>>>(args, partials);
  });
  check_launch("accumulate");
}

void total(const double* partials, std::int64_t count, double* scratch, double* result, cudaStream_t stream) {
  // thrust::reduce hands its result to the host, and so waits. Transforms leave it on the device,
  // and need no temporary memory.
  constexpr std::int64_t kFewer = 32;
  const auto policy = thrust::cuda::par_nosync.on(stream);
  const auto fold = [&](const double* from, std::int64_t size, double* to, std::int64_t sums) {
    const thrust::counting_iterator<std::int64_t> start(0);
    thrust::transform(policy, start, start + sums, to, StridedSum{from, size, sums});
  };
  fold(partials, count, scratch, kPartials);
  fold(scratch, kPartials, scratch, kFewer);  // thread i alone reads and writes element i
  fold(scratch, kFewer, result, 1);
  check_launch("total");
}

void decide(const DecideArgs& args, cudaStream_t stream) {
  decide_kernel<<<1, kThreads, 0, stream>>>(args);
  check_launch("decide");
}

void update(const UpdateArgs& args, cudaStream_t stream) {
  with_type(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    with_rule(args, [&](auto rule) {
      update_kernel<T, decltype(rule)::value><<<blocks_for(args.count / kLanes), kThreads, 0, stream>>>(args);
    });
  });
  check_launch("update");
}

}  // namespace shardline::kernels::cuda

// The launches of kernels.cu, as the CPU's kernels, and the calls into cuBLAS that a weight gradient needs.
#include "kernels/cuda/kernels.h"

#include "kernels/cpu/kernels.h"
#include "kernels/formats.h"
#include "tests/cards/driver.h"

struct cublasContext {
  cudaStream_t stream = nullptr;
};

namespace shardline::kernels::cuda {
namespace {

/// kernels.cu moves 16 bytes at a time, except in pack().
template <class T>
T* aligned(T* address) {
  cards::require(reinterpret_cast<std::uintptr_t>(address) % 16 == 0, cudaErrorMisalignedAddress,
                 "misaligned address");
  return address;
}

void pack_with(const cards::Kernel& use, const PackArgs& args) {
  const std::int64_t size = size_of(args.dtype);
  cpu::pack({args.dtype, use(args.to, args.padded * size), use(args.from, args.count * size), args.count,
             args.padded, args.add});
}

}  // namespace

void pack(const PackArgs& args, cudaStream_t stream) { pack_with(cards::Kernel("pack", stream), args); }

void pack_many(const PackBatch& batch, cudaStream_t stream) {
  const cards::Kernel use("pack", stream);
  cards::require(batch.count > 0, cudaErrorInvalidConfiguration, "pack was launched with no blocks");
  for (int i = 0; i < batch.count; ++i) {
    PackArgs args = batch.each[i];
    args.dtype = batch.each[0].dtype;
    pack_with(use, args);
  }
}

void accumulate(const AccumulateArgs& args, cudaStream_t stream) {
  const cards::Kernel use("accumulate", stream);
  const std::int64_t size = size_of(args.dtype);
  AccumulateArgs own = args;
  own.shard = use(aligned(args.shard), args.count * size_of(args.shard_dtype));
  own.own = use(aligned(args.own), args.count * size);
  own.others = use(aligned(args.others), ((args.pieces - 1) * args.stride + args.count) * size);
  own.tiles = use(args.tiles, args.tile_count);
  own.norms = use(args.norms, args.tile_count);
  if (args.tiles == nullptr || args.tile_count > 0) cpu::accumulate(own);
}

void fold(const FoldArgs& args, cudaStream_t stream) {
  const cards::Kernel use("fold", stream);
  cards::require(args.parameters > 0, cudaErrorInvalidConfiguration, "fold was launched with no blocks");
  const Interval* tiles_of = use(args.tiles_of, args.parameters);
  const std::int64_t tiles = std::ranges::max(std::span(tiles_of, args.parameters), {}, &Interval::end).end;
  cpu::fold({use(args.tiles, tiles), tiles_of, args.parameters, use(args.norms, 3 * args.parameters)});
}

void decide(const DecideArgs& args, cudaStream_t stream) {
  const cards::Kernel use("decide", stream);
  cpu::decide({use(args.control), args.parameters, use(args.squares, args.parameters),
               use(args.factors, args.parameters), use(args.loss_scale), args.divisor, args.max_norm,
               args.dynamic_scale});
}

void coefficients(const CoefficientArgs& args, cudaStream_t stream) {
  const cards::Kernel use("coefficients", stream);
  const std::int64_t count = args.parameters;
  const std::int32_t* group_of = use(args.group_of, count);
  const int groups = count > 0 ? std::ranges::max(std::span(group_of, count)) + 1 : 0;
  cpu::coefficients({use(args.control), count, use(args.factors, count), use(args.groups, groups), group_of,
                     use(args.steps, count), use(args.coefficients, count)});
}

void convert_master(const MasterArgs& args, cudaStream_t stream) {
  const cards::Kernel kernel("convert_master", stream);
  const bool reads = args.to_master;
  cpu::convert_master(
      {args.dtype, kernel.use(args.weights, args.count * size_of(args.dtype), !reads),
       kernel.use(args.residual, args.count * residual_size_of(args.dtype, args.small), !reads),
       static_cast<float*>(kernel.use(args.master, args.count * sizeof(float), reads)), args.count, reads,
       args.small});
}

namespace {

QuantizedArgs on_host(const cards::Kernel& kernel, const QuantizedArgs& args, bool to_values) {
  const std::int64_t count = args.blocks * kBlock;
  return {args.dtype,
          args.bits,
          kernel.use(aligned(args.values), count * size_of(args.dtype), to_values),
          static_cast<std::uint8_t*>(kernel.use(aligned(args.codes), count * args.bits / 8, !to_values)),
          static_cast<float*>(kernel.use(args.scales, args.blocks * sizeof(float), !to_values)),
          args.blocks};
}

}  // namespace

void quantize(const QuantizedArgs& args, cudaStream_t stream) {
  cpu::quantize(on_host(cards::Kernel("quantize", stream), args, false));
}

void dequantize(const QuantizedArgs& args, cudaStream_t stream) {
  cpu::dequantize(on_host(cards::Kernel("dequantize", stream), args, true));
}

void update(const UpdateArgs& args, cudaStream_t stream) {
  const cards::Kernel use("update", stream);
  const std::int64_t moment = moment_bytes(args.dtype, args.count, args.small);
  const Segment* segments = use(args.segments, args.segment_count);
  const std::int64_t parameters =
      std::ranges::max(std::span(segments, args.segment_count), {}, &Segment::parameter).parameter + 1;
  cpu::update({args.dtype, args.gradient_dtype, args.small,
               use(aligned(args.weights), args.count * size_of(args.dtype)),
               use(aligned(args.residual), args.count * residual_size_of(args.dtype, args.small)),
               use(aligned(args.gradients), args.count * size_of(args.gradient_dtype)),
               use(aligned(args.first), moment), use(aligned(args.second), moment), args.count, segments,
               args.segment_count, use(args.coefficients, parameters)},
              0, args.count);
}

namespace {

/// A matrix by columns, widened, and transposed if asked.
template <class T>
std::vector<Wide<T>> dense(const cards::Kernel& use, const void* data, cublasOperation_t op,
                           std::int64_t rows, std::int64_t columns, std::int64_t leading) {
  const bool plain = op == CUBLAS_OP_N;
  cards::require(leading >= (plain ? rows : columns), CUBLAS_STATUS_INVALID_VALUE,
                 "a leading dimension is too small");
  std::vector<Wide<T>> matrix(rows * columns);
  if (matrix.empty()) return matrix;
  const T* from = use(static_cast<const T*>(data),
                      plain ? (columns - 1) * leading + rows : (rows - 1) * leading + columns);
  for (std::int64_t j = 0; j < columns; ++j) {
    for (std::int64_t i = 0; i < rows; ++i)
      matrix[i + j * rows] = widen(from[plain ? i + j * leading : j + i * leading]);
  }
  return matrix;
}

}  // namespace
}  // namespace shardline::kernels::cuda

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return *handle = new cublasContext, CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasDestroy(cublasHandle_t handle) { return delete handle, CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasSetWorkspace(cublasHandle_t /*handle*/, void* /*memory*/, std::size_t /*bytes*/) {
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasSetMathMode(cublasHandle_t /*handle*/, cublasMath_t /*mode*/) {
  return CUBLAS_STATUS_SUCCESS;
}
const char* cublasGetStatusString(cublasStatus_t status) { return cards::reason_for(status); }

cublasStatus_t cublasGemmEx_64(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                               std::int64_t m, std::int64_t n, std::int64_t k, const void* alpha,
                               const void* a, cudaDataType type, std::int64_t lda, const void* b,
                               cudaDataType type_b, std::int64_t ldb, const void* beta, void* c,
                               cudaDataType type_c, std::int64_t ldc, cublasComputeType_t compute,
                               cublasGemmAlgo_t /*algorithm*/) {
  using namespace shardline::kernels;
  const DType dtype = type == CUDA_R_64F    ? DType::f64
                      : type == CUDA_R_16BF ? DType::bf16
                      : type == CUDA_R_16F  ? DType::f16
                                            : DType::f32;
  return cublasStatus_t(cards::answer(__func__, [&] {
    cards::require(type_b == type && type_c == type &&
                       compute == (type == CUDA_R_64F ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F),
                   CUBLAS_STATUS_NOT_SUPPORTED, "stand-in cards lack this mixture of types");
    cards::require(ldc >= m, CUBLAS_STATUS_INVALID_VALUE, "a leading dimension is too small");
    const cards::Kernel use("gemm", handle->stream);
    with_type(dtype, [&]<class T>(T) {
      const auto left = cuda::dense<T>(use, a, op_a, m, k, lda);
      const auto right = cuda::dense<T>(use, b, op_b, k, n, ldb);
      const Wide<T> scale = *static_cast<const Wide<T>*>(alpha);
      const Wide<T> kept = *static_cast<const Wide<T>*>(beta);
      for (std::int64_t j = 0; j < n; ++j) {
        std::vector<Wide<T>> column(m);
        for (std::int64_t l = 0; l < k; ++l) {
          for (std::int64_t i = 0; i < m; ++i) column[i] += left[i + l * m] * right[l + j * k];
        }
        T* to = use(static_cast<T*>(c) + j * ldc, m);
        for (std::int64_t i = 0; i < m; ++i)
          to[i] = narrow<T>(scale * column[i] + (kept != 0 ? kept * widen(to[i]) : 0));
      }
    });
  }));
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

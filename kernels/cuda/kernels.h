// The kernels as CUDA launches. None waits for the device, and each throws if its launch fails.
#pragma once

#include <cublas_v2.h>
#include <cuda_runtime_api.h>

#include "kernels/arguments.h"
#include "kernels/gemm_layout.h"

namespace shardline::kernels::cuda {

/// Of one dtype. It is a kernel's argument, and those may have 4 kB.
struct PackBatch {
  static constexpr int kMost = 64;
  int count = 0;
  PackArgs each[kMost]{};  // NOLINT(modernize-avoid-c-arrays): std::array has no device code
};

void pack(const PackArgs& args, cudaStream_t stream);
void pack_many(const PackBatch& batch, cudaStream_t stream);
void accumulate(const AccumulateArgs& args, cudaStream_t stream);
void fold(const FoldArgs& args, cudaStream_t stream);
void decide(const DecideArgs& args, cudaStream_t stream);
void coefficients(const CoefficientArgs& args, cudaStream_t stream);
void convert_master(const MasterArgs& args, cudaStream_t stream);
void update(const UpdateArgs& args, cudaStream_t stream);
void quantize(const QuantizedArgs& args, cudaStream_t stream);
void dequantize(const QuantizedArgs& args, cudaStream_t stream);

/// Runs on the handle's stream, and accumulates 16-bit products in fp32.
void gemm(cublasHandle_t handle, DType dtype, const GemmLayout& layout, const void* a, const void* b, void* c,
          bool add);

}  // namespace shardline::kernels::cuda

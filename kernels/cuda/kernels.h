// The kernels as CUDA launches. None waits for the device, and each throws if its launch fails.
#pragma once

#include <cublas_v2.h>
#include <cuda_runtime_api.h>

#include "kernels/arguments.h"
#include "kernels/gemm_layout.h"

namespace shardline::kernels::cuda {

/// `accumulate` leaves its squared norm as this many partial sums, one for each thread block.
constexpr int kPartials = 1024;

void pack(const PackArgs& args, cudaStream_t stream);
void accumulate(const AccumulateArgs& args, double* partials, cudaStream_t stream);

/// Adds up partial sums, always in the same order. `scratch` holds `kPartials` values.
void total(const double* partials, std::int64_t count, double* scratch, double* result, cudaStream_t stream);

void decide(const DecideArgs& args, cudaStream_t stream);
void update(const UpdateArgs& args, cudaStream_t stream);

/// Runs on the handle's stream, and accumulates 16-bit products in fp32.
void gemm(cublasHandle_t handle, DType dtype, const GemmLayout& layout, const void* a, const void* b, void* c,
          bool add);

}  // namespace shardline::kernels::cuda

#include <stdexcept>
#include <string>

#include "kernels/cuda/kernels.h"

namespace shardline::kernels::cuda {
namespace {

cudaDataType cuda_type(DType dtype) {
  switch (dtype) {
    case DType::f64: return CUDA_R_64F;
    case DType::bf16: return CUDA_R_16BF;
    case DType::f16: return CUDA_R_16F;
    default: return CUDA_R_32F;
  }
}

template <class Scalar>
cublasStatus_t gemm_in(cublasComputeType_t compute, cublasHandle_t handle, cudaDataType type,
                       const GemmLayout& l, const void* a, const void* b, void* c, bool add) {
  const Scalar alpha = 1;
  const Scalar beta = add ? 1 : 0;
  return cublasGemmEx_64(handle, l.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N,
                         l.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N, l.m, l.n, l.k, &alpha, a, type, l.lda, b,
                         type, l.ldb, &beta, c, type, l.ldc, compute, CUBLAS_GEMM_DEFAULT);
}

}  // namespace

void gemm(cublasHandle_t handle, DType dtype, const GemmLayout& layout, const void* a, const void* b, void* c,
          bool add) {
  const cudaDataType type = cuda_type(dtype);
  const cublasStatus_t status = dtype == DType::f64
                                    ? gemm_in<double>(CUBLAS_COMPUTE_64F, handle, type, layout, a, b, c, add)
                                    : gemm_in<float>(CUBLAS_COMPUTE_32F, handle, type, layout, a, b, c, add);
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error(std::string("cuBLAS refused a weight gradient: ") +
                             cublasGetStatusString(status));
  }
}

}  // namespace shardline::kernels::cuda

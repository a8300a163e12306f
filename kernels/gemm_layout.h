// A linear layer's weight gradient as one column-major GEMM.
#pragma once

#include <cstdint>

namespace shardline::kernels {

/// C (m by n) = op(A) op(B) + beta C, in the terms of BLAS.
struct GemmLayout {
  bool transpose_a, transpose_b;
  std::int64_t m, n, k;
  std::int64_t lda, ldb, ldc;
};

/// dW (out by in) = dY^T X, for contiguous row-major X (rows by in) and dY (rows by out).
/// BLAS sees each row-major matrix transposed, so it computes dW^T = X^T dY with A = X and B = dY.
constexpr GemmLayout weight_gradient_layout(std::int64_t rows, std::int64_t in, std::int64_t out) {
  return {.transpose_a = false,
          .transpose_b = true,
          .m = in,
          .n = out,
          .k = rows,
          .lda = in,
          .ldb = out,
          .ldc = in};
}

}  // namespace shardline::kernels

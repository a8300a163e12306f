#pragma once

#include <ATen/core/Tensor.h>

namespace shardline {

/// Whether `tensor` is 16-bit on a CPU without instructions for that. LibTorch then multiplies
/// matrices in scalar loops, many times slower than converting them to fp32 first.
bool gemm_is_emulated(const at::Tensor& tensor);

}  // namespace shardline

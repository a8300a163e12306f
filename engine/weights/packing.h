// Between a tensor and its packed bytes. kernels/levels.h has the formats.
#pragma once

#include "engine/device/kernels.h"

namespace shardline {

/// Bytes on the kernels' device. `values` may be on any, and has 32 or 16 bits.
at::Tensor packed(Kernels& kernels, const at::Tensor& values, const Packing& packing);
/// Whether all the values that `bytes` were made from are finite. Waits for the device.
bool has_finite_scales(const at::Tensor& bytes, Quantize format, std::int64_t count);

/// These two give fp32 on the CPU.
at::Tensor unpacked(const at::Tensor& bytes, const Packing& packing, c10::IntArrayRef sizes);
at::Tensor rounded(const at::Tensor& values, const Packing& packing);

}  // namespace shardline

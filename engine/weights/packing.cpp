#include "engine/weights/packing.h"

#include <ATen/ops/constant_pad_nd.h>

#include "engine/backend/backends.h"

namespace shardline {

at::Tensor packed(Kernels& kernels, const at::Tensor& values, const Packing& packing) {
  const std::int64_t count = values.numel();
  at::Tensor flat = flattened(values.detach().to(kernels.device()), packing.dim_order);
  // The copy also gives the kernel memory that it can address, and that is aligned.
  flat = at::constant_pad_nd(flat, {0, in_whole_blocks(count) - count});
  const View bytes = kernels.allocate(DType::byte, packed_bytes(packing.format, count));
  kernels.quantize(packing.format, View::of(flat), bytes);
  return bytes.tensor();
}

bool has_finite_scales(const at::Tensor& bytes, Quantize format, std::int64_t count) {
  const std::int64_t codes = in_whole_blocks(count) * bits_of(format) / 8;
  return bytes.slice(0, codes).view(c10::kFloat).isfinite().all().item<bool>();
}

at::Tensor unpacked(const at::Tensor& bytes, const Packing& packing, c10::IntArrayRef sizes) {
  const View values = View::allocate(c10::kCPU, DType::f32, in_whole_blocks(c10::multiply_integers(sizes)));
  cpu_backend()
      ->make_kernels(c10::kCPU, 0)
      ->dequantize(packing.format, View::of(bytes), values, {0, values.count});
  return tensor_over(values.storage, c10::kFloat, sizes, strides_for(sizes, packing.dim_order));
}

at::Tensor rounded(const at::Tensor& values, const Packing& packing) {
  return unpacked(packed(*cpu_backend()->make_kernels(c10::kCPU, 0), values.to(c10::kFloat), packing),
                  packing, values.sizes());
}

}  // namespace shardline

#include "engine/device/view.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <numeric>

#include "engine/internals/torch_internals.h"

namespace shardline {

std::optional<DType> kernel_dtype(c10::ScalarType type) {
  switch (type) {
    case c10::kFloat: return DType::f32;
    case c10::kDouble: return DType::f64;
    case c10::kBFloat16: return DType::bf16;
    case c10::kHalf: return DType::f16;
    default: return std::nullopt;
  }
}

c10::ScalarType scalar_type(DType dtype) {
  switch (dtype) {
    case DType::f32: return c10::kFloat;
    case DType::f64: return c10::kDouble;
    case DType::bf16: return c10::kBFloat16;
    case DType::f16: return c10::kHalf;
    default: return c10::kByte;
  }
}

View View::of(const at::Tensor& tensor) {
  TORCH_INTERNAL_ASSERT(tensor.is_non_overlapping_and_dense());
  // The const accessor leaves copy-on-write gradients alone.
  auto* data = const_cast<std::byte*>(static_cast<const std::byte*>(tensor.const_data_ptr()));
  const View bytes{tensor.storage(), data, tensor.numel() * tensor.element_size(), DType::byte};
  return bytes.as(kernel_dtype(tensor.scalar_type()).value_or(DType::byte));
}

View View::allocate(c10::Device device, DType dtype, std::int64_t count) {
  return of(at::empty({count}, at::TensorOptions(device).dtype(scalar_type(dtype))));
}

View View::over(void* data, std::int64_t bytes, c10::Device device, std::shared_ptr<void> owner) {
  c10::DataPtr pointer(
      data, new std::shared_ptr<void>(std::move(owner)),
      [](void* held) { delete static_cast<std::shared_ptr<void>*>(held); }, device);
  return {{c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes), std::move(pointer),
           c10::GetAllocator(device.type()), false},
          static_cast<std::byte*>(data),
          bytes};
}

View View::part(std::int64_t offset, std::int64_t size) const {
  TORCH_INTERNAL_ASSERT(offset >= 0 && size >= 0 && offset + size <= count);
  return {storage, data + offset * kernels::size_of(dtype), size, dtype, offloaded};
}

View View::as(DType other) const {
  return {storage, data, bytes() / kernels::size_of(other), other, offloaded};
}

at::Tensor View::tensor() const {
  const std::int64_t offset = count > 0 ? data - static_cast<const std::byte*>(storage.data()) : 0;
  return tensor_over(storage, scalar_type(dtype), {count}, {1}, offset / kernels::size_of(dtype));
}

at::Tensor tensor_over(c10::Storage storage, c10::ScalarType type, c10::IntArrayRef sizes,
                       c10::IntArrayRef strides, std::int64_t offset) {
  const c10::InferenceMode ordinary(false);  // the tensor may outlive the caller's mode
  at::Tensor tensor = internals::make_tensor(std::move(storage), type);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

void set_data(const at::Tensor& tensor, const at::Tensor& data) {
  tensor.is_meta() ? internals::replace_data(tensor, data) : tensor.set_data(data);
}

std::vector<std::int64_t> memory_order(const at::Tensor& tensor) {
  std::vector<std::int64_t> order(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  if (!tensor.is_contiguous() && tensor.is_non_overlapping_and_dense()) {
    std::ranges::stable_sort(order, std::greater(), [&](std::int64_t d) { return tensor.stride(d); });
  }
  return order;
}

std::vector<std::int64_t> strides_for(c10::IntArrayRef sizes, c10::IntArrayRef order) {
  std::vector<std::int64_t> strides(sizes.size());
  std::int64_t stride = 1;
  for (std::size_t i = order.size(); i-- > 0;) {
    strides[order[i]] = stride;
    stride *= std::max<std::int64_t>(1, sizes[order[i]]);
  }
  return strides;
}

at::Tensor flattened(const at::Tensor& tensor, c10::IntArrayRef order) {
  return tensor.detach().permute(order).contiguous().view(-1);
}

}  // namespace shardline

#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "engine/plan/options.h"

namespace shardline {

/// A run of elements on a device: what kernels and collectives take. Unlike a tensor view, making
/// one allocates nothing and does not pass through the dispatcher. It keeps its memory alive.
struct View {
  c10::Storage storage;
  std::byte* data = nullptr;
  std::int64_t count = 0;
  DType dtype = DType::byte;
  /// Host memory that the device can address. Any kernel may use it, but slowly.
  bool offloaded = false;

  /// All of a dense tensor, in memory order. Its dtype is `byte` unless the kernels know it.
  static View of(const at::Tensor& tensor);
  /// Uninitialised memory from torch's allocator.
  static View allocate(c10::Device device, DType dtype, std::int64_t count);
  /// Bytes that `owner` keeps alive.
  static View over(void* data, std::int64_t bytes, c10::Device device, std::shared_ptr<void> owner);

  [[nodiscard]] bool defined() const { return static_cast<bool>(storage); }
  [[nodiscard]] c10::Device device() const { return storage.device(); }
  [[nodiscard]] std::int64_t bytes() const { return count * kernels::size_of(dtype); }
  /// The size of the allocation behind it.
  [[nodiscard]] std::int64_t held_bytes() const {
    return defined() ? static_cast<std::int64_t>(storage.nbytes()) : 0;
  }
  [[nodiscard]] View part(std::int64_t offset, std::int64_t size) const;
  [[nodiscard]] View shard(int rank, int ranks) const { return part(count / ranks * rank, count / ranks); }
  /// The same bytes, read as another type.
  [[nodiscard]] View as(DType other) const;
  /// A flat tensor on the same memory.
  [[nodiscard]] at::Tensor tensor() const;

  template <class T>
  [[nodiscard]] T* get() const {
    return reinterpret_cast<T*>(data);
  }
};

std::optional<DType> kernel_dtype(c10::ScalarType type);
c10::ScalarType scalar_type(DType dtype);

/// A tensor on `storage`, made without the dispatcher.
at::Tensor tensor_over(c10::Storage storage, c10::ScalarType type, c10::IntArrayRef sizes,
                       c10::IntArrayRef strides, std::int64_t offset = 0);

/// Tensor::set_data(), also for a tensor on the meta device.
void set_data(const at::Tensor& tensor, const at::Tensor& data);

/// A dense tensor's dimensions, from the outermost in memory to the innermost.
std::vector<std::int64_t> memory_order(const at::Tensor& tensor);

/// The strides of a dense tensor whose dimensions lie in `order`.
std::vector<std::int64_t> strides_for(c10::IntArrayRef sizes, c10::IntArrayRef order);

/// The elements of `tensor` as they would lie in `order`. A view where they already do.
at::Tensor flattened(const at::Tensor& tensor, c10::IntArrayRef order);

}  // namespace shardline

#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <unordered_map>

namespace shardline {

/// Tensors by identity, without keeping them alive. Any thread may use it.
class WeakTensorSet {
 public:
  /// A weak pointer keeps a dead tensor's address from being used again while it is a key.
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  void insert(const at::Tensor& tensor);
  [[nodiscard]] bool contains(const at::Tensor& tensor) const {
    const std::scoped_lock lock(mutex_);
    return tensors_.contains(tensor.unsafeGetTensorImpl());
  }
  /// Empties the set, and returns those that are alive.
  std::vector<at::Tensor> take();

 private:
  static inline std::mutex mutex_;  ///< One for all, so that a set can be moved.
  std::unordered_map<const void*, Weak> tensors_;
};

}  // namespace shardline

#include "engine/model/weak_tensor_set.h"

namespace shardline {

void WeakTensorSet::insert(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  if (tensors_.contains(tensor.unsafeGetTensorImpl())) return;
  // An evaluation or an accumulation of any length must not pile up dead inputs.
  if (tensors_.size() % 4096 == 4095)
    std::erase_if(tensors_, [](const auto& entry) { return entry.second.expired(); });
  tensors_.emplace(tensor.unsafeGetTensorImpl(), Weak(tensor.getIntrusivePtr()));
}

std::vector<at::Tensor> WeakTensorSet::take() {
  const std::scoped_lock lock(mutex_);
  std::vector<at::Tensor> alive;
  for (const auto& [key, weak] : std::exchange(tensors_, {})) {
    if (at::Tensor tensor(weak.lock()); tensor.defined()) alive.push_back(std::move(tensor));
  }
  return alive;
}

}  // namespace shardline

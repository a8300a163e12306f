#pragma once

#include <unordered_map>

#include "engine/model/inventory.h"

namespace shardline {

/// On rank 0, and with rank_local on all ranks, the values that the model's tensors start from: their own, a
/// file's, or an initialiser's. Each is made when wrapping asks for it, so only one tensor is held at a time.
class InitialValues {
 public:
  using Readers = std::unordered_map<const void*, std::function<at::Tensor()>>;

  InitialValues() = default;
  /// `readers` has those that a file holds, by their TensorImpl. Throws PlacementError for a tensor that is
  /// on meta and would get no values.
  InitialValues(Readers readers, const Inventory& inventory, ModelSource& model, const Options& options,
                const Job& job, std::uint64_t seed);

  [[nodiscard]] bool replaces(const Item& item) const {
    return readers_.contains(item.tensor.unsafeGetTensorImpl());
  }
  /// Of the item's shape, in any dtype and on any device.
  const at::Tensor& of(const Item& item);
  /// `derived` gets what `convert` makes of the values of `source`.
  void derive(const Item& derived, const Item& source, std::function<at::Tensor(const at::Tensor&)> convert);

 private:
  Readers readers_;
  const void* held_for_ = nullptr;
  at::Tensor held_;
};

}  // namespace shardline

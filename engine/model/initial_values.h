#pragma once

#include <unordered_map>

#include "engine/model/file_tensor.h"
#include "engine/model/inventory.h"

namespace shardline {

/// The values that the model's tensors start from: their own, a file's, or an initialiser's. Rank 0 has all
/// of them, as any rank does with rank_local. The other ranks have those that share() has found in files that
/// they see too. Each is made when wrapping asks for it, so only one tensor is held at a time.
class InitialValues {
 public:
  struct Reader {
    std::function<at::Tensor()> read;
    std::optional<FileTensor> place{};  ///< If `read` gives just what lies there.
    bool shared = false;                ///< Every rank has it.
  };
  using Readers = std::unordered_map<const void*, Reader>;

  InitialValues() = default;
  /// `readers` has those that a file holds, by their TensorImpl. Throws PlacementError for a tensor that is
  /// on meta and would get no values.
  InitialValues(Readers readers, const Inventory& inventory, ModelSource& model, const Options& options,
                const Job& job, std::uint64_t seed);

  /// Collective. Gives all ranks the tensors that lie in files which every rank can open.
  void share(const Inventory& inventory, const Team& team, const Call& call);
  /// The same answer on all ranks.
  [[nodiscard]] bool is_shared(const Item& item) const { return replaces(item) && reader_of(item).shared; }
  /// Whether a file holds the item in the dtype that it will have, so that nothing is rounded.
  [[nodiscard]] bool is_exact(const Item& item) const {
    return is_shared(item) && reader_of(item).place && reader_of(item).place.value().dtype == item.dtype;
  }
  /// The size of the shared tensors in their files.
  [[nodiscard]] std::int64_t shared_bytes() const { return shared_bytes_; }

  [[nodiscard]] bool replaces(const Item& item) const {
    return readers_.contains(item.tensor.unsafeGetTensorImpl());
  }
  /// Of the item's shape, in any dtype and on any device.
  const at::Tensor& of(const Item& item);
  /// Fills the flat tensor `to` with the item's elements from `first` on, as they would lie in `dim_order`.
  void fill(const at::Tensor& to, const Item& item, c10::IntArrayRef dim_order, std::int64_t first = 0);
  /// `derived` gets what `convert` makes of the values of `source`.
  void derive(const Item& derived, const Item& source, std::function<at::Tensor(const at::Tensor&)> convert);

 private:
  [[nodiscard]] const Reader& reader_of(const Item& item) const {
    return readers_.at(item.tensor.unsafeGetTensorImpl());
  }

  Readers readers_;
  std::int64_t shared_bytes_ = 0;
  const void* held_for_ = nullptr;
  at::Tensor held_;
};

}  // namespace shardline

#pragma once

#include "engine/dispatch/dispatch.h"
#include "engine/weights/weight_cache.h"

namespace shardline {

/// What weights need of their store. It outlives the engine, as the weights do.
struct WeightServices {
  std::recursive_mutex mutex;
  bool hooked = false;           ///< Whether operators on the weights pass through the dispatcher hook.
  WeightCache* cache = nullptr;  ///< Null once the engine has gone, and where weights are read in place.
  /// Memory for a private copy of a weight.
  std::function<View(std::int64_t bytes)> allocate;
};

/// The storage of one weight in a shared block. It points to one of three places:
///
/// - the block itself, which is always valid, so that a read which passes no operator is merely slow;
/// - the block's copy in the cache, while an operator that reads the weight is launched;
/// - a private copy, from the first write until the store has taken that in.
class SharedWeight final : public Watcher, public std::enable_shared_from_this<SharedWeight> {
 public:
  /// `shared` is the weight's bytes, at `offset` in the block with the number `block`.
  SharedWeight(std::shared_ptr<WeightServices> services, int block, std::int64_t offset, View shared)
      : services_(std::move(services)), block_(block), offset_(offset), shared_(std::move(shared)) {}

  /// Makes `tensor` a dense tensor on this weight.
  void bind(const at::Tensor& tensor, c10::ScalarType dtype, c10::IntArrayRef sizes,
            c10::IntArrayRef strides);
  [[nodiscard]] bool is_bound(const at::Tensor& tensor, c10::IntArrayRef strides) const;

  /// Gives the weight a private copy, of `values` if they are defined. Nothing if no tensor uses the weight.
  void make_private(const at::Tensor& values = {});
  /// The private copy, which the weight then no longer has, if any.
  View take_private();
  [[nodiscard]] const View& private_copy() const { return private_; }

  [[nodiscard]] int block() const { return block_; }
  [[nodiscard]] std::int64_t offset() const { return offset_; }
  /// Another weight in the same place.
  [[nodiscard]] std::shared_ptr<SharedWeight> successor() const {
    return std::make_shared<SharedWeight>(services_, block_, offset_, shared_);
  }

  [[nodiscard]] bool sees_views() const override { return false; }
  [[nodiscard]] bool holds_write() const override { return private_.defined(); }
  std::shared_ptr<void> before_use(const Use& use) override;

 private:
  void repoint();

  std::shared_ptr<WeightServices> services_;
  int block_;
  std::int64_t offset_;
  View shared_;
  View private_;
  std::shared_ptr<const View> cached_;
  int readers_ = 0;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_{c10::intrusive_ptr<c10::StorageImpl>()};
  const void* address_ = nullptr;  ///< That the storage was last given.
};

}  // namespace shardline

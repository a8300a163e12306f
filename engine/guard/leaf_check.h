#pragma once

#include "engine/guard/placement_guard.h"

namespace shardline {

/// Checks that every trainable tensor that reaches the loss is trained by someone.
class LeafCheck {
 public:
  LeafCheck(ModelSource& model, PlacementGuard& guard) : model_(model), guard_(guard) {}

  /// A batch's tensor may require a gradient without being trained.
  void note_input(const at::Tensor& tensor);
  void note_forward() { saw_forward_ = true; }
  void note_leaves(const std::vector<at::Tensor>& leaves);
  /// Throws PlacementError for a leaf of this step's graphs that nobody trains.
  void check();

 private:
  /// A leaf of the last step that nobody is known to train.
  class UntrainedLeaf {
   public:
    explicit UntrainedLeaf(const at::Tensor& leaf);
    /// Whether nobody has changed it or cleared its gradient since. Waits for the device.
    [[nodiscard]] bool untouched(const at::Tensor& leaf) const;

   private:
    WeakTensorSet::Weak leaf_;
    WeakTensorSet::Weak gradient_;
    const void* gradient_address_;
    at::Tensor sum_;
  };

  void judge(const at::Tensor& leaf, bool unchanged_since_last_step);

  ModelSource& model_;
  PlacementGuard& guard_;
  WeakTensorSet inputs_;
  WeakTensorSet leaves_;
  std::unordered_map<const void*, UntrainedLeaf> untrained_;
  bool saw_forward_ = false;
  bool first_step_ = true;
};

}  // namespace shardline

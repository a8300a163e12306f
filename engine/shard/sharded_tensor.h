#pragma once

#include "engine/shard/parameter_table.h"

namespace shardline {

/// Consecutive elements of a tensor, counted in its dimension order.
struct Run {
  std::int64_t begin = 0;
  std::int64_t count = 0;

  static void fields(auto& self, auto& visit) { visit(self.begin, self.count); }
};

/// This rank's part of a tensor that is partitioned: a gradient, master weights, or optimizer
/// state. The runs of all ranks cover the tensor once, but each rank's cover all of a local one.
struct ShardedTensor {
  TensorLayout layout;
  std::vector<Run> runs;  ///< In ascending order. None is empty.
  /// A flat tensor on the rank's device, which may be the memory itself. `part` lies within one run.
  std::function<at::Tensor(Run part)> read;
  /// `values` is flat, of any dtype and on any device.
  std::function<void(std::int64_t begin, const at::Tensor& values)> write;

  /// A parameter's, in the dtype of its master weights.
  static TensorLayout layout_of(const Parameter& parameter);
  /// With that layout and the runs that this rank owns of `parameter`, and as yet no way to them.
  static ShardedTensor like(const Parameter& parameter);
  /// On a flat tensor for each run.
  static ShardedTensor over(TensorLayout layout, std::vector<Run> runs, std::vector<at::Tensor> pieces);

  /// The present values, which then depend on no engine. Without `copy` they share its memory.
  [[nodiscard]] ShardedTensor detached(bool copy) const;
  /// Takes this rank's runs from a tensor of the whole shape.
  void assign(const at::Tensor& whole) const;
};

}  // namespace shardline

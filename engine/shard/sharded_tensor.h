#pragma once

#include "engine/shard/encoding.h"
#include "engine/shard/parameter_table.h"

namespace shardline {

/// This rank's part of a tensor that is partitioned: a gradient, master weights, or optimizer
/// state. The runs of all ranks cover the tensor once, but each rank's cover all of a local one.
struct ShardedTensor {
  TensorLayout layout;
  std::vector<Run> runs;  ///< In ascending order. None is empty.
  /// A flat tensor on the rank's device, which may be the memory itself. `part` lies within one run.
  std::function<at::Tensor(Run part)> read;
  /// `values` is flat, of any dtype and on any device. Those of a moment in eight bits cover whole records.
  std::function<void(std::int64_t begin, const at::Tensor& values)> write;
  /// If it has one, the values lose nothing in it, and `read_encoded` gives the bytes_holding() a part.
  Encoding encoding = Encoding::none;
  std::function<at::Tensor(Run part)> read_encoded{};

  /// A parameter's, in the dtype of its master weights.
  static TensorLayout layout_of(const Parameter& parameter);
  /// With that layout and the runs that this rank owns of `parameter`, and as yet no way to them.
  static ShardedTensor like(const Parameter& parameter);
  /// On a flat tensor for each run. Encoded ones are read and written by way of the host.
  static ShardedTensor over(TensorLayout layout, std::vector<Run> runs, std::vector<at::Tensor> pieces,
                            Encoding encoding = Encoding::none);

  /// The present values, which then depend on no engine. Without `copy` they share its memory.
  [[nodiscard]] ShardedTensor detached(bool copy) const;
  /// Takes this rank's runs from a tensor of the whole shape.
  void assign(const at::Tensor& whole) const;
};

}  // namespace shardline

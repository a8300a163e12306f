#pragma once

#include "engine/backward/tracker.h"
#include "engine/shard/partition.h"

namespace shardline {

/// From a loss to finished gradients. Between passes `p.grad` shows them, and after attributes.take_edits()
/// the shards hold all that the user has done there.
struct Backward {
  /// `loss_scale` is undefined where the loss is not scaled. Changes nothing in the model.
  Backward(Partition& partition, const std::vector<Item>& unmanaged_parameters, View loss_scale)
      : store((sharding_of(partition.options.stage).gradients ? pooled_gradients : whole_gradients)(
            partition.table, partition.kernels, partition.comm, partition.offloader)),
        reducer(partition.table, *store, partition.device, *partition.job.backend),
        gradients(partition.table, *store, reducer, partition.kernels, partition.comm, std::move(loss_scale)),
        attributes(partition.id, partition.table, gradients, partition.gatherer,
                   [&partition](const View& values) { average(values, partition.kernels, partition.comm); }),
        unmanaged(unmanaged_parameters, partition.kernels, partition.comm, partition.gatherer) {}

  std::unique_ptr<GradientStore> store;
  Reducer reducer;
  Gradients gradients;
  GradAttributes attributes;
  UnmanagedGradients unmanaged;
  std::shared_ptr<BackwardTracker> tracker;  ///< From wrapping on.
};

}  // namespace shardline

#pragma once

#include "engine/guard/audit.h"
#include "engine/guard/batch_placer.h"
#include "engine/guard/leaf_check.h"
#include "engine/shard/partition.h"

namespace shardline {

/// The placement rule: every tensor is on the rank's device, and someone trains each trainable one. It
/// changes no tensor of the model, and needs no other rank.
struct Guard {
  Guard(const Partition& partition, ModelSource& model, const Inventory& inventory,
        std::function<bool(const at::Tensor&)> is_optimized)
      : placement(model, inventory, partition.table, partition.options, partition.job,
                  std::move(is_optimized)),
        leaves(model, placement),
        batches(placement, partition.options),
        audit(placement, partition.options.precision) {}

  PlacementGuard placement;
  LeafCheck leaves;
  BatchPlacer batches;
  Audit audit;
};

}  // namespace shardline

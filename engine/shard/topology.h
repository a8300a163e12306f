#pragma once

#include "engine/world/job.h"

namespace shardline {

/// Who shares what. Gradients and optimizer state are partitioned over all ranks. In stage 3 the weights are
/// partitioned over the ranks of each host, and a rank's shard of a bucket lies inside its part of the
/// weights.
struct Topology {
  /// Collective. Throws std::invalid_argument for hosts with unequal numbers of ranks in stage 3.
  static Topology of(const Job& job, const Options& options);

  Team sharers;   ///< The ranks that hold one copy of the weights between them.
  Team replicas;  ///< The ranks that hold the same part of the weights as this one.
  Team shards;    ///< All ranks, numbered by the shard that they own.
};

}  // namespace shardline

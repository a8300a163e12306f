#pragma once

#include "engine/shard/fingerprints.h"
#include "engine/shard/offloader.h"
#include "engine/shard/shard_gatherer.h"
#include "engine/shard/topology.h"

namespace shardline {

/// What all parts of one engine stand on: who owns which element, and the ways between the ranks.
struct Partition {
  /// Collective.
  Partition(Job& job, const Options& options, const std::vector<Item>& parameters)
      : job(job),
        options(options),
        id(job.engines_made++),
        topology(Topology::of(job, options)),
        table(topology.shards, options, parameters),
        device(job),
        comm(job, job.team, device, options, table.plan().largest_bucket_bytes(), topology.shards) {}

  Job& job;
  const Options& options;
  std::int64_t id;  ///< Which of the job's engines this is.
  Topology topology;
  ParameterTable table;
  DeviceContext device;
  Communicator comm;
  Kernels& kernels = *device.kernels;
  const Team& team = comm.team();
  Offloader offloader{job, options, device, comm};
  std::shared_ptr<ShardGatherer> gatherer = std::make_shared<ShardGatherer>(table, kernels, comm);
  LateComparison late{kernels, comm};
};

}  // namespace shardline

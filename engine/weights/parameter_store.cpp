#include "engine/weights/parameter_store.h"

namespace shardline {

std::unique_ptr<ParameterStore> ParameterStore::make(const Parts& parts) {
  const bool shared = parts.topology.sharers.size() > 1 || parts.offloader.offloads().parameters;
  return shared ? partitioned_parameters(parts) : whole_parameters(parts);
}

void broadcast_bucket(const ParameterStore::Parts& parts, int bucket, const View& to, InitialValues& initial,
                      const ParameterStore::KeepMaster& keep_master) {
  const ParameterTable& table = parts.table;
  Kernels& kernels = *parts.device.kernels;
  const Bucket& layout = table.plan().bucket(bucket);
  // Rank 0's weights travel in fp32 where the master needs more bits than the working copy has.
  const bool rounds = kernels::residual_size_of(layout.dtype) > 0 && table.trainable(bucket);
  const bool in_place = !rounds && to.count == layout.size && !to.offloaded;
  const View values = in_place ? to : kernels.allocate(rounds ? DType::f32 : layout.dtype, layout.size);
  if (table.rank() == 0 || layout.local) {
    kernels.zero(values);
    for (const Slice& slice : layout.slices) {
      const Parameter& parameter = table[slice.parameter];
      values.part(slice.offset, slice.count)
          .tensor()
          .copy_(flattened(initial.of(parameter), parameter.dim_order).narrow(0, slice.begin, slice.count));
    }
  }
  if (!layout.local) parts.comm.broadcast(values);
  const Team& sharers = parts.topology.sharers;
  if (!in_place)
    to.tensor().copy_((layout.local ? values : values.shard(sharers.rank(), sharers.size())).tensor());
  if (rounds) keep_master(bucket, table.shard_of(bucket, values));
}

}  // namespace shardline

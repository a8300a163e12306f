#include "engine/weights/parameter_store.h"

namespace shardline {

std::unique_ptr<ParameterStore> ParameterStore::make(const Parts& parts) {
  const bool shared = parts.topology.sharers.size() > 1 || parts.offloader.offloads().parameters;
  return shared ? partitioned_parameters(parts) : whole_parameters(parts);
}

void fill_bucket(const ParameterStore::Parts& parts, int bucket, const View& to, InitialValues& initial,
                 const ParameterStore::KeepMaster& keep_master) {
  const ParameterTable& table = parts.table;
  Kernels& kernels = *parts.device.kernels;
  const Bucket& layout = table.plan().bucket(bucket);
  const bool reads_own = layout.local || std::ranges::all_of(layout.slices, [&](const Slice& slice) {
                           return initial.is_shared(table[slice.parameter]);
                         });
  // `values` holds the bucket's elements from `first` on, and `to` those from `own` on.
  const std::int64_t own = to.count < layout.size ? parts.topology.sharers.rank() * to.count : 0;
  const std::int64_t first = reads_own ? own : 0;
  const std::int64_t count = reads_own ? to.count : layout.size;
  // The values stay in fp32 where the master needs more bits than the working copy has.
  const bool rounds = kernels::residual_size_of(layout.dtype) > 0 && table.trainable(bucket) &&
                      !std::ranges::all_of(layout.slices, [&](const Slice& slice) {
                        return initial.is_exact(table[slice.parameter]);
                      });
  // Part of a GPU's shared bucket may begin in a neighbour's page.
  const bool in_place =
      !rounds && count == to.count && !to.offloaded && (count == layout.size || kernels.device().is_cpu());
  const View values = in_place ? to : kernels.allocate(rounds ? DType::f32 : layout.dtype, count);
  if (reads_own || table.rank() == 0) {
    std::int64_t filled = 0;
    for (const Slice& slice : layout.slices) {
      const std::int64_t begin = std::max<std::int64_t>(slice.offset - first, 0);
      const std::int64_t end = std::min(slice.offset + slice.count - first, count);
      if (begin >= end) continue;
      const Parameter& parameter = table[slice.parameter];
      kernels.zero(values.part(filled, begin - filled));
      initial.fill(values.part(begin, end - begin).tensor(), parameter, parameter.dim_order,
                   slice.begin + first + begin - slice.offset);
      filled = end;
    }
    kernels.zero(values.part(filled, count - filled));
  }
  if (!reads_own) parts.comm.broadcast(values);
  if (!in_place) to.tensor().copy_(values.part(own - first, to.count).tensor());
  const Plan& plan = table.plan();
  if (rounds)
    keep_master(bucket, values.part(plan.shard_begin(bucket, table.rank()) - first, plan.shard_size(bucket)));
}

}  // namespace shardline

#include <algorithm>
#include <stdexcept>

#include "engine/plan/plan.h"
#include "engine/util/text.h"

namespace shardline {

Memory estimate(const Plan& plan, int stage) {
  Memory memory;
  for (const Bucket& bucket : plan.buckets()) {
    const std::int64_t shard = bucket.size / plan.ranks();
    const DType wide = kernels::wide_of(bucket.dtype);
    memory.parameters += bucket.bytes();
    if (stage < 2) memory.gradients += bucket.bytes();
    if (stage == 0) {  // two moments, and a whole master where the weights are narrow
      memory.optimizer += bucket.size * kernels::size_of(wide) * (wide == bucket.dtype ? 2 : 3);
      continue;
    }
    memory.optimizer += shard * (2 * kernels::size_of(wide) + kernels::residual_size_of(bucket.dtype));
    // Stage 1 sums into its whole gradients where they are wide already.
    if (stage == 2 || wide != bucket.dtype) memory.gradients += shard * kernels::size_of(wide);
  }
  const int pool = stage == 2 ? std::min(kPoolBuckets, plan.bucket_count()) : 0;
  const int staging = stage > 0 && plan.ranks() > 1 ? 1 : 0;
  memory.scratch = (pool + staging) * plan.largest_bucket_bytes();
  memory.total = memory.parameters + memory.gradients + memory.optimizer + memory.scratch;
  return memory;
}

Memory estimate(std::int64_t count, const EstimateOptions& options) {
  constexpr std::int64_t kMostParameters = 100'000'000'000'000;
  constexpr std::int64_t kMostBuckets = 4'000'000;
  if (count < 0 || count > kMostParameters) {
    throw std::invalid_argument(text("count must be from 0 to {}, not {}", kMostParameters, count));
  }
  if (options.ranks < 1 || options.ranks > 1 << 20) {
    throw std::invalid_argument(text("ranks must be from 1 to {}, not {}", 1 << 20, options.ranks));
  }
  validate({.stage = options.stage == 0 ? 1 : options.stage, .bucket_bytes = options.bucket_bytes});
  const TensorSpec all{count, dtype_of(options.precision)};
  if (options.bucket_bytes > 0 && count * kernels::size_of(all.dtype) / options.bucket_bytes > kMostBuckets) {
    throw std::invalid_argument(
        text("bucket_bytes={} gives more than {} buckets; raise it", options.bucket_bytes, kMostBuckets));
  }
  return estimate(Plan({&all, 1}, options.ranks, options.bucket_bytes), options.stage);
}

std::int64_t traffic_bytes(const Plan& plan) {
  std::int64_t bytes = 0;
  for (const Bucket& bucket : plan.buckets()) bytes += bucket.bytes();
  return 2 * (bytes / plan.ranks()) * (plan.ranks() - 1);
}

}  // namespace shardline

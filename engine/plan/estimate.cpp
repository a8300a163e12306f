#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "engine/plan/plan.h"
#include "engine/plan/stage.h"
#include "engine/util/text.h"

namespace shardline {

Memory estimate(const Plan& plan, int stage) {
  const Sharding sharding = sharding_of(stage);
  Memory memory;
  for (const Bucket& bucket : plan.buckets()) {
    const std::int64_t shard = bucket.size / plan.ranks();
    const DType wide = kernels::wide_of(bucket.dtype);
    memory.parameters += bucket.bytes();
    if (!sharding.gradients) memory.gradients += bucket.bytes();
    if (!sharding.optimizer) {  // two moments, and a whole master where the weights are narrow
      memory.optimizer += bucket.size * kernels::size_of(wide) * (wide == bucket.dtype ? 2 : 3);
      continue;
    }
    memory.optimizer += shard * (2 * kernels::size_of(wide) + kernels::residual_size_of(bucket.dtype));
    // Whole gradients that are wide already take the sum themselves.
    if (sharding.gradients || wide != bucket.dtype) memory.gradients += shard * kernels::size_of(wide);
  }
  const int pool = sharding.gradients ? std::min(kPoolBuckets, plan.bucket_count()) : 0;
  const int staging = !sharding.optimizer || plan.ranks() == 1 ? 0 : plan.ranks() > kMostNarrowRanks ? 2 : 1;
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
  // Stage 0 is valid here, though no engine has it.
  validate({.stage = options.stage == 0 ? 1 : options.stage, .bucket_bytes = options.bucket_bytes});
  if (!(options.trainable > 0 && options.trainable <= 1)) {
    throw std::invalid_argument(text("trainable must be above 0 and at most 1, not {}", options.trainable));
  }
  const TensorSpec trained{std::llround(static_cast<double>(count) * options.trainable),
                           dtype_of(options.precision)};
  const std::int64_t size = kernels::size_of(trained.dtype);
  if (options.bucket_bytes > 0 && trained.count * size / options.bucket_bytes > kMostBuckets) {
    throw std::invalid_argument(
        text("bucket_bytes={} gives more than {} buckets; raise it", options.bucket_bytes, kMostBuckets));
  }
  Memory memory = estimate(Plan({&trained, 1}, options.ranks, options.bucket_bytes), options.stage);
  memory.parameters += (count - trained.count) * size;
  memory.total += (count - trained.count) * size;
  return memory;
}

std::int64_t traffic_bytes(const Plan& plan) {
  std::int64_t bytes = 0;
  for (const Bucket& bucket : plan.buckets()) bytes += bucket.bytes();
  return 2 * (bytes / plan.ranks()) * (plan.ranks() - 1);
}

}  // namespace shardline

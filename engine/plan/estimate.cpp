#include <algorithm>
#include <cmath>
#include <map>
#include <stdexcept>

#include "engine/plan/plan.h"
#include "engine/plan/stage.h"
#include "engine/util/text.h"

namespace shardline {

std::int64_t staging_bytes(const Plan& plan, int bucket, Sharding offloaded) {
  constexpr int kMostShards = 5;  // weights, residuals, gradients, and two moments
  const ShardBytes shard = plan.shard_bytes(bucket);
  const std::int64_t bytes = (offloaded.optimizer ? 2 * shard.moment + shard.residuals : 0) +
                             (offloaded.gradients ? shard.gradients : 0) +
                             (offloaded.parameters ? shard.weights : 0);
  return bytes > 0 ? bytes + kMostShards * kStagingAlignment : 0;
}

TensorSpec frozen_spec(std::int64_t count, DType dtype, Quantize format) {
  return format == Quantize::none ? TensorSpec{count, dtype}
                                  : TensorSpec{packed_bytes(format, count), DType::byte};
}

std::size_t layer_of(std::string_view name) {
  for (std::size_t begin = 0, end = 0; (end = name.find('.', begin)) != std::string_view::npos;
       begin = end + 1) {
    if (end > begin && name.find_first_not_of("0123456789", begin) == end)
      return std::hash<std::string_view>()(name.substr(0, end));
  }
  return 0;
}

std::int64_t largest_unit_bytes(std::span<const TensorSpec> tensors) {
  std::map<std::size_t, std::int64_t> layers;
  std::int64_t largest = 0;
  std::int64_t total = 0;
  for (const TensorSpec& tensor : tensors) {
    layers[tensor.layer] += tensor.bytes();
    largest = std::max(largest, tensor.bytes());
    total += tensor.bytes();
  }
  for (const auto& [layer, bytes] : layers) {
    if (layer != 0 && 4 * bytes <= total) largest = std::max(largest, bytes);
  }
  return largest;
}

std::int64_t default_cache_bytes(std::int64_t largest_unit_bytes, std::int64_t bucket_bytes) {
  return std::max(largest_unit_bytes, bucket_bytes) + 3 * bucket_bytes;
}

Memory estimate(const Plan& plan, const Plan& frozen, std::int64_t largest_unit_bytes,
                const EstimateOptions& options, double moments) {
  const Sharding sharding = sharding_of(options.stage);
  const Sharding offloaded = offloaded_of(options.stage, options.offload, options.on_cpu);
  Memory memory;
  std::int64_t& optimizer = offloaded.optimizer ? memory.host : memory.optimizer;
  std::int64_t weights = 0;
  std::int64_t staging = 0;
  for (const Bucket& bucket : frozen.buckets()) weights += bucket.bytes();
  for (int b = 0; b < plan.bucket_count(); ++b) {
    const Bucket& bucket = plan.bucket(b);
    const ShardBytes shard = plan.shard_bytes(b);
    const DType wide = kernels::wide_of(bucket.dtype);
    weights += bucket.bytes();
    staging = std::max(staging, staging_bytes(plan, b, offloaded));
    if (!sharding.gradients) memory.gradients += bucket.bytes();
    if (!sharding.optimizer) {  // two moments, and a whole master where the weights are narrow
      optimizer += bucket.size * kernels::size_of(wide) * (wide == bucket.dtype ? 2 : 3);
      continue;
    }
    optimizer += std::llround(moments * static_cast<double>(shard.moment)) + shard.residuals;
    // Whole gradients that are wide already take the sum themselves.
    if (sharding.gradients || wide != bucket.dtype)
      (offloaded.gradients ? memory.host : memory.gradients) += shard.gradients;
  }
  const int sharers = sharding.parameters ? std::min(plan.ranks(), options.ranks_per_host) : 1;
  (offloaded.parameters ? memory.host : memory.parameters) += weights / sharers;

  const int pool = sharding.gradients ? std::min(kPoolBuckets, plan.bucket_count()) : 0;
  const int transport = !sharding.optimizer || plan.ranks() == 1 ? 0
                        : plan.ranks() > kMostNarrowRanks        ? 2
                                                                 : 1;
  memory.scratch = (pool + transport) * plan.largest_bucket_bytes() + kStagingBuffers * staging;
  if (sharers > 1 || offloaded.parameters) {
    const std::int64_t usual =
        default_cache_bytes(largest_unit_bytes, std::max(plan.bucket_bytes(), frozen.bucket_bytes()));
    memory.scratch +=
        std::min(weights, options.cache_bytes > 0 || options.on_cpu ? options.cache_bytes : usual);
  }
  memory.total = memory.parameters + memory.gradients + memory.optimizer + memory.scratch;
  return memory;
}

EstimateOptions estimate_options(const Options& options, int ranks, int ranks_per_host) {
  return {.ranks = ranks,
          .stage = options.stage,
          .precision = options.precision,
          .bucket_bytes = options.bucket_bytes,
          .offload = options.offload,
          .cache_bytes = options.cache_bytes,
          .ranks_per_host = ranks_per_host,
          .quantize = options.quantize,
          .state_bits = options.state_bits,
          .gradient_bits = options.gradient_bits};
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
  validate({.stage = options.stage == 0 ? 1 : options.stage,
            .bucket_bytes = options.bucket_bytes,
            .cache_bytes = options.cache_bytes,
            .state_bits = options.state_bits,
            .gradient_bits = options.gradient_bits});
  if (options.ranks_per_host < 1) {
    throw std::invalid_argument(text("ranks_per_host must be positive, not {}", options.ranks_per_host));
  }
  if (!(options.trainable > 0 && options.trainable <= 1)) {
    throw std::invalid_argument(text("trainable must be above 0 and at most 1, not {}", options.trainable));
  }
  const TensorSpec trained{std::llround(static_cast<double>(count) * options.trainable),
                           dtype_of(options.precision)};
  const std::int64_t size = kernels::size_of(trained.dtype);
  if (options.bucket_bytes > 0 && count * size / options.bucket_bytes > kMostBuckets) {
    throw std::invalid_argument(
        text("bucket_bytes={} gives more than {} buckets; raise it", options.bucket_bytes, kMostBuckets));
  }
  const TensorSpec frozen = frozen_spec(count - trained.count, trained.dtype, options.quantize);
  return estimate(Plan({&trained, 1}, options.ranks, options.bucket_bytes, ShardFormat::of(options)),
                  Plan({&frozen, 1}, 1, options.bucket_bytes), 0, options);
}

std::int64_t traffic_bytes(const Plan& plan) {
  std::int64_t bytes = 0;
  for (const Bucket& bucket : plan.buckets()) bytes += bucket.bytes();
  return 2 * (bytes / plan.ranks()) * (plan.ranks() - 1);
}

}  // namespace shardline

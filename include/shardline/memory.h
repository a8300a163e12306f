#pragma once

#include <cstdint>

#include "shardline/options.h"

namespace shardline {

/// Bytes on one rank. Activations are not counted.
struct Memory {
  std::int64_t parameters = 0;  ///< The weights that the model computes with.
  std::int64_t gradients = 0;   ///< Whole, or this rank's shards.
  std::int64_t optimizer = 0;   ///< Moments and master weights.
  std::int64_t scratch = 0;     ///< Buckets in flight, staging, and the cache of weights.
  std::int64_t total = 0;       ///< The sum of those four.
  std::int64_t host = 0;        ///< What is offloaded. The figures above are of the device, and leave it out.
};

/// What `estimate` assumes. A field means what it does in Options, unless it says otherwise.
struct EstimateOptions {
  int ranks = 1;
  int stage = 2;  ///< Zero gives unsharded training, for comparison.
  Precision precision = Precision::fp32;
  std::int64_t bucket_bytes = 0;
  double trainable = 1;  ///< The share of the parameters that is trained. The rest cost only their own bytes.
  Offload offload = Offload::none;
  std::int64_t cache_bytes = 0;
  int ranks_per_host = 8;              ///< At most. Stage 3 partitions the weights over these.
  bool on_cpu = false;                 ///< CPU ranks offload nothing, and read their weights without a cache.
  Quantize quantize = Quantize::none;  ///< All that is not trained is taken to be packed.
  int state_bits = 32;
  int gradient_bits = 32;
};

/// What a rank would hold for `count` parameters under Adam.
Memory estimate(std::int64_t count, const EstimateOptions& options);

}  // namespace shardline

// The one place that knows what each stage means.
#pragma once

namespace shardline {

/// What is partitioned across the ranks.
struct Sharding {
  bool optimizer;
  bool gradients;
};

/// Stage 0 is unsharded training, which only the estimate knows.
constexpr Sharding sharding_of(int stage) { return {.optimizer = stage >= 1, .gradients = stage >= 2}; }

}  // namespace shardline

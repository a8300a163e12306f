// The one place that knows what each stage means.
#pragma once

#include "shardline/options.h"

namespace shardline {

constexpr int kLastStage = 3;

/// A choice among the three kinds of model state.
struct Sharding {
  bool optimizer = false;
  bool gradients = false;
  bool parameters = false;
};

/// What is partitioned across the ranks. Stage 0 is unsharded training, which only the estimate knows.
constexpr Sharding sharding_of(int stage) {
  return {.optimizer = stage >= 1, .gradients = stage >= 2, .parameters = stage >= 3};
}

/// What is in host memory, apart from the device's. On the CPU there is no such memory.
constexpr Sharding offloaded_of(int stage, Offload offload, bool on_cpu) {
  if (on_cpu || offload == Offload::none) return {};
  return offload == Offload::all ? sharding_of(stage) : Sharding{.optimizer = sharding_of(stage).optimizer};
}

}  // namespace shardline

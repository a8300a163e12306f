// A model's tensors, sorted by what the engine does with each.
#pragma once

#include "engine/model/sources.h"
#include "engine/plan/plan.h"
#include "engine/world/job.h"

namespace shardline {

/// Whether `name` is one of `ignored`, or lies under one.
bool is_ignored(std::string_view name, const std::vector<std::string>& ignored);

struct Item {
  std::string name;  ///< The first, if it is tied.
  at::Tensor tensor;
  c10::ScalarType dtype;  ///< After wrapping.
  bool in_model = true;
  bool persistent = true;
};

struct Inventory {
  std::vector<Item> sharded;    ///< The optimizer's parameters.
  std::vector<Item> outsiders;  ///< The model's other parameters, unless they are ignored.
  std::vector<Item> buffers;    ///< Unless they are ignored.
  /// A line for each thing that the ranks must agree on.
  std::vector<std::string> description;

  /// Changes nothing. Throws for what the engine cannot train.
  Inventory(ModelSource& model, OptimizerSource& optimizer, const Options& options, const Job& job);

  [[nodiscard]] std::vector<TensorSpec> specs() const;

  /// Collective. Throws RankError, quoting the first line that differs.
  void compare(const Job& job, double timeout) const;
};

}  // namespace shardline

// A model's tensors, sorted by what the engine does with each.
#pragma once

#include "engine/model/optimizer_source.h"
#include "engine/model/sources.h"
#include "engine/plan/plan.h"
#include "engine/world/job.h"

namespace shardline {

using OptimizerSources = std::vector<std::unique_ptr<OptimizerSource>>;

/// Whether `name` is one of `ignored`, or lies under one.
bool is_ignored(std::string_view name, const std::vector<std::string>& ignored);

struct Item {
  std::string name;  ///< The first, if it is tied.
  at::Tensor tensor;
  c10::ScalarType dtype;  ///< After wrapping.
  bool in_model = true;
  bool persistent = true;
  int optimizer = -1;  ///< Which of the engine's optimizers holds it, if any.
  bool local = false;  ///< Each rank has its own.
};

struct Inventory {
  std::vector<Item> sharded;    ///< The optimizers' parameters.
  std::vector<Item> unmanaged;  ///< The model's other parameters, unless they are ignored.
  std::vector<Item> buffers;    ///< Unless they are ignored.

  /// Collective, and changes nothing. Throws on all ranks for what the engine cannot train, and for
  /// the first thing in which the ranks differ.
  static Inventory take(ModelSource& model, const OptimizerSources& optimizers, const Options& options,
                        const Job& job, const std::string& call_name,
                        const std::function<void()>& also_check);
};

}  // namespace shardline

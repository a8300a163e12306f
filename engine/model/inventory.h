// A model's tensors, sorted by what the engine does with each.
#pragma once

#include "engine/model/optimizer_source.h"
#include "engine/model/sources.h"
#include "engine/plan/fit.h"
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
  Packing packing{};

  /// After wrapping, if it is held whole.
  [[nodiscard]] std::int64_t bytes() const {
    return packing ? packed_bytes(packing.format, tensor.numel())
                   : tensor.numel() * static_cast<std::int64_t>(c10::elementSize(dtype));
  }
};

/// A frozen tensor subclass, such as a weight that torchao has quantised. The model shows its inner tensors.
inline bool is_frozen_subclass(const at::Tensor& tensor) {
  return !tensor.requires_grad() && tensor.key_set().has(c10::DispatchKey::Python);
}

struct Inventory {
  std::vector<Item> sharded;    ///< The optimizers' parameters.
  std::vector<Item> unmanaged;  ///< The model's other parameters, unless they are ignored.
  std::vector<Item> buffers;    ///< Unless they are ignored.
  /// Packed or quantised parameters that an optimizer holds. They count as unmanaged while they are frozen.
  std::vector<at::Tensor> dormant;

  /// Collective, and changes nothing. Throws on all ranks for what the engine cannot train, and for
  /// the first thing in which the ranks differ.
  static Inventory take(ModelSource& model, const OptimizerSources& optimizers, const Options& options,
                        const Job& job, const std::string& call_name,
                        const std::function<void()>& also_check);
  /// Local. All parameters are unmanaged, and may be on the meta device.
  static Inventory without_optimizers(ModelSource& model, const Options& options);

  /// Taking all that requires a gradient to be trained. With `guesses`, a frozen weight that is not packed
  /// counts as packable if its name and shape suit that.
  [[nodiscard]] ModelTensors tensors(bool guesses) const;
};

}  // namespace shardline

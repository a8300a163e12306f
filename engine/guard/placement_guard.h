#pragma once

#include <unordered_set>

#include "engine/model/weak_tensor_set.h"
#include "engine/shard/parameter_table.h"

namespace shardline {

/// Checks between operators that every parameter and buffer is on the rank's device, and is still the
/// tensor that was wrapped. Audit checks each operator's operands.
class PlacementGuard {
 public:
  /// Throws for a tensor that wrapping would leave on another device.
  static void check_loose(ModelSource& model, const Options& options, const Job& job);

  /// `is_optimized` says whether one of the engine's optimizers holds a tensor by now.
  PlacementGuard(ModelSource& model, const Inventory& inventory, const ParameterTable& parameters,
                 const Options& options, const Job& job, std::function<bool(const at::Tensor&)> is_optimized);

  /// Throws for a tensor that was moved, replaced or converted.
  void check();
  /// As of the last check.
  [[nodiscard]] const Registry& registry() const { return registry_; }

  void ignore(const at::Tensor& tensor);
  /// Notes a tensor that somebody is known to train, or that needs no training.
  void account_for(const at::Tensor& tensor) { accounted_.insert(tensor); }
  [[nodiscard]] bool is_accounted_for(const at::Tensor& tensor) const;
  /// A batch's field that the user ignores stays on `device`.
  void tolerate(c10::Device device) { ignored_devices_.insert(device); }
  /// Whether ignore() has been given a tensor on `device`, or a batch's field was left there.
  [[nodiscard]] bool ignores_tensor_on(c10::Device device) const { return ignored_devices_.contains(device); }

  /// What the guard knows of the tensors that the model holds.
  struct Known {
    LooseTensor held;  ///< With no holder if it is registered.
    bool ignored;
  };
  [[nodiscard]] std::vector<Known> known() const;
  [[noreturn]] void refuse(std::string_view message) const;
  [[nodiscard]] int rank() const { return job_.team.rank(); }
  [[nodiscard]] c10::Device device() const { return job_.device; }

 private:
  void check_membership();

  ModelSource& model_;
  const ParameterTable& parameters_;
  const Options& options_;
  const Job& job_;
  std::function<bool(const at::Tensor&)> is_optimized_;
  Registry registry_;
  std::vector<NamedTensor> unsharded_;  ///< Of the registry, those that are not ignored.
  WeakTensorSet accounted_;             ///< Registered, ignored, or in another optimizer.
  std::unordered_set<c10::Device> ignored_devices_;
};

/// The sentences that say why a loose tensor is where it is, and what to do.
std::string explain(const LooseTensor& loose);

}  // namespace shardline

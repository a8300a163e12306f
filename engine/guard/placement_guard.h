#pragma once

#include <unordered_set>

#include "engine/shard/flat_parameters.h"

namespace shardline {

/// The rule: every parameter, buffer and batch is on the rank's device, and everything trainable
/// that reaches the loss is trained by someone. This class keeps it between operators, and Audit
/// at each one.
class PlacementGuard {
 public:
  /// Throws for a tensor that wrapping would leave on another device.
  static void check_loose(ModelSource& model, const Options& options, const Job& job);

  PlacementGuard(ModelSource& model, const Inventory& inventory, const FlatParameters& parameters,
                 const Options& options, const Job& job);

  /// Throws for a tensor that was moved, replaced or converted. Returns the parameters that only
  /// have other memory, which the caller can take back.
  std::vector<int> check();
  /// As of the last check.
  [[nodiscard]] const Registry& registry() const { return registry_; }

  /// A batch's tensor on the device, in the working dtype if it is floating.
  at::Tensor place(const at::Tensor& tensor, std::string_view field);
  void note_forward() { saw_forward_ = true; }
  /// Notes the leaves of the graph that autograd is running on this thread.
  void note_graph();
  /// Throws for a leaf of this step's graphs that nobody trains.
  void check_leaves();
  void ignore(const at::Tensor& tensor);
  /// Whether ignore() has been given a tensor on `device`, or a batch's field was left there.
  [[nodiscard]] bool ignores_tensor_on(c10::Device device) const { return ignored_devices_.contains(device); }

  /// What the guard knows of the tensors that the model holds.
  struct Known {
    LooseTensor held;  ///< With no holder if it is registered.
    bool ignored;
  };
  [[nodiscard]] std::vector<Known> known() const;
  [[noreturn]] void refuse(std::string_view message) const;
  [[nodiscard]] c10::Device device() const { return job_.device; }

 private:
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  /// Weak, so that a dead tensor's address is not reused while it is a key.
  using Sightings = std::unordered_map<const void*, Weak>;

  /// A leaf of the last step that nobody is known to train.
  class Suspect {
   public:
    explicit Suspect(const at::Tensor& leaf);
    /// Whether nobody has changed it or cleared its gradient since. Waits for the device.
    [[nodiscard]] bool untouched(const at::Tensor& leaf) const;

   private:
    Weak leaf_;
    Weak gradient_;
    at::Tensor sum_;
  };

  static void remember(Sightings& sightings, const at::Tensor& tensor);
  void check_membership();
  void judge_leaf(const at::Tensor& leaf, bool unchanged_since_last_step);

  ModelSource& model_;
  const FlatParameters& parameters_;
  const Options& options_;
  const Job& job_;
  Registry registry_;
  std::vector<NamedTensor> unsharded_;  ///< Of the registry, those that are not ignored.
  Sightings accounted_;                 ///< Registered, ignored, or in another optimizer.
  std::unordered_set<c10::Device> ignored_devices_;
  Sightings inputs_;
  Sightings leaves_;
  std::unordered_map<const void*, Suspect> suspects_;
  bool saw_forward_ = false;
  bool first_step_ = true;
};

/// The sentences that say why a loose tensor is where it is, and what to do.
std::string explain(const LooseTensor& loose);

}  // namespace shardline

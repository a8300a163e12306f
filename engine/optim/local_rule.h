#pragma once

#include "engine/optim/update_rule.h"

namespace shardline {

/// What the two rules share that run the user's own class, on tensors that are local to a rank.
/// They read the decision to skip on the host, and so wait for the device once in a step.
class LocalRule : public UpdateRule {
 public:
  using UpdateRule::UpdateRule;

  void grow() override;
  [[nodiscard]] StateLayout layout(int parameter) const override { return layouts_[parameter]; }
  void count(Memory& memory) const override;

 protected:
  /// A parameter whose state this rank keeps, with a flat slice, which may be empty, or the whole tensor.
  /// Both are undefined if it takes no step.
  struct Local {
    at::Tensor weight{};
    at::Tensor gradient{};
  };

  /// Where the user's class runs. Offloaded, that is the CPU, since its one step needs all of its state at
  /// once.
  [[nodiscard]] c10::Device local_device() const;
  /// For a slot that may be on the host.
  [[nodiscard]] ShardedTensor read_on_device(ShardedTensor slot) const;
  /// For each parameter, what turns the sum in its shards into the clipped mean. Empty if the step is
  /// skipped.
  [[nodiscard]] static std::vector<double> gradient_scales(const Step& step);
  /// Collective. Runs the user's class, keeps the state that it leaves, and puts the new weights in `own`. If
  /// it throws on any rank, all throw, and no weight has changed. Returns the source's note.
  std::string step_local(std::map<int, Local>& own);
  /// Replaces a parameter's local state by zeros, in the layout that `local_layout` gives each slot.
  void allocate_local(int parameter, const StateLayout& layout,
                      const std::function<TensorLayout(const TensorLayout&)>& local_layout);
  /// `layout` with 16-bit slots of a 16-bit parameter made as wide as its master weights.
  [[nodiscard]] StateLayout widened(int parameter, StateLayout layout) const;

  std::vector<StateLayout> layouts_;
  std::vector<ParameterState> local_;

 private:
  bool warned_of_writes_ = false;
};

}  // namespace shardline

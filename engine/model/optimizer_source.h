// How the engine sees an optimizer, be it LibTorch's or Python's.
#pragma once

#include <map>

#include "engine/device/view.h"

namespace shardline {

struct ParameterGroup {
  kernels::Hyper hyper;  ///< Only `lr` is set unless the rule is fused.
  std::vector<at::Tensor> parameters;
};

/// The shape of a dense tensor, and the order of its dimensions in memory.
struct TensorLayout {
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> dim_order;
  c10::ScalarType dtype = c10::kFloat;

  bool operator==(const TensorLayout&) const = default;
  static void fields(auto& self, auto& visit) { visit(self.sizes, self.dim_order, self.dtype); }
};

/// One parameter's optimizer state without its elements. It is the same on all ranks.
struct StateLayout {
  std::int64_t steps = 0;
  /// JSON that only the optimizer's source reads: all but the slots. Empty if that is `steps` alone.
  std::string values{};
  std::map<std::string, TensorLayout> slots{};

  [[nodiscard]] bool empty() const { return values.empty() && slots.empty(); }
  bool operator==(const StateLayout&) const = default;
};

/// One parameter's optimizer state, with a tensor for each slot, such as "exp_avg".
struct ParameterState {
  at::Tensor parameter;
  std::int64_t steps = 0;  ///< Negative from an optimizer that does not count them.
  std::string values{};
  std::map<std::string, at::Tensor> slots{};

  [[nodiscard]] StateLayout layout() const;
  /// Gives a count to state that has none. A momentum that SGD holds is at least one step old.
  void count_steps() {
    if (steps < 0) steps = slots.empty() ? 0 : 1;
  }
};

class OptimizerSource {
 public:
  virtual ~OptimizerSource() = default;

  /// Such as "AdamW". A checkpoint loads only under the name that saved it.
  virtual std::string name() = 0;
  /// Throws std::invalid_argument, with the reason, for an optimizer that cannot be partitioned.
  virtual Rule rule() = 0;
  /// Read at each step. Throws std::invalid_argument for settings that the rule cannot follow.
  virtual std::vector<ParameterGroup> groups() = 0;
  /// Changes when the groups' parameters do. Read after each backward.
  virtual std::uint64_t membership() = 0;

  /// The groups' settings as a JSON array of objects, under the names that Python uses.
  virtual std::string settings() = 0;
  /// With what only a checkpoint needs.
  virtual std::string saved_settings() { return settings(); }
  /// A dry run throws as the real one would, and changes nothing.
  virtual void set_settings(const std::string& json, bool dry_run) = 0;

  // The state that the user sees in the optimizer.

  /// The entries that have any. Keys that the user keeps there for themselves are left out.
  virtual std::vector<ParameterState> state() = 0;
  /// False if state() would give just what was shown. A shortcut, so it may always be true.
  virtual bool state_may_be_edited() { return true; }
  /// Replaces these entries. An empty one is removed.
  virtual void show_state(const std::vector<ParameterState>& states) = 0;
  /// For the fused rule: new step counts for entries that are shown already.
  virtual void show_steps(const std::vector<at::Tensor>& parameters,
                          const std::vector<std::int64_t>& steps) = 0;

  // For the rules that run the user's class. It keeps the state of its local tensors between steps.

  struct LocalStep {
    std::vector<ParameterState> states;
    std::string note{};  ///< What the class keeps outside of those states, for follow().
  };
  /// Steps the parameters, each of which has a Loan. This rank keeps the state of `own`, and no other has a
  /// gradient.
  virtual LocalStep step_local(const std::vector<at::Tensor>& own) = 0;
  /// Takes the different notes of all ranks. Throws Error if they contradict each other.
  virtual void follow(const std::vector<std::string>& /*notes*/) {}
  /// The source goes on to use these very tensors.
  virtual void set_local_state(const ParameterState& state) = 0;
  /// Throws Error if the state holds an object that cannot leave its rank.
  virtual void require_portable_state() {}
};

/// The names of the fused rule's slots for a group, in the order of the kernel's moments.
std::vector<std::string> fused_slots(const kernels::Hyper& hyper);

/// Throws std::invalid_argument unless a parameter of `sizes` in a group with `hyper` can take `state`.
void require_state_fits(Rule rule, const kernels::Hyper& hyper, const std::string& name,
                        c10::IntArrayRef sizes, const StateLayout& state);

}  // namespace shardline

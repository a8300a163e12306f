#pragma once

#include "engine/optim/state_store.h"
#include "engine/optim/step_control.h"

namespace shardline {

/// One optimizer's groups, as read for one step.
struct Settings {
  std::vector<kernels::Hyper> groups;
  /// For each of the engine's parameters. Negative for one that is not in this optimizer.
  std::vector<std::int32_t> group_of;

  static Settings read(OptimizerSource& source, const ParameterTable& table, int optimizer);
};

/// Updates one optimizer's share of the master weights, and keeps its share of the state.
class UpdateRule {
 public:
  struct Parts {
    OptimizerSource& source;
    int optimizer;  ///< Its index in the engine.
    const ParameterTable& table;
    GradientStore& gradients;
    MasterWeights& masters;
    StateStore& state;
    StepControl& control;
    Kernels& kernels;
    Communicator& comm;
    Timeline& timeline;
    Offloader& offloader;
    /// Since cards share memory in whole pages, a shard of the weights may lie on a peer's, which NCCL
    /// refuses.
    bool shards_may_be_remote;
  };

  struct Step {
    const Settings& settings;
    const std::vector<bool>& parameters;  ///< Those that have a gradient and take the step.
    const std::vector<int>& buckets;      ///< Theirs, in the order of the next forward.
    const View& factors;
    const std::shared_ptr<Outcome>& outcome;
    /// Must be called once for each of `buckets` that changed, on all ranks alike.
    const std::function<void(int bucket)>& publish;
  };

  explicit UpdateRule(const Parts& parts) : parts_(parts) {}
  virtual ~UpdateRule() = default;

  /// Takes in the parameters that the table has gained.
  virtual void grow() = 0;
  /// Allocates what a step of these parameters keeps, so that it cannot fail half done.
  virtual void prepare(const Settings& settings, const std::vector<bool>& parameters);
  /// Collective.
  virtual void update(const Step& step) = 0;

  /// Makes the step counts of layout() exact. On a GPU they count a skipped step until its outcome arrives.
  virtual void synchronize() {}
  [[nodiscard]] virtual StateLayout layout(int parameter) const = 0;
  [[nodiscard]] virtual ShardedTensor slot(int parameter, const std::string& name) const = 0;
  /// Gives a parameter new state of zeros, on all ranks alike. It has passed require_state_fits().
  virtual void reset(int parameter, const StateLayout& layout) = 0;

  /// Adds what is not in the StateStore to `optimizer` and `scratch`.
  virtual void count(Memory& memory) const = 0;

 protected:
  Parts parts_;
};

/// Adam, AdamW and SGD, in one kernel for each bucket.
std::unique_ptr<UpdateRule> fused_rule(const UpdateRule::Parts& parts);
/// The user's class runs on this rank's flat slices.
std::unique_ptr<UpdateRule> slice_rule(const UpdateRule::Parts& parts);
/// The user's class runs on whole tensors, each on one rank.
std::unique_ptr<UpdateRule> tensor_rule(const UpdateRule::Parts& parts);

}  // namespace shardline

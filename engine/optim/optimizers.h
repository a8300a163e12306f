#pragma once

#include "engine/backward/backward.h"
#include "engine/optim/agreement.h"
#include "engine/optim/sharded_optimizer.h"

namespace shardline {

struct StepOptions {
  /// Steps this optimizer alone, and leaves the gradients in place. Otherwise steps all, and clears them.
  std::optional<int> optimizer{};
  /// The user's own loss scaler is at work, so a skipped step is no cause for a warning.
  bool expects_overflow = false;
};

/// From finished gradients to new weights. Each set of gradients gets one decision, which optimizers that
/// step one after another share.
class Optimizers {
 public:
  Optimizers(Partition& partition, const OptimizerSources& sources, ModelWeights& weights, Backward& backward,
             StepControl& control);

  [[nodiscard]] std::deque<ShardedOptimizer>& each() { return each_; }
  [[nodiscard]] MasterWeights& masters() { return masters_; }
  /// Throws unless the host has room for what is offloaded.
  void require_offload_room(const std::vector<Item>& unmanaged) const;
  /// Collective. Takes in what the user has done to the state.
  void take_state_edits(const Call& call);

  [[nodiscard]] bool has_decided(const StepOptions& options) const;
  /// Reads the settings and the edits of the state, and allocates what the step keeps.
  void describe(const StepOptions& options, StepIdentity& identity);
  /// Collective, once the ranks have agreed. Decides and updates. Returns the parameters that took the step.
  std::vector<bool> step(const StepOptions& options, const BackwardCounts& agreed);
  [[nodiscard]] const std::shared_ptr<Outcome>& outcome() const { return decision_.outcome; }

  /// That this object has decided on.
  [[nodiscard]] std::int64_t steps() const { return steps_; }
  void count(Memory& memory) const;

  bool half_stepped = false;  ///< The last update has begun and not ended.

 private:
  struct Decision {
    std::shared_ptr<Outcome> outcome;
    std::int64_t generation = -1;
    std::vector<bool> stepped;  ///< For each optimizer.
  };

  [[nodiscard]] std::vector<int> chosen(const StepOptions& options) const;
  void decide(const BackwardCounts& agreed, bool expects_overflow);
  void update(ShardedOptimizer& optimizer);

  Partition& partition_;
  const ParameterTable& table_;
  ModelWeights& weights_;
  Backward& backward_;
  Gradients& gradients_;
  StepControl& control_;
  StateStore state_;
  MasterWeights masters_;
  std::deque<ShardedOptimizer> each_;
  Decision decision_;
  std::int64_t steps_ = 0;
};

}  // namespace shardline

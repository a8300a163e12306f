#pragma once

#include "engine/optim/state_attributes.h"

namespace shardline {

/// One of the user's optimizers, with its state and its work divided among the ranks.
class ShardedOptimizer {
 public:
  ShardedOptimizer(const UpdateRule::Parts& parts, std::shared_ptr<ShardGatherer> gatherer);

  [[nodiscard]] OptimizerSource& source() const { return source_; }
  [[nodiscard]] UpdateRule& rule() const { return *rule_; }
  [[nodiscard]] StateAttributes& attributes() { return attributes_; }

  /// They must be the same on all ranks.
  struct Digests {
    std::uint64_t settings;
    Fingerprints state;
  };
  /// Reads the groups, and finds the user's edits of the state. Changes no state.
  Digests read();
  /// As of the last read().
  [[nodiscard]] const Settings& settings() const { return settings_; }
  /// Those of `parameters` that are in this optimizer.
  [[nodiscard]] std::vector<bool> own(std::vector<bool> parameters) const;

  /// Throws std::invalid_argument unless the rule can take `layout` for the parameter.
  void check_state(int parameter, const StateLayout& layout) const;

 private:
  OptimizerSource& source_;
  int index_;
  const ParameterTable& table_;
  Rule kind_;
  std::unique_ptr<UpdateRule> rule_;
  StateAttributes attributes_;
  Settings settings_;
};

}  // namespace shardline

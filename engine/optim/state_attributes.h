#pragma once

#include "engine/optim/update_rule.h"
#include "engine/shard/stand_in.h"

namespace shardline {

/// Keeps stand-ins for one optimizer's state in `optimizer.state`, and follows what the user does there.
class StateAttributes final : public StandInOwner {
 public:
  StateAttributes(OptimizerSource& source, int optimizer, const ParameterTable& table, UpdateRule& rule,
                  std::shared_ptr<ShardGatherer> gatherer)
      : source_(source), optimizer_(optimizer), table_(table), rule_(rule), gatherer_(std::move(gatherer)) {}
  /// The stand-ins keep their shards, so that the optimizer can be wrapped again.
  ~StateAttributes() override;

  /// Finds the entries that the user cleared, replaced or loaded, and returns all edits.
  /// Changes no state. Throws std::invalid_argument for an entry that does not fit.
  Fingerprints find_edits(const Settings& settings);
  /// Collective. Makes those entries, and what the user wrote into gathered ones, the state.
  void take_edits();
  /// Shows what has changed in the rule's state. With `all`, also what the user has changed since.
  void show(bool all = false);

  ShardedTensor values_of(const StandIn& stand_in) override {
    return rule_.slot(stand_in.parameter(), stand_in.slot());
  }

 private:
  struct Entry {
    StateLayout layout;
    std::map<std::string, StandInHandle> slots;
  };

  [[nodiscard]] bool is_shown(const Entry& entry, const ParameterState& state) const;
  /// Lets go of a parameter's stand-ins, which keep their values if the user holds them.
  void park(int parameter, bool copy);

  OptimizerSource& source_;
  int optimizer_;
  const ParameterTable& table_;
  UpdateRule& rule_;
  std::shared_ptr<ShardGatherer> gatherer_;
  std::deque<Entry> entries_;
  std::map<int, ParameterState> replaced_;
};

}  // namespace shardline

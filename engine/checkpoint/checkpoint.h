#pragma once

#include "engine/checkpoint/manifest.h"
#include "engine/optim/sharded_optimizer.h"

namespace shardline {

/// An engine at rest.
struct TrainingState {
  ModelSource& model;
  std::deque<ShardedOptimizer>& optimizers;
  const Registry& registry;
  const ParameterTable& parameters;
  MasterWeights& masters;
  StepControl& control;
  Communicator& comm;
  const Job& job;
  const Options& options;
  RunProgress progress;

  /// A tensor that a checkpoint holds.
  struct Entry {
    std::string name;
    at::Tensor tensor;
    std::optional<int> parameter;  ///< Its index if it is sharded. Otherwise every rank has it whole.
    SavedTensor description;       ///< Without steps or pieces.
  };
  [[nodiscard]] std::vector<Entry> entries() const;
  /// Its rule() has the parameter's state: layout(), slot() and reset().
  [[nodiscard]] ShardedOptimizer& optimizer_of(int parameter) const {
    return optimizers[parameters[parameter].optimizer];
  }
  /// The slot that format version 1 stores as `field`. Throws Error for state that it cannot hold.
  [[nodiscard]] std::string slot_for(Field field) const;

  /// Byte tensors, for each of kRandomKeys.
  [[nodiscard]] std::vector<at::Tensor> random_states() const;
  /// Leaves alone a generator whose state is empty.
  void set_random_states(const std::vector<at::Tensor>& states) const;

  /// Runs `work` on all ranks. If it fails on any, all throw CheckpointError.
  void together(const std::function<void()>& work) const;
};

// These three are collective.
void save_checkpoint(const TrainingState& state, const std::filesystem::path& folder,
                     const std::string& extra, const std::string& refusal);
/// Fills this rank's shards, which the caller then gathers. Calls `before_writing` once all ranks have
/// verified the files. Returns `extra`.
std::string load_checkpoint(TrainingState& state, const std::filesystem::path& folder,
                            const std::function<void()>& before_writing);
void export_model(const TrainingState& state, const std::filesystem::path& file);

}  // namespace shardline

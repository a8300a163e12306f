#pragma once

#include "engine/checkpoint/manifest.h"
#include "engine/optim/shard_optimizer.h"

namespace shardline {

/// An engine at rest.
struct TrainingState {
  ModelSource& model;
  OptimizerSource& user_optimizer;
  const Registry& registry;
  const FlatParameters& parameters;
  ShardOptimizer& optimizer;
  Communicator& comm;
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
  [[nodiscard]] std::string optimizer_name() const;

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
/// Fills this rank's shards, which the caller then gathers. Returns `extra`.
std::string load_checkpoint(TrainingState& state, const std::filesystem::path& folder);
void export_model(const TrainingState& state, const std::filesystem::path& file);

}  // namespace shardline

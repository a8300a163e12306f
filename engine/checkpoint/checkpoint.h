#pragma once

#include "engine/checkpoint/state_dict.h"
#include "engine/model/weak_tensor_set.h"
#include "engine/optim/sharded_optimizer.h"

namespace shardline {

class BackgroundSave;

/// An engine at rest.
struct TrainingState {
  ModelSource& model;
  std::deque<ShardedOptimizer>& optimizers;
  const Registry& registry;
  const ParameterTable& parameters;
  MasterWeights& masters;
  WeakTensorSet& trained;  ///< See ModelWeights::trained().
  StepControl& control;
  Communicator& comm;
  const Job& job;
  const Options& options;
  RunProgress progress;
  std::shared_ptr<BackgroundSave>& background_save;  ///< The engine's latest, if any.
  /// Collective, in a load. Tells the engine that all ranks have written this many bytes to a frozen weight.
  std::function<void(std::int64_t bytes)> wrote_frozen;
  std::function<bool(const at::Tensor&)> is_optimized;  ///< Also for one that is dormant.

  [[nodiscard]] const Team& team() const { return comm.team(); }
  /// Its rule() has the parameter's state: layout(), slot() and reset().
  [[nodiscard]] ShardedOptimizer& optimizer_of(int parameter) const {
    return optimizers[parameters[parameter].optimizer];
  }
  [[nodiscard]] std::vector<SavedOptimizer> saved_optimizers() const;

  /// A tensor that a checkpoint holds.
  struct Entry {
    std::string name;
    at::Tensor tensor;
    std::optional<int> parameter;  ///< Its index if it is sharded. Otherwise every rank has it whole.
    SavedTensor saved;             ///< Without its weight and its optimizer state.
    /// The rank that speaks for a whole tensor. They take turns, but rank 0 has those that may differ, and
    /// each rank its local ones.
    int owner = 0;
  };
  [[nodiscard]] std::vector<Entry> entries() const;

  /// Byte tensors, for each of kRandomKeys.
  [[nodiscard]] std::vector<at::Tensor> random_states() const;
  /// Leaves alone a generator whose state is empty.
  void set_random_states(const std::vector<at::Tensor>& states) const;

  /// Collective. Throws if the last save failed in the background, and no wait() has said so.
  void finish_background_save() const;
  /// Runs `work` on all ranks. If it fails on any, all throw CheckpointError.
  void together(const std::function<void()>& work) const;
  /// Seconds to wait for a lock or a file system, well within the other ranks' timeout.
  [[nodiscard]] double patience() const { return std::min(options.timeout / 2, 60.0); }
  /// Returns this rank's path to the data folder that rank 0 has at `leaders`, or throws FileError.
  [[nodiscard]] std::filesystem::path find_shared(const std::filesystem::path& checkpoint,
                                                  const std::filesystem::path& leaders) const;
};

at::Tensor bytes_tensor(const std::string& bytes);

/// What a save or an export takes from the user's program, beyond the model's tensors.
struct UserState {
  Payload extra{};
  ModuleStates module_states{};
  /// Why this rank could not produce them. On any rank, it fails the call on all.
  std::string refusal{};
};

struct SaveRequest {
  UserState user;
  bool frozen = true;
  bool wait = true;
};

// These three are collective.
void save_checkpoint(const TrainingState& state, const std::filesystem::path& folder,
                     const SaveRequest& request);
/// Fills this rank's shards, which the caller then gathers. `module_state_keys` are those that the model
/// takes. Calls `before_writing` once all ranks have verified the files.
UserState load_checkpoint(TrainingState& state, const std::filesystem::path& folder,
                          const std::vector<std::string>& module_state_keys,
                          const std::function<void()>& before_writing);
void export_model(const TrainingState& state, const std::filesystem::path& target, const UserState& user,
                  const ExportForm& form);

}  // namespace shardline

#pragma once

#include "engine/model/weak_tensor_set.h"
#include "engine/shard/unsharded_tensors.h"
#include "engine/weights/packed_weights.h"
#include "engine/weights/parameter_store.h"
#include "engine/weights/weight_edits.h"

namespace shardline {

/// The model's weights and buffers, wherever they are stored. Outside of update() no shard changes, and an
/// update begins only when the ranks' weights are known to be alike.
class ModelWeights {
 public:
  /// Collective, and changes nothing in the model.
  ModelWeights(Partition& partition, ModelSource& model);

  [[nodiscard]] ParameterStore& store() const { return *store_; }
  /// Collective. Takes in what no optimizer of the engine holds.
  void place(std::vector<Item> unmanaged, const std::vector<Item>& buffers, InitialValues& initial);
  /// Collective. Takes in the parameters that the table has gained.
  void grow(InitialValues& initial, const ParameterStore::KeepMaster& keep_master);
  /// Takes back the optimizers' parameters that were given other memory.
  void rebind();

  /// The names of the weights that are packed by now.
  [[nodiscard]] std::vector<std::string> quantized();
  /// Adds to `parameters`, `scratch` and `host`.
  void count(Memory& memory) const;

  /// What the user has done since the last update. Its flags are combined by "or".
  struct Report {
    WeightEdits::Report edits;
    UnshardedTensors::Changes buffers;
    std::vector<bool> astray;  ///< For each frozen weight: it has other memory, which must stay.

    static void flags(auto& self, auto& visit) { visit(self.edits, self.buffers, self.astray); }
  };
  Report report(const Registry& registry);
  /// Collective, before the step with that number. Throws if the ranks wrote weights differently.
  void take_edits(const Report& on_any_rank, std::int64_t step);
  /// The same between steps. A load replaces the optimizers' parameters, so they may differ before it.
  void take_edits_at_rest(bool before_load);

  /// Collective. `work` may write the shards, and publishes those that it has written. Only a
  /// step may leave gathers under way.
  void update(bool is_step, const std::function<void()>& work);

  /// The weights that any step of the run may have changed, also under an earlier engine.
  [[nodiscard]] static WeakTensorSet& trained();

 private:
  /// A frozen weight that the store has taken, as the store laid it out.
  struct Frozen : Item {
    std::vector<std::int64_t> sizes;
    std::vector<std::int64_t> strides;
  };

  Partition& partition_;
  ModelSource& model_;
  std::unique_ptr<ParameterStore> store_;
  PackedWeights packed_;
  WeightEdits edits_;
  UnshardedTensors unsharded_;
  std::vector<Frozen> frozen_;
  int parameters_ = 0;  ///< Of the table, those that were taken in.
  bool warned_of_copy_ = false;
};

}  // namespace shardline

#pragma once

#include "engine/model/initial_values.h"
#include "engine/shard/offloader.h"
#include "engine/shard/topology.h"

namespace shardline {

/// Holds the working weights: this rank's shards, which it updates, and what the model reads.
class ParameterStore {
 public:
  struct Parts {
    const Job& job;
    const Options& options;
    const Topology& topology;
    const ParameterTable& table;
    DeviceContext& device;
    Communicator& comm;
    Offloader& offloader;
  };

  /// Collective. Chooses the store for the stage, and changes nothing in the model.
  static std::unique_ptr<ParameterStore> make(const Parts& parts);
  virtual ~ParameterStore() = default;

  /// Receives this rank's shard in fp32, for each bucket whose weights a cast rounds.
  using KeepMaster = std::function<void(int bucket, const View& master)>;
  /// Collective. Takes in the parameters that the table has gained, with rank 0's values.
  virtual void grow(InitialValues& initial, const KeepMaster& keep_master) = 0;
  /// Collective. Moves out of `unmanaged` the frozen parameters that this store partitions, and returns them.
  virtual std::vector<Item> take_frozen(std::vector<Item>& /*unmanaged*/, InitialValues& /*initial*/) {
    return {};
  }

  /// Collective. Between these two the shards hold the user's edits, and may be written. A load calls
  /// begin_update() again for the edits that it has made itself.
  virtual void begin_update() {}
  virtual void end_update() {}

  [[nodiscard]] virtual View shard(int bucket) const = 0;
  /// Collective. Starts to make the bucket's updated shards visible to the model on all ranks.
  virtual void publish(int bucket) = 0;
  /// After end_update(), orders all later compute after what was published.
  virtual void wait_for_all() {}
  /// In its place after a step. Where the options allow it, an operator waits for the parameters among its
  /// operands instead.
  virtual void wait_as_needed() {}
  /// Why the last step waited for a parameter, though the options allow it not to. Empty if it did not.
  [[nodiscard]] virtual std::string reason_to_wait() const { return {}; }
  /// Autograd has a gradient for the parameter, so a forward has read it.
  virtual void note_gradient(int /*parameter*/) {}

  /// False for a parameter that was given other memory, as by `p.data = x`, torch::load or cuDNN's
  /// flatten_parameters().
  [[nodiscard]] virtual bool is_bound(int parameter) const = 0;
  /// Takes in the values of such a parameter. A tensor that the user kept of its former values
  /// keeps them.
  virtual void rebind(int parameter) = 0;
  /// The same for the weight with that index in what take_frozen() returned. It has kept its layout.
  virtual void rebind_frozen(int /*index*/, const at::Tensor& /*tensor*/) {}

  /// Adds to `parameters`, `scratch` and `host`.
  virtual void count(Memory& memory) const = 0;
};

/// Every rank holds every parameter whole, as a view into a flat block.
std::unique_ptr<ParameterStore> whole_parameters(const ParameterStore::Parts& parts);
/// The ranks of a host hold one copy between them, and read each other's parts.
std::unique_ptr<ParameterStore> partitioned_parameters(const ParameterStore::Parts& parts);

/// Collective. `to` receives this rank's part of a bucket's initial values. The rank reads them itself if all
/// ranks can, and otherwise gets rank 0's.
void fill_bucket(const ParameterStore::Parts& parts, int bucket, const View& to, InitialValues& initial,
                 const ParameterStore::KeepMaster& keep_master);

}  // namespace shardline

#pragma once

#include "engine/shard/communicator.h"
#include "engine/shard/parameter_table.h"

namespace shardline {

/// Holds the working weights: this rank's shards, which it updates, and what the model reads.
class ParameterStore {
 public:
  virtual ~ParameterStore() = default;

  /// Receives this rank's shard in fp32, for each bucket whose weights a cast rounds.
  using KeepMaster = std::function<void(int bucket, const View& master)>;
  /// Collective. Takes in the parameters that the table has gained, with rank 0's values.
  virtual void grow(const KeepMaster& keep_master) = 0;

  [[nodiscard]] virtual View shard(int bucket) const = 0;
  /// Collective. Starts to make the bucket's updated shards visible to the model on all ranks.
  virtual void publish(int bucket) = 0;
  /// Orders all later compute after what was published.
  virtual void wait_for_all() = 0;
  /// Until wait_for_all(), each operator waits for the parameters among its operands.
  virtual void wait_at_use() = 0;
  [[nodiscard]] virtual bool pending() const = 0;

  /// False for a parameter that was given other memory, as by `p.data = x`, torch::load or cuDNN's
  /// flatten_parameters().
  [[nodiscard]] virtual bool is_bound(int parameter) const = 0;
  /// Takes in the values of such a parameter. A tensor that the user kept of its former values
  /// keeps them.
  virtual void rebind(int parameter) = 0;

  /// Adds to `parameters`.
  virtual void count(Memory& memory) const = 0;
};

/// Every rank holds every parameter whole, as a view into a flat block.
std::unique_ptr<ParameterStore> whole_parameters(const ParameterTable& table, Kernels& kernels,
                                                 Communicator& comm, Backend& backend);

}  // namespace shardline

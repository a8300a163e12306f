#pragma once

#include "engine/shard/offloader.h"
#include "engine/shard/sharded_tensor.h"
#include "engine/weights/parameter_store.h"

namespace shardline {

/// Optimizer state that lies as the shards do: for each bucket, named slots with an element for each of the
/// shard's. A slot costs nothing until it is allocated.
class StateStore {
 public:
  StateStore(const ParameterTable& table, Kernels& kernels, Offloader& offloader)
      : table_(table), kernels_(kernels), offloader_(offloader) {}

  /// Gives the bucket a slot of zeros, unless it has it already.
  void allocate(int bucket, const std::string& slot, DType dtype, std::int64_t bytes);
  /// Undefined unless it was allocated.
  [[nodiscard]] View find(int bucket, const std::string& slot) const;
  /// A parameter's part of a slot that its buckets have, in the dtype of its master weights.
  [[nodiscard]] ShardedTensor values(int parameter, const std::string& slot, Encoding encoding) const;
  /// Where a slice lies in a slot, with its padding. Undefined unless the slot was allocated.
  [[nodiscard]] View part(const OwnedSlice& slice, const std::string& slot, Encoding encoding) const;
  /// Adds to `optimizer` or `host`.
  void count(Memory& memory) const;

 private:
  const ParameterTable& table_;
  Kernels& kernels_;
  Offloader& offloader_;
  std::map<std::pair<int, std::string>, View> slots_;
};

/// The weights that the optimizer updates. In 16 bits each is its working weight together with a
/// residual, so it follows a user's write to the working weight.
class MasterWeights {
 public:
  MasterWeights(const ParameterTable& table, ParameterStore& parameters, StateStore& state, Kernels& kernels)
      : table_(table), parameters_(parameters), state_(state), kernels_(kernels) {}

  /// Gives a 16-bit bucket its residuals. Until then its master weights equal its working weights.
  void allocate(int bucket);
  /// Undefined for a bucket that needs none.
  [[nodiscard]] View residuals(int bucket) const;
  [[nodiscard]] View working_weights(int bucket) const { return parameters_.shard(bucket); }
  /// Sets a whole shard, from fp32.
  void set(int bucket, const View& master);
  /// A write reaches the other ranks once its bucket is published, and needs the parameter bound.
  [[nodiscard]] ShardedTensor values(int parameter);

 private:
  const ParameterTable& table_;
  ParameterStore& parameters_;
  StateStore& state_;
  Kernels& kernels_;
};

}  // namespace shardline

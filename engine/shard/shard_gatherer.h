#pragma once

#include "engine/shard/communicator.h"
#include "engine/shard/sharded_tensor.h"

namespace shardline {

/// Makes a partitioned tensor whole on every rank, when the user asks for its values.
class ShardGatherer {
 public:
  ShardGatherer(const ParameterTable& table, Kernels& kernels, Communicator& comm)
      : table_(table), kernels_(kernels), comm_(comm) {}

  /// The call of an operator that needs all ranks, such as "a read of head.weight.grad".
  [[nodiscard]] Call call(std::string name) const;
  void meet(std::string name) const { comm_.team().barrier(call(std::move(name))); }
  /// Collective. A dense tensor of `dtype` on the device, laid out as `tensor` is.
  at::Tensor gather(const ShardedTensor& tensor, c10::ScalarType dtype, const std::string& name);

  /// Counts the memory of gathered tensors that stay, and warns once if that is much.
  void hold(std::int64_t bytes, const std::string& name);
  void release(std::int64_t bytes) { held_ -= bytes; }
  [[nodiscard]] std::int64_t held_bytes() const { return held_; }

  [[nodiscard]] c10::Device device() const { return kernels_.device(); }
  /// Begins an operator on a stand-in, on whichever stream is current.
  [[nodiscard]] Communicator::Entered enter() const { return {comm_, "an operator on a partitioned tensor"}; }

 private:
  const ParameterTable& table_;
  Kernels& kernels_;
  Communicator& comm_;
  std::atomic<std::int64_t> held_ = 0;
  bool warned_ = false;
};

}  // namespace shardline

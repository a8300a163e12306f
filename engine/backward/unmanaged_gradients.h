#pragma once

#include "engine/shard/stand_in.h"

namespace shardline {

/// Collective. Replaces `values` by their mean over the ranks.
void average(const View& values, Kernels& kernels, Communicator& comm);

/// The gradients of the model's parameters that are in no optimizer of the engine. They are averaged
/// after each backward, for another optimizer to use.
class UnmanagedGradients final : public StandInOwner {
 public:
  UnmanagedGradients(std::vector<Item> parameters, Kernels& kernels, Communicator& comm,
                     std::shared_ptr<ShardGatherer> gatherer);
  ~UnmanagedGradients() override { withdraw(); }

  [[nodiscard]] const std::vector<Item>& parameters() const { return parameters_; }

  /// Before a pass: takes the stand-ins out of autograd's way.
  void withdraw();
  /// Collective, after a pass. A gradient that carries a loss weight or scale is of no use to another
  /// optimizer, so it is replaced by a stand-in that refuses every read.
  void finish_pass(bool scaled);

  /// The first that got an averaged gradient since the last call.
  std::optional<std::string> take_first_averaged() { return std::exchange(first_averaged_, std::nullopt); }
  /// After a skipped step, so that the other optimizer skips it too.
  void drop();

  /// Adds to `parameters`.
  void count(Memory& memory) const;

  ShardedTensor values_of(const StandIn& stand_in) override;
  [[nodiscard]] bool computes(Operation::Kind kind, const StandIn& stand_in) const override {
    return !stand_in.has_values() && kind == Operation::Kind::zero;
  }
  std::vector<at::Tensor> compute(const Operation& /*operation*/,
                                  const std::vector<StandIn*>& /*stand_ins*/) override {
    return {};
  }

 private:
  std::vector<Item> parameters_;
  Kernels& kernels_;
  Communicator& comm_;
  std::shared_ptr<ShardGatherer> gatherer_;
  std::map<int, StandInHandle> refusals_;
  std::optional<std::string> first_averaged_;
};

}  // namespace shardline

#pragma once

#include "engine/backward/gradient_store.h"

namespace shardline {

/// Decides when each bucket is reduced.
///
/// A pass that communicates sends every live bucket exactly once, in an order that all ranks share,
/// whatever gradients this rank saw. Which buckets are live, and their order, change only when the
/// ranks agree, after a pass. A gradient for a bucket that was sent, or is not live, opens that
/// bucket again, and it is sent once the ranks have agreed on that too.
class Reducer {
 public:
  Reducer(const ParameterTable& table, GradientStore& store, DeviceContext& device, Backend& backend)
      : table_(table),
        plan_(table.plan()),
        store_(store),
        kernels_(*device.kernels),
        streams_(*device.streams),
        backend_(backend) {}

  /// Takes in the buckets that the plan has gained.
  void grow();

  void begin_pass(bool last);
  /// Stops waiting for the parameters that cannot get a gradient in this pass. `leaves` are those of
  /// a graph that autograd has begun to run.
  void see_graph(const std::vector<at::Tensor>& leaves);
  /// Sends nothing until finish_pass().
  void hold() { holding_ = true; }
  /// A parameter's gradient is complete. It may be undefined, or have been given by add_product().
  void receive(int parameter, const at::Tensor& gradient);
  /// Adds a gradient that the user assigned to p.grad. It does not count towards completing its bucket.
  void add(int parameter, const at::Tensor& gradient);
  /// Adds `grad_output` transposed times `input` in place. False if the weight spans buckets.
  bool add_product(int parameter, const at::Tensor& grad_output, const at::Tensor& input);
  /// Sends what is still waiting. Returns whether the pass communicated.
  bool finish_pass();

  /// The order in which the last pass completed the buckets, if that differs from the one in use.
  [[nodiscard]] std::vector<int> better_order() const;
  [[nodiscard]] const std::vector<int>& order() const { return order_; }
  /// Takes what the ranks have agreed on. An empty `order` keeps the present one.
  void reschedule(std::vector<bool> live, std::vector<int> order);

 private:
  void deliver(int parameter, const at::Tensor& gradient, bool completes);
  /// Small gradients are held back, so that one launch adds many of them to their buckets.
  void pack(PackOperands operands);
  void pack_held();
  void launch_ready();

  const ParameterTable& table_;
  const Plan& plan_;
  GradientStore& store_;
  Kernels& kernels_;
  Streams& streams_;
  Backend& backend_;
  std::vector<bool> live_;
  std::vector<int> order_;
  /// The parameters that the first graph of the last pass did not show, but that got a gradient.
  /// Reentrant checkpointing does that. Until a pass has been seen, any may be one.
  std::vector<bool> hidden_;
  std::shared_ptr<void> expectation_;  ///< See Backend::expect_gradients.

  bool communicating_ = false;
  bool holding_ = false;
  std::size_t next_ = 0;  ///< In `order_`.
  std::vector<bool> awaited_;
  std::vector<bool> in_graph_;  ///< Empty until the pass has seen a graph.
  std::vector<bool> received_;
  std::vector<int> missing_;  ///< Each bucket's awaited slices.
  std::vector<int> completed_;
  std::vector<PackOperands> held_;
  std::int64_t held_bytes_ = 0;
};

}  // namespace shardline

#pragma once

#include "engine/shard/flat_parameters.h"
#include "engine/shard/gradient_store.h"

namespace shardline {

/// Decides when each bucket leaves.
///
/// A pass that communicates sends every live bucket exactly once, in an order that all ranks share,
/// whatever gradients this rank saw. Which buckets are live, and their order, change only when the
/// ranks agree in step(). A gradient for a bucket that has left, or is not live, opens that bucket
/// again, and goes with the next pass or with step().
class Reducer {
 public:
  Reducer(const FlatParameters& parameters, GradientStore& store, Communicator& comm);

  void begin_pass(bool last);
  /// Sends nothing until finish_pass().
  void hold() { holding_ = true; }
  /// A parameter's gradient is complete. It may be undefined, or have been given by add_product().
  void receive(int parameter, const at::Tensor& gradient);
  /// Adds a gradient that is no sign of progress, and may come outside of a pass.
  void add(int parameter, const at::Tensor& gradient);
  /// Adds `grad_output` transposed times `input` in place. False if the weight spans buckets.
  bool add_product(int parameter, const at::Tensor& grad_output, const at::Tensor& input);
  /// Sends what is still waiting.
  void finish_pass();

  /// The parameters that have a gradient from this rank.
  [[nodiscard]] const std::vector<bool>& used() const { return used_; }
  /// The order in which the last pass completed the buckets, if that differs from the one in use.
  [[nodiscard]] std::vector<int> better_order() const;
  [[nodiscard]] const std::vector<int>& order() const { return order_; }
  /// Takes what the ranks have agreed on. An empty `order` keeps the present one.
  void reschedule(std::vector<bool> live, std::vector<int> order);

  void discard(int parameter, bool still_used);
  void clear();

 private:
  void deliver(int parameter, const at::Tensor& gradient, bool completes);
  void launch_ready();

  const FlatParameters& parameters_;
  const Plan& plan_;
  GradientStore& store_;
  Communicator& comm_;
  std::vector<bool> live_;
  std::vector<int> order_;
  std::vector<bool> used_;
  std::shared_ptr<void> expectation_;  ///< See Backend::expect_gradients.

  bool communicating_ = false;
  bool holding_ = false;
  std::size_t next_ = 0;  ///< In `order_`.
  std::vector<bool> awaited_;
  std::vector<int> missing_;  ///< Each bucket's awaited slices.
  std::vector<int> completed_;
};

}  // namespace shardline

#pragma once

#include "engine/optim/field.h"
#include "engine/optim/outcome.h"
#include "engine/shard/flat_parameters.h"

namespace shardline {

/// The optimizer's groups, as read for one step.
struct Settings {
  std::vector<kernels::Hyper> groups;
  std::vector<std::int32_t> group_of;  ///< Negative for a parameter that has left the optimizer.

  /// Throws std::invalid_argument for a parameter that was added after wrapping.
  static Settings read(OptimizerSource& source, const FlatParameters& parameters);
  /// 2 for Adam, 1 for SGD with momentum, or 0.
  [[nodiscard]] int moments() const;
};

/// This rank's share of the optimizer: master weights and moments, and the step's decision.
class ShardOptimizer {
 public:
  ShardOptimizer(const FlatParameters& parameters, Communicator& comm, bool loss_scaled);

  /// Gives a bucket its master weights and at least `moments` moments. Until then it costs nothing.
  void activate(int bucket, int moments);
  /// Takes this rank's share of state that the user's optimizer held.
  void adopt(const std::vector<PriorState>& states);

  struct Decision {
    const Settings& settings;
    const std::vector<bool>& used;
    const View& norms;
    double divisor;
    std::optional<double> max_norm;
  };
  /// Decides on the device whether to step, and how far.
  StepResult decide(const Decision& decision);
  /// The result of a step that the hosts did not take.
  StepResult skip(double grad_norm);
  void update(int bucket, const View& gradients);

  /// A scalar on the device.
  [[nodiscard]] at::Tensor loss_scale() const;
  [[nodiscard]] OutcomeLog& log() { return log_; }

  // These move data through the host, and wait for the device. Tensors are flat and wide.
  [[nodiscard]] at::Tensor read(int bucket, Field field, std::int64_t offset, std::int64_t count) const;
  void write(int bucket, Field field, std::int64_t offset, const at::Tensor& values);
  /// Zeroes all moments.
  void forget();
  [[nodiscard]] std::vector<std::int64_t> steps() const;
  void set_steps(const std::vector<std::int64_t>& steps);
  [[nodiscard]] kernels::Control control() const;
  void set_control(const kernels::Control& control);
  [[nodiscard]] int moments(int bucket) const;

  /// Adds to `optimizer` and `scratch`.
  void count(Memory& memory) const;

 private:
  struct State {
    View extra;
    std::array<View, 2> moments;
    View segments;
  };

  const FlatParameters& parameters_;
  Communicator& comm_;
  bool loss_scaled_;
  std::vector<State> states_;
  View control_;
  View steps_;
  View coefficients_;
  View settings_;
  OutcomeLog log_;
};

}  // namespace shardline

#pragma once

#include <deque>

#include "engine/backward/gradients.h"
#include "engine/optim/outcome.h"

namespace shardline {

/// Decides on the device whether to step and how far: the norm, clipping, skipping and the loss scale.
/// The host follows the outcomes as they arrive, and never waits for one.
class StepControl {
 public:
  /// Steps in a row that may be skipped before it is an error.
  static constexpr std::int64_t kMostSkipped = 32;

  StepControl(Kernels& kernels, Communicator& comm, bool loss_scaled);

  /// `expects_overflow` where the user's own loss scaler finds its level by skipped steps.
  std::shared_ptr<Outcome> decide(const Gradients::Scaling& gradients, std::optional<double> max_norm,
                                  bool expects_overflow);
  /// The outcome of a step that the hosts did not take.
  std::shared_ptr<Outcome> skip(double grad_norm);
  /// The bytes of the kernels::Control that decide() writes.
  [[nodiscard]] const View& on_device() const { return control_; }

  /// One double on the device, or undefined where the loss is not scaled.
  [[nodiscard]] View loss_scale() const;
  /// In fp16, loss weights are divided by this power of two, so that the loss scale need not absorb them.
  [[nodiscard]] double weight_unit() const { return weight_unit_; }
  void set_weight_unit(double unit) { weight_unit_ = loss_scaled_ ? unit : 1; }

  /// Takes in the outcomes that have arrived, and warns of skipped steps.
  void catch_up();
  /// Whether another skipped step would be one too many.
  [[nodiscard]] bool near_skip_limit() const;
  /// The error for a step that was skipped once too often, first for the gradient of `culprit`.
  [[nodiscard]] std::string divergence_error(const std::string& culprit) const;

  /// Waits for the device.
  [[nodiscard]] kernels::Control get() const;
  void set(const kernels::Control& control);

 private:
  struct UnderWay {
    std::shared_ptr<Outcome> outcome;
    bool expects_overflow;
  };

  Kernels& kernels_;
  Communicator& comm_;
  bool loss_scaled_;
  View control_;
  double weight_unit_ = 1;
  std::deque<UnderWay> under_way_;
  std::deque<std::shared_ptr<Outcome>> spare_;
  kernels::Control latest_;
};

}  // namespace shardline

#pragma once

#include <memory>

namespace shardline {

class Outcome;

/// What a step did, the same on all ranks. On a GPU, reading it waits for the step.
class StepResult {
 public:
  /// False if the gradients were not finite, a backward threw, or there were no gradients.
  [[nodiscard]] bool applied() const;
  /// The global norm before clipping.
  [[nodiscard]] double grad_norm() const;
  /// The loss scale of the next step: 1 unless the precision is fp16.
  [[nodiscard]] double loss_scale() const;

  /// Internal.
  explicit StepResult(std::shared_ptr<Outcome> outcome) : outcome_(std::move(outcome)) {}

 private:
  std::shared_ptr<Outcome> outcome_;
};

}  // namespace shardline

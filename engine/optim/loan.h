#pragma once

#include "engine/dispatch/dispatch.h"

namespace shardline {

/// While alive, a parameter has other values and another gradient. It stays the same object, so an
/// optimizer finds it wherever it keeps it, and cannot reach the engine's memory through it.
class Loan {
 public:
  Loan(const at::Tensor& parameter, const at::Tensor& values, const at::Tensor& gradient);
  /// With no gradient, and a copy of its own values that is made only if an operator uses them.
  Loan(const at::Tensor& parameter, c10::TensorOptions options);
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() { restore_(); }

  /// Whether that copy was written or replaced.
  [[nodiscard]] bool written() const;

 private:
  class LateCopy;

  at::Tensor parameter_;
  std::function<void()> restore_;
  std::shared_ptr<LateCopy> copy_;
};

}  // namespace shardline

#pragma once

#include "engine/guard/placement_guard.h"

namespace shardline {

/// Stops an operator with an operand on another device, before its kernel.
///
/// An operand on the CPU is a fault only where PyTorch refuses it, and it accepts many: scalars,
/// indices, lengths, random state. So such an operator goes on to PyTorch's own check, which also
/// precedes the kernel, and the audit puts a name to the refusal.
class Audit final : public Inspector {
 public:
  explicit Audit(const PlacementGuard& guard) : guard_(guard) {}

  void inspect(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
               c10::function_ref<void()> run) override;

 private:
  struct Operand {
    at::Tensor tensor;
    std::size_t argument = 0;
  };

  /// Whether something that the user ignores lives on `device`, so that results there are expected.
  [[nodiscard]] bool tolerated(c10::Device device);
  [[noreturn]] void refuse(const c10::OperatorHandle& op, const Operand& operand) const;

  const PlacementGuard& guard_;
  std::mutex mutex_;
  std::vector<c10::Device> tolerated_;
};

}  // namespace shardline

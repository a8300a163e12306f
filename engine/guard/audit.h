#pragma once

#include "engine/dispatch/dispatch.h"
#include "engine/guard/placement_guard.h"

namespace shardline {

/// Stops an operator with an operand on another device, before its kernel.
///
/// An operand on the CPU is a fault only where PyTorch refuses it, and it accepts many: scalars,
/// indices, lengths, random state. So such an operator goes on to PyTorch's own check, which also
/// precedes the kernel, and the audit puts a name to the refusal. It does the same when a
/// 16-bit model's operator refuses an operand that a buffer has widened.
class Audit final : public Inspector {
 public:
  Audit(const PlacementGuard& guard, Precision precision) : guard_(guard), precision_(precision) {}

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
  /// Notes the wide operands that may be the model's. Returns whether there are 16-bit and wider ones.
  bool note_dtypes(c10::ArrayRef<c10::IValue> arguments);
  /// Throws `error` again with the name of a wide tensor that the model has used, if there is one.
  void name_wide_tensors(const c10::Error& error);

  const PlacementGuard& guard_;
  Precision precision_;
  std::mutex mutex_;
  std::vector<c10::Device> tolerated_;
  std::deque<c10::weak_intrusive_ptr<c10::StorageImpl>> wide_leaves_;
};

}  // namespace shardline

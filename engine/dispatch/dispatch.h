// shardline's one hook in LibTorch's dispatcher. It sees an operator before its kernel if an
// operand is watched, or if the calling thread is inside an Intercept.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include "engine/device/view.h"
#include "engine/internals/torch_internals.h"

namespace shardline {

/// One operand of an operator.
struct Use {
  const at::Tensor& tensor;
  bool writes;
  std::string_view op;  ///< Such as "aten::mm".
  /// Another operand has no elements, as the batch of an expert that no token chose. Little is read then.
  bool beside_empty = false;
};

/// Told of each use of a tensor's memory. Views and aliases share their base's watcher.
class Watcher {
 public:
  virtual ~Watcher() = default;
  /// Whether an operator that only makes a view needs before_use().
  [[nodiscard]] virtual bool sees_views() const { return has_values(); }
  /// False while the memory does not hold the tensor's values.
  [[nodiscard]] virtual bool has_values() const { return true; }
  /// For a watcher without values: may compute the operator in place of its kernel.
  virtual bool answer(const c10::OperatorHandle& /*op*/, torch::jit::Stack& /*stack*/) { return false; }
  /// May throw. The result is kept until the operator has been launched.
  virtual std::shared_ptr<void> before_use(const Use& use) = 0;
  /// For a watcher that does not see views as uses.
  virtual void before_view() {}
  /// After watch_pointers(), when a mutable pointer to the memory is first taken. Compiled kernels, NumPy and
  /// torch.save do that even to read.
  virtual void before_pointer() {}
  /// Before Python copies or saves the storage itself, which neither an operator nor that callback shows.
  virtual void before_raw_read() { before_pointer(); }
  /// Whether such a pointer was taken, where the watcher has begun to wait for the next one.
  [[nodiscard]] virtual bool was_pointed_to() const { return false; }
  /// Whether it keeps a write aside, which its store has yet to take in.
  [[nodiscard]] virtual bool holds_write() const { return false; }
};

/// Null if the tensor's memory has none.
Watcher* watcher_of(const at::Tensor& tensor);
Watcher* watcher_in(c10::StorageImpl& storage);
/// For code that reads memory directly: the tensor, or a copy if its memory does not hold its values.
at::Tensor addressable(const at::Tensor& tensor);

/// A pointer to `view` that keeps it and `watcher` alive. `device` is for a view that is undefined.
c10::DataPtr watched_memory(const View& view, std::shared_ptr<Watcher> watcher,
                            c10::Device device = c10::kCPU);

/// Gives a watched storage other memory, also while another thread's operator looks for its watcher.
void repoint_watched(c10::StorageImpl& storage, c10::DataPtr memory);

/// Starts to wait for a mutable pointer to the storage. See internals::pointer_taken().
void watch_pointers(c10::StorageImpl& storage);

/// A storage of its own on the memory of `view`, so that saving one parameter does not save its
/// whole bucket.
c10::Storage watched_storage(const View& view, std::shared_ptr<Watcher> watcher);

/// Whether operators on `tensor` reach the hook from any thread.
void set_watched(const at::Tensor& tensor, bool watched);

/// Torch's Python bindings would turn our errors into plain RuntimeErrors. So the hook calls
/// `rethrow` while it handles one, which may throw it again as a Python exception.
void set_error_translator(void (*rethrow)());

/// The hook calls `prepare` before an operator that is not ATen's. That may read tensors which are not its
/// operands, while the hook is off.
void set_before_foreign_operator(void (*prepare)());

/// Sees the operators of an Intercept.
class Inspector {
 public:
  virtual ~Inspector() = default;
  /// Must call `run`, or throw. `run` consumes the arguments.
  virtual void inspect(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                       c10::function_ref<void()> run) = 0;
};

/// An engine's backward() in progress, for another engine whose parameters are in the same graph.
struct BackwardCall {
  BackwardOptions options;
  bool loss_scaled = false;
};

/// What the engine's calls leave for the code under them. LibTorch carries it to autograd's threads.
struct CallContext final : c10::DebugInfoBase {
  Inspector* inspector = nullptr;
  std::optional<BackwardCall> backward;

  /// Null outside of the engine's calls.
  static const CallContext* current();
};

/// While alive, adds `inspector` and `backward` to the thread's context where given, and if
/// `every_operator` is set sends all of the thread's operators through the hook.
class Intercept {
 public:
  Intercept(bool every_operator, Inspector* inspector, std::optional<BackwardCall> backward = {});

 private:
  c10::DebugInfoGuard context_;
  std::optional<c10::impl::IncludeDispatchKeyGuard> key_;
};

/// Calls `visit` on each defined tensor in an operator's argument.
template <class Visit>
void for_each_tensor(const c10::IValue& argument, const Visit& visit) {
  const auto one = [&](const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  };
  one(argument);
  if (argument.isList()) {
    for (const c10::IValue& element : argument.toListRef()) one(element);
  }
}

}  // namespace shardline

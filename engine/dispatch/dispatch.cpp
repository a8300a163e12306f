#include "engine/dispatch/dispatch.h"

#include <torch/library.h>

namespace shardline {
namespace {

/// LibTorch reserves this key for an out-of-tree feature, and ranks it above autograd.
constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;

struct Watched {
  c10::Storage memory;
  std::shared_ptr<Watcher> watcher;
};

void delete_watched(void* watched) { delete static_cast<Watched*>(watched); }

Watcher* watcher_of(const at::Tensor& tensor) {
  if (!tensor.has_storage() || tensor.key_set().has(c10::DispatchKey::Python)) return nullptr;
  const c10::DataPtr& data = tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  const auto* watched = data.cast_context<Watched>(&delete_watched);
  return watched != nullptr ? watched->watcher.get() : nullptr;
}

/// TensorImpl lets only its subclasses change its keys.
struct KeyAccess : c10::TensorImpl {
  static c10::DispatchKeySet& keys(c10::TensorImpl& tensor) { return tensor.*&KeyAccess::key_set_; }
};

void hook(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  // The operators that this one is made of have the same operands, so they need no second look.
  const c10::impl::ExcludeDispatchKeyGuard once(kKey);
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  bool proceed = true;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (Watcher* watcher = watcher_of(tensor)) proceed = watcher->before_use(op) && proceed;
    });
  }
  if (!proceed) {  // an in-place operator returns its first argument, or nothing
    torch::jit::drop(*stack, arguments.size() - op.schema().returns().size());
    return;
  }
  const auto run = [&] {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
  };
  if (const CallContext* context = CallContext::current(); context && context->inspector) {
    context->inspector->inspect(op, arguments, run);
  } else {
    run();
  }
}

std::shared_ptr<CallContext> nested_context(Inspector* inspector, std::optional<BackwardCall> backward) {
  const CallContext* outer = CallContext::current();
  auto context = outer ? std::make_shared<CallContext>(*outer) : std::make_shared<CallContext>();
  if (inspector != nullptr) context->inspector = inspector;
  if (backward) context->backward = backward;
  return context;
}

}  // namespace

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&hook>());
}

c10::Storage watched_storage(const View& view, std::shared_ptr<Watcher> watcher) {
  c10::DataPtr data(view.data, new Watched{view.storage, std::move(watcher)}, &delete_watched, view.device());
  // Resizable like any tensor's storage, which deepcopy and set_ rely on.
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(view.bytes()), std::move(data),
          view.storage.allocator(), true};
}

void set_watched(const at::Tensor& tensor, bool watched) {
  c10::DispatchKeySet& keys = KeyAccess::keys(*tensor.unsafeGetTensorImpl());
  keys = watched ? keys.add(kKey) : keys.remove(kKey);
}

const CallContext* CallContext::current() {
  return dynamic_cast<const CallContext*>(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PRODUCER_INFO));
}

Intercept::Intercept(bool every_operator, Inspector* inspector, std::optional<BackwardCall> backward)
    : context_(c10::DebugInfoKind::PRODUCER_INFO, nested_context(inspector, backward)) {
  if (every_operator) key_.emplace(kKey);
}

}  // namespace shardline

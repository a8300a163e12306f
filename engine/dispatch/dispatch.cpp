#include "engine/dispatch/dispatch.h"

#include <pthread.h>
#include <torch/library.h>

#include <mutex>

#include "shardline/errors.h"

namespace shardline {
namespace {

using internals::kHookKey;

struct Watched {
  c10::Storage memory;
  std::shared_ptr<Watcher> watcher;
};

void delete_watched(void* watched) { delete static_cast<Watched*>(watched); }

std::atomic<void (*)()> error_translator = nullptr;
std::atomic<void (*)()> before_foreign_operator = nullptr;
/// Held while a storage's Watched is read or replaced.
std::mutex repointing;

/// Whether the operator looks only at its operands' shapes, dtypes and devices.
bool needs_no_values(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return (name.starts_with("aten::") && name.ends_with("_like")) || name.starts_with("aten::new_") ||
         name == "aten::detach_" || name == "aten::requires_grad_" || name == "aten::is_same_size" ||
         name == "aten::_has_compatible_shallow_copy_type";
}

/// Whether the operator may return a view of its first operand. If it copies instead, as reshape()
/// may, the operators that it is made of show that.
bool is_view(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const c10::AliasInfo* alias = op.schema().arguments().front().alias_info();
  if (alias == nullptr || alias->isWrite()) return false;
  // These are how cpu(), numpy() and tolist() begin. They go on to read the memory directly.
  return op.operator_name().name != "aten::resolve_conj" &&
         std::ranges::none_of(arguments, &c10::IValue::isDevice);
}

bool may_write(const c10::OperatorHandle& op, std::size_t argument) {
  const c10::AliasInfo* alias = op.schema().arguments()[argument].alias_info();
  // The schemas of torch.distributed's collectives do not say what they write.
  return (alias != nullptr && alias->isWrite()) || op.operator_name().name.starts_with("c10d::");
}

void watch_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const auto run = [&] {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kHookKey), stack);
  };
  Watcher* without_values = nullptr;
  bool skips_views = false;
  bool has_empty = false;
  c10::SmallVector<std::pair<Watcher*, Use>, 4> uses;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      Watcher* watcher = watcher_of(tensor);
      // Kernels also pass empty tensors of one dimension, for operands that they do not need.
      has_empty = has_empty || (tensor.sym_numel().maybe_as_int() == 0 && tensor.dim() > 1);
      if (watcher == nullptr) return;
      if (!watcher->has_values()) without_values = watcher;
      skips_views = skips_views || !watcher->sees_views();
      uses.emplace_back(watcher, Use{tensor, may_write(op, i), op.operator_name().name});
    });
  }
  if (!uses.empty() && needs_no_values(op)) {
    uses.clear();
  } else if (skips_views) {
    if (is_view(op, arguments)) {
      for (const auto& [watcher, use] : uses) watcher->before_view();
      return run();
    }
    if (without_values != nullptr && without_values->answer(op, *stack)) return;
  }
  if (const auto prepare = before_foreign_operator.load();
      prepare && !op.operator_name().name.starts_with("aten::"))
    prepare();
  // The operators that this one is made of have the same operands, so they need no second look.
  const c10::impl::ExcludeDispatchKeyGuard once(kHookKey);
  c10::SmallVector<std::shared_ptr<void>> leases;
  for (auto& [watcher, use] : uses) {
    use.beside_empty = has_empty;
    leases.push_back(watcher->before_use(use));
  }
  if (const CallContext* context = CallContext::current(); context && context->inspector) {
    context->inspector->inspect(op, arguments, run);
  } else {
    run();
  }
}

void hook(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  try {
    watch_operator(op, keys, stack);
  } catch (const Error&) {
    if (const auto rethrow = error_translator.load()) rethrow();
    throw;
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
  // A forked loader's worker must not inherit the lock from a thread that it does not have.
  ::pthread_atfork([] { repointing.lock(); }, [] { repointing.unlock(); }, [] { repointing.unlock(); });
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&hook>());
}

Watcher* watcher_in(c10::StorageImpl& storage) {
  const std::scoped_lock lock(repointing);
  const auto* watched = internals::memory_of(storage).cast_context<Watched>(&delete_watched);
  return watched != nullptr ? watched->watcher.get() : nullptr;
}

Watcher* watcher_of(const at::Tensor& tensor) {
  if (!tensor.has_storage() || tensor.key_set().has(c10::DispatchKey::Python)) return nullptr;
  return watcher_in(*tensor.storage().unsafeGetStorageImpl());
}

at::Tensor addressable(const at::Tensor& tensor) {
  const Watcher* watcher = watcher_of(tensor);
  return watcher == nullptr || watcher->has_values() ? tensor : tensor.detach().clone();
}

void watch_pointers(c10::StorageImpl& storage) {
  internals::on_next_pointer(storage, [](c10::StorageImpl* pointed_to) {
    if (Watcher* watcher = watcher_in(*pointed_to)) watcher->before_pointer();
  });
}

c10::DataPtr watched_memory(const View& view, std::shared_ptr<Watcher> watcher, c10::Device device) {
  return {view.data, new Watched{view.storage, std::move(watcher)}, &delete_watched,
          view.defined() ? view.device() : device};
}

c10::Storage watched_storage(const View& view, std::shared_ptr<Watcher> watcher) {
  // Resizable like any tensor's storage, which deepcopy and set_ rely on.
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(view.bytes()),
          watched_memory(view, std::move(watcher)), view.storage.allocator(), true};
}

void repoint_watched(c10::StorageImpl& storage, c10::DataPtr memory) {
  const std::scoped_lock lock(repointing);
  // Unlike the storage's own setters, this leaves a watch for writes in place. The old memory goes on return.
  std::swap(internals::memory_of(storage), memory);
}

void set_error_translator(void (*rethrow)()) { error_translator = rethrow; }

void set_before_foreign_operator(void (*prepare)()) { before_foreign_operator = prepare; }

void set_watched(const at::Tensor& tensor, bool watched) {
  c10::DispatchKeySet& keys = internals::keys_of(tensor);
  keys = watched ? keys.add(kHookKey) : keys.remove(kHookKey);
}

const CallContext* CallContext::current() {
  return dynamic_cast<const CallContext*>(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PRODUCER_INFO));
}

Intercept::Intercept(bool every_operator, Inspector* inspector, std::optional<BackwardCall> backward)
    : context_(c10::DebugInfoKind::PRODUCER_INFO, nested_context(inspector, backward)) {
  if (every_operator) key_.emplace(kHookKey);
}

}  // namespace shardline

#include "engine/internals/torch_internals.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <unordered_set>

namespace at::autocast {
// Their header brings in every operator.
TORCH_API void clear_cache();
TORCH_API bool is_autocast_enabled(at::DeviceType device_type);
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
}  // namespace at::autocast

namespace shardline::internals {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;

/// TensorImpl lets only its subclasses change its keys.
struct KeyAccess : c10::TensorImpl {
  static c10::DispatchKeySet& keys(c10::TensorImpl& tensor) { return tensor.*&KeyAccess::key_set_; }
};

/// StorageImpl::throw_on_immutable_data_ptr_ is private, and torch 2.11 has no call that clears it.
/// An explicit instantiation may name a private member.
bool& refuses_pointers(c10::StorageImpl& storage);
template <bool c10::StorageImpl::* Member>
struct RefusalAccess {
  friend bool& refuses_pointers(c10::StorageImpl& storage) { return storage.*Member; }
};
template struct RefusalAccess<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

template <class Storage>
constexpr bool kHasCallback = requires(Storage storage) { storage.has_materializer(); };

const at::Tensor* leaf_of(autograd::Node* node) {
  // Only accumulators have this number, and it is cheaper to test than the type.
  const auto* accumulator =
      node->sequence_nr() == UINT64_MAX ? dynamic_cast<autograd::AccumulateGrad*>(node) : nullptr;
  return accumulator != nullptr ? &accumulator->variable : nullptr;
}

struct BeforeHook final : autograd::FunctionPreHook {
  explicit BeforeHook(AccumulatorHooks* hooks) : hooks(hooks) {}
  variable_list operator()(const variable_list& gradients) override {
    hooks->before();
    return gradients;
  }
  AccumulatorHooks* hooks;
};

struct AfterHook final : autograd::FunctionPostHook {
  explicit AfterHook(AccumulatorHooks* hooks) : hooks(hooks) {}
  variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
    hooks->after();
    return outputs;
  }
  AccumulatorHooks* hooks;
};

/// Null for a hook that is not ours.
template <class Ours>
AccumulatorHooks* hooks_in(const auto& hook) {
  const auto* ours = dynamic_cast<const Ours*>(hook.get());
  return ours != nullptr ? ours->hooks : nullptr;
}

}  // namespace

c10::DispatchKeySet& keys_of(const at::Tensor& tensor) {
  return KeyAccess::keys(*tensor.unsafeGetTensorImpl());
}

at::Tensor make_tensor(c10::Storage storage, c10::ScalarType type) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(type, c10::kStrided, storage.device()));
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(type));
}

void replace_data(const at::Tensor& tensor, const at::Tensor& data) {
  tensor.unsafeGetTensorImpl()->shallow_copy_from(data.getIntrusivePtr());
}

at::Tensor alias_of(const at::Tensor& tensor) {
  const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks);
  return tensor.tensor_data();
}

std::function<void()> set_aside(const at::Tensor& leaf) {
  // The accumulator holds the hooks, and `p.data = x` drops it if the device differs.
  auto restore = [leaf, data = alias_of(leaf), gradient = std::exchange(leaf.mutable_grad(), {}),
                  accumulator = autograd::impl::materialize_autograd_meta(leaf)->grad_accumulator_] {
    replace_data(leaf, data);
    leaf.unsafeGetTensorImpl()->set_version_counter(data.unsafeGetTensorImpl()->version_counter());
    leaf.mutable_grad() = gradient;
    autograd::impl::materialize_autograd_meta(leaf)->grad_accumulator_ = accumulator;
  };
  leaf.unsafeGetTensorImpl()->set_version_counter(c10::VariableVersion(0));
  return restore;
}

std::int64_t version_of(const at::Tensor& tensor) { return tensor.is_inference() ? 0 : tensor._version(); }
void bump_version(const at::Tensor& tensor) { autograd::impl::bump_version(tensor); }
bool is_lazy_zero(const at::Tensor& tensor) { return tensor._is_zerotensor(); }
void clear_autocast_cache() { at::autocast::clear_cache(); }
std::optional<c10::ScalarType> autocast_dtype(c10::DeviceType device) {
  if (!at::autocast::is_autocast_enabled(device)) return std::nullopt;
  return at::autocast::get_autocast_dtype(device);
}
bool in_dispatch_mode() { return c10::impl::TorchDispatchModeTLS::any_modes_set(); }

bool is_in_forward(const at::Tensor& tensor) {
  const c10::AutogradState& modes = c10::AutogradState::get_tls_state();
  if (modes.get_grad_mode()) return tensor.requires_grad();
  // Unlike no_grad(), a Function's forward also turns forward-mode differentiation off.
  return !modes.get_fw_grad_mode() && !modes.get_inference_mode() && current_graph() < 0;
}

bool is_capturing(c10::Device device) {
  const auto ask = [](const auto& stream) {
    if constexpr (requires { stream.is_capturing(); }) return stream.is_capturing();
    return false;
  };
  return device.is_cuda() && ask(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

bool is_held_by_python(const c10::Storage& storage) {
  return [](const auto& slot) {
    if constexpr (requires { slot.has_unique_reference(); }) {
      if (slot.has_unique_reference()) return false;  // the storage's own
    }
    return slot.load_pyobj() != nullptr;
  }(*storage.unsafeGetStorageImpl()->pyobj_slot());
}

std::size_t holders_of(const c10::Storage& storage) {
  return storage.use_count() -
         (storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr ? 1 : 0);
}
c10::DataPtr& memory_of(c10::StorageImpl& storage) { return storage._mutable_data_ptr_no_checks(); }

void refuse_pointers(c10::StorageImpl& storage, const char* message) {
  if (message != nullptr) return storage.release_data_and_set_meta_custom_data_ptr_error_msg_(message);
  [](auto& any) {
    if constexpr (requires { any.clear_data_ptr_access_error_msg_(); })
      any.clear_data_ptr_access_error_msg_();
    refuses_pointers(any) = false;
  }(storage);
}

bool sees_pointers() { return kHasCallback<c10::StorageImpl>; }

void on_next_pointer(c10::StorageImpl& storage, void (*callback)(c10::StorageImpl*)) {
  [&]<class Storage>(Storage& any) {
    if constexpr (kHasCallback<Storage>) {
      if (!any.has_materializer()) any.set_materializer(callback);
    }
  }(storage);
}

bool pointer_taken(const c10::StorageImpl& storage) {
  return []<class Storage>(const Storage& any) {
    if constexpr (kHasCallback<Storage>) return !any.has_materializer();
    return false;
  }(storage);
}

int current_graph() { return autograd::get_current_graph_task_id(); }

std::vector<at::Tensor> leaves_of_current_graph() {
  std::vector<at::Tensor> leaves;
  for (autograd::Node* node : *autograd::get_current_graph_task_nodes_in_graph()) {
    if (const at::Tensor* leaf = leaf_of(node)) leaves.push_back(*leaf);
  }
  return leaves;
}

bool graph_accumulates() {
  const auto* wanted = autograd::get_current_graph_task_exec_info();
  return wanted != nullptr && wanted->empty();
}

void after_current_graph(std::function<void()> callback) {
  autograd::Engine::get_default_engine().queue_callback(std::move(callback));
}

bool after_enclosing_node(const std::function<void()>& callback) {
  const auto outer = autograd::get_current_node();
  if (!outer) return false;
  outer->add_post_hook(std::make_unique<autograd::utils::LambdaPostHook>(
      [callback](const variable_list& outputs, const variable_list& /*inputs*/) {
        callback();
        return outputs;
      }));
  return true;
}

std::vector<at::Tensor> leaves_under(const at::Tensor& tensor) {
  if (tensor.is_leaf()) return {tensor};
  std::vector<at::Tensor> leaves;
  std::vector<autograd::Node*> open{tensor.grad_fn().get()};
  std::unordered_set<autograd::Node*> seen;
  while (!open.empty()) {
    autograd::Node* node = open.back();
    open.pop_back();
    if (const at::Tensor* leaf = leaf_of(node)) leaves.push_back(*leaf);
    for (const autograd::Edge& edge : node->next_edges()) {
      if (edge.function && seen.insert(edge.function.get()).second) open.push_back(edge.function.get());
    }
  }
  return leaves;
}

/// The tensor holds its node weakly, so without this the hooks would go with each graph.
struct AccumulatorHooks::Node {
  decltype(autograd::impl::grad_accumulator(at::Tensor())) held;
};

AccumulatorHooks::AccumulatorHooks(const at::Tensor& leaf, bool owner) : node_(std::make_unique<Node>()) {
  // A frozen tensor has no node, but finds this one again when it thaws.
  const bool trainable = leaf.requires_grad();
  leaf.set_requires_grad(true);
  node_->held = autograd::impl::grad_accumulator(leaf);
  leaf.set_requires_grad(trainable);
  node_->held->add_pre_hook(std::make_unique<BeforeHook>(this));
  if (owner) node_->held->add_post_hook(std::make_unique<AfterHook>(this));
}

AccumulatorHooks::~AccumulatorHooks() {
  autograd::Node& node = *node_->held;
  std::erase_if(node.pre_hooks(), [&](const auto& hook) { return hooks_in<BeforeHook>(hook) == this; });
  std::erase_if(node.post_hooks(), [&](const auto& hook) { return hooks_in<AfterHook>(hook) == this; });
}

AccumulatorHooks* AccumulatorHooks::owner_of(const at::Tensor& leaf) {
  const auto node = autograd::impl::try_get_grad_accumulator(leaf);
  if (!node) return nullptr;
  for (const auto& hook : node->post_hooks()) {
    if (AccumulatorHooks* hooks = hooks_in<AfterHook>(hook)) return hooks;
  }
  return nullptr;
}

bool AccumulatorHooks::observed() const {
  autograd::Node& node = *node_->held;
  return std::ranges::any_of(node.pre_hooks(),
                             [](const auto& hook) { return !hooks_in<BeforeHook>(hook); }) ||
         node.post_hooks().size() > 1 || !node.tensor_pre_hooks().empty() || observed_after_accumulation();
}

bool AccumulatorHooks::observed_after_accumulation() const {
  return node_->held->tensor_post_acc_grad_hooks() != nullptr;
}

}  // namespace shardline::internals

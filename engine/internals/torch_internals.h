// Every use of a name that torch keeps private, or changes between releases. engine/torch_check.cpp tests
// what we assume of them.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace shardline::internals {

// Tensors.

/// LibTorch reserves this key for an out-of-tree feature, and ranks it above autograd.
constexpr c10::DispatchKey kHookKey = c10::DispatchKey::DeferredInit;
c10::DispatchKeySet& keys_of(const at::Tensor& tensor);
/// Without the dispatcher, and without sizes.
at::Tensor make_tensor(c10::Storage storage, c10::ScalarType type);
/// Tensor::set_data() without its check that the two are of one kind.
void replace_data(const at::Tensor& tensor, const at::Tensor& data);
/// Another tensor on the same memory, with the same version counter. No dispatch mode sees it made.
at::Tensor alias_of(const at::Tensor& tensor);
/// Gives a leaf a new version counter and no gradient. The result restores those, its data and its hooks.
std::function<void()> set_aside(const at::Tensor& leaf);
/// Counts writes in place, but not those through `.data`. Zero for an inference tensor.
std::int64_t version_of(const at::Tensor& tensor);
void bump_version(const at::Tensor& tensor);
/// Autograd's zeros without memory.
bool is_lazy_zero(const at::Tensor& tensor);
void clear_autocast_cache();
/// Nothing while autocast is off.
std::optional<c10::ScalarType> autocast_dtype(c10::DeviceType device);
/// Whether the thread is under a TorchDispatchMode, as in tracing.
bool in_dispatch_mode();
/// Whether an operator on `tensor` now belongs to a forward: autograd records it, or the Function around it.
bool is_in_forward(const at::Tensor& tensor);
/// Whether the device's current stream is recorded in a graph. False where torch cannot tell.
bool is_capturing(c10::Device device);

// Storages.

/// The storage's memory, with none of the checks and callbacks of asking for a pointer.
c10::DataPtr& memory_of(c10::StorageImpl& storage);
/// Its use count, less Python's object for it, which lives as long as the storage does.
std::size_t holders_of(const c10::Storage& storage);
/// Whether the program holds Python's object for the storage.
bool is_held_by_python(const c10::Storage& storage);
/// Makes every request for a pointer into `storage` throw `message`, or none if that is null.
void refuse_pointers(c10::StorageImpl& storage, const char* message);
/// Whether the next two work. Older versions of torch have no such callback.
bool sees_pointers();
/// Runs `callback` once, when a mutable pointer to the storage is next taken.
void on_next_pointer(c10::StorageImpl& storage, void (*callback)(c10::StorageImpl*));
/// Whether that has happened. False where torch cannot tell.
bool pointer_taken(const c10::StorageImpl& storage);

// The graph that autograd is running on this thread.

/// Negative if there is none.
int current_graph();
std::vector<at::Tensor> leaves_of_current_graph();
/// False in autograd::grad(), which returns gradients instead of accumulating them.
bool graph_accumulates();
/// A graph that throws destroys `callback` without running it.
void after_current_graph(std::function<void()> callback);
/// For a graph that runs inside a node of another. False, and nothing is done, for the outermost.
bool after_enclosing_node(const std::function<void()>& callback);

// Leaves.

std::vector<at::Tensor> leaves_under(const at::Tensor& tensor);

/// Hooks around the node that accumulates one leaf's gradient. They are hooks of the node, since the tensor
/// has room for only one, which may be the user's.
class AccumulatorHooks {
 public:
  /// Only an `owner` gets after(). A leaf has one at most.
  AccumulatorHooks(const at::Tensor& leaf, bool owner);
  AccumulatorHooks(const AccumulatorHooks&) = delete;
  AccumulatorHooks& operator=(const AccumulatorHooks&) = delete;
  virtual ~AccumulatorHooks();

  /// Null if the leaf has none.
  static AccumulatorHooks* owner_of(const at::Tensor& leaf);
  virtual void before() = 0;
  virtual void after() = 0;

  /// Whether anyone else wants to see the gradient.
  [[nodiscard]] bool observed() const;
  /// Whether the user has a hook that runs after the gradient is accumulated.
  [[nodiscard]] bool observed_after_accumulation() const;

 private:
  struct Node;
  std::unique_ptr<Node> node_;
};

}  // namespace shardline::internals

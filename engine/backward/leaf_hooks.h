// The leaves of autograd's graphs, and which engine trains each. That is stored on the leaf's own node.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace shardline {

class BackwardTracker;

struct Owner {
  BackwardTracker* tracker;
  int parameter;
};

std::optional<Owner> owner_of(const at::Tensor& tensor);

/// Of the graph that autograd is running on this thread.
std::vector<at::Tensor> leaves_of_current_graph();
std::vector<at::Tensor> leaves_under(const at::Tensor& tensor);

/// An engine's hooks around the node that accumulates one leaf's gradient. They are hooks of the
/// node, since the tensor has room for only one, which may be the user's.
class LeafHooks {
 public:
  /// Without a `parameter`, they only tell the engine that a backward is running.
  LeafHooks(const at::Tensor& leaf, BackwardTracker& tracker, std::optional<int> parameter);
  LeafHooks(const LeafHooks&) = delete;
  LeafHooks& operator=(const LeafHooks&) = delete;
  ~LeafHooks();

  /// Whether anyone else wants to see the gradient.
  [[nodiscard]] bool observed() const;
  /// Whether the user has a hook that runs after the gradient is accumulated.
  [[nodiscard]] bool observed_after_accumulation() const;

 private:
  struct Attached;
  std::unique_ptr<Attached> attached_;
};

}  // namespace shardline

// Which engine trains a tensor. The answer hangs on the tensor's own autograd node.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace shardline {

class Passes;

struct Owner {
  Passes* passes;
  int parameter;
};

std::optional<Owner> owner_of(const at::Tensor& tensor);

/// An engine's hooks around the node that accumulates one leaf's gradient. They are hooks of the
/// node, since the tensor has room for only one, which may be the user's.
class LeafHooks {
 public:
  /// Without a `parameter`, they only tell the engine that a backward is running.
  LeafHooks(const at::Tensor& leaf, Passes& passes, std::optional<int> parameter);
  LeafHooks(const LeafHooks&) = delete;
  LeafHooks& operator=(const LeafHooks&) = delete;
  ~LeafHooks();

  /// Whether anyone else wants to see the gradient.
  [[nodiscard]] bool observed() const;

 private:
  struct Attached;
  std::unique_ptr<Attached> attached_;
};

}  // namespace shardline

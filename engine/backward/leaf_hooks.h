// Which engine trains a leaf of autograd's graphs. That is stored on the leaf's own node.
#pragma once

#include <optional>

#include "engine/internals/torch_internals.h"

namespace shardline {

class BackwardTracker;

struct Owner {
  BackwardTracker* tracker;
  int parameter;
};

std::optional<Owner> owner_of(const at::Tensor& tensor);

}  // namespace shardline

#pragma once

#include <ATen/core/Tensor.h>

#include <map>

namespace shardline {

/// A value of the user's as JSON, with the tensors that it refers to by name.
struct Payload {
  std::string json = "null";
  std::map<std::string, at::Tensor> tensors{};
};

/// What modules' get_extra_state() returned, by their keys in the state dict. A state that is just
/// a tensor has no JSON, and its tensor has the empty name.
using ModuleStates = std::map<std::string, Payload>;

}  // namespace shardline

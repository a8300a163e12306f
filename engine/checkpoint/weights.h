// A model's weights alone, between models, checkpoints and ordinary .safetensors files.
#pragma once

#include "engine/checkpoint/safetensors.h"
#include "engine/model/sources.h"

namespace shardline {

/// A tensor that is read only when it is needed.
struct Weight {
  c10::ScalarType dtype;
  std::vector<std::int64_t> shape;
  std::function<at::Tensor()> read;
};
using Weights = std::map<std::string, Weight>;

Weights weights_of(const Registry& registry);
/// From a checkpoint folder, whose weights are verified first, or from a .safetensors file.
Weights weights_in(const std::filesystem::path& source);

/// A tied weight is written under each of its names, which is what a strict load_state_dict expects.
void write_weights(const Weights& weights, const std::filesystem::path& file);
/// Throws CheckpointError, having changed nothing, unless all names and shapes fit.
void read_weights(const Registry& registry, const std::filesystem::path& source);

/// Produces the elements of `get()` as they would lie in `order`, holding it only while it is written.
Producer producer_of(std::function<at::Tensor()> get, std::vector<std::int64_t> order);
void require_storable(const std::string& name, const at::Tensor& tensor);

using Shapes = std::map<std::string, std::vector<std::int64_t>>;
void require_same_shapes(const Shapes& model, const Shapes& stored, const std::filesystem::path& source);

/// Turns what `work` throws into "CheckpointError<where>: ...".
void as_checkpoint_error(std::string_view where, const std::function<void()>& work);

}  // namespace shardline

#pragma once

#include "engine/model/initial_values.h"

namespace shardline {

/// Readers for the model's tensors that `options.weights` holds. Warns of names that do not match, and throws
/// CheckpointError if none does, or if a shape differs.
InitialValues::Readers initial_weights(ModelSource& model, const Options& options);

}  // namespace shardline

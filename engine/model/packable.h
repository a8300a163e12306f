#pragma once

#include <unordered_map>

#include "engine/model/sources.h"
#include "engine/plan/options.h"

namespace shardline {

/// The frozen parameters that `options.quantize` covers, by their TensorImpl. The choice does not depend on
/// the precision or the stage. Throws std::invalid_argument for a path in `unquantized` that names nothing.
std::unordered_map<const void*, Packing> packable_weights(const Registry& registry, ModelSource& model,
                                                          const Options& options);

/// The names under `path`. If there are none, those that have it as a part, as "q_proj" is of
/// "0.q_proj.weight".
std::vector<std::string> names_matching(const std::vector<std::string>& names, const std::string& path);

/// Whether a tensor of this name and shape is worth packing, and loses little by it.
bool suits_packing(const std::string& name, c10::IntArrayRef sizes);

}  // namespace shardline

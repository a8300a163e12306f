// Between a model in memory and the weights in files.
#pragma once

#include "engine/checkpoint/state_dict.h"
#include "engine/model/sources.h"

namespace shardline {

/// What the model's state_dict() would hold.
StateDict state_dict_of(const Registry& registry, const ModuleStates& module_states = {});

struct WeightsRequest {
  bool strict = true;
  /// Gives what the source holds, under the model's names, in place of read_state_dict().
  std::function<StateDict()> open{};
  std::vector<std::string> module_state_keys{};
};

struct LoadedWeights {
  std::vector<std::string> missing_keys;
  std::vector<std::string> unexpected_keys;
  ModuleStates module_states;
};

/// Throws CheckpointError, having changed nothing, unless the shapes fit, and if strict the names
/// too. A module's extra state may always be missing, since the first release did not store it.
LoadedWeights read_weights(const Registry& registry, const std::filesystem::path& source,
                           const WeightsRequest& request = {});

/// The checks of read_weights() alone.
LoadedWeights match_weights(StateDict& state, const std::vector<NamedTensor>& targets,
                            const std::filesystem::path& source, const WeightsRequest& request);
std::vector<NamedTensor> persistent_tensors(const Registry& registry);

void require_storable(const std::string& name, const at::Tensor& tensor);

using Shapes = std::map<std::string, std::vector<std::int64_t>>;
/// Throws a FileError that lists the first differences, and ends with `fix`.
void require_same_shapes(const Shapes& model, const Shapes& stored, const std::filesystem::path& source,
                         std::string_view fix = "Build the model as it was when saved.");

/// A frozen weight gets a digest in its own dtype, and if that is wide, in both 16-bit ones for a resume in
/// them.
std::vector<c10::ScalarType> digest_dtypes(c10::ScalarType own);
std::uint32_t digest_as(c10::ScalarType dtype, const at::Tensor& tensor);
/// Whether `tensor` is the weight that had `saved_dtype` and these digests, or that weight rounded.
bool matches(const at::Tensor& tensor, c10::ScalarType saved_dtype, const Digests& digests);
/// The same, or whether it is the weight that the run rounded.
bool is_base_of(const at::Tensor& tensor, const LazyTensor& left_out);
FileError other_frozen_weight(const std::filesystem::path& source, const std::string& name,
                              const at::Tensor& tensor, c10::ScalarType saved_dtype);

/// Turns what `work` throws into "CheckpointError<where>: ...", with the original nested in it.
void as_checkpoint_error(std::string_view where, const std::function<void()>& work);

}  // namespace shardline

#include "engine/checkpoint/initial_weights.h"

#include <unordered_map>

#include "engine/checkpoint/background.h"
#include "engine/checkpoint/weights.h"
#include "engine/util/paths.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

std::string first_of(const std::vector<std::string>& names) {
  return printable(names.front()) + (names.size() > 1 ? text(" and {} more", names.size() - 1) : "");
}

InitialValues::Readers readers_for(ModelSource& model, const Options& options) {
  const std::filesystem::path source = source_path(options.weights);
  StateDict state = read_state_dict(source, {.masters = true});
  const std::vector<NamedTensor> targets = persistent_tensors(model.registry(true));
  const LoadedWeights match = match_weights(
      state, targets, source,
      {.strict = false, .rename = [&](const std::string& name) { return model.name_for(name); }});
  InitialValues::Readers readers;
  for (const NamedTensor& target : targets) {
    const auto found = state.tensors.find(target.name);
    if (found == state.tensors.end() || !found->second.read) continue;
    readers[target.tensor.unsafeGetTensorImpl()] = found->second.read;
    // Wrapping leaves an ignored tensor alone, unless it is in the optimizer.
    if (is_ignored(target.name, options.ignore) && !target.tensor.is_meta()) {
      TORCH_WARN(text("{} is in ignore, so it gets no values from {} unless it is trained.", target.name,
                      source.string()));
    }
  }
  if (readers.empty()) {
    throw FileError(source, text("is of another model: it has none of this model's tensors, such as {}.",
                                 targets.front().name));
  }
  std::unordered_map<std::string, at::Tensor> by_name;
  for (const NamedTensor& target : targets) by_name[target.name] = target.tensor;
  std::vector<std::string> kept;
  std::vector<std::string> unfilled;
  for (const std::string& name : match.missing_keys) {
    const at::Tensor& tensor = by_name.at(name);
    const auto original = by_name.find(model.original_of(name));
    if (!tensor.is_meta()) {
      kept.push_back(name);
    } else if (original != by_name.end() && readers.contains(original->second.unsafeGetTensorImpl())) {
      readers[tensor.unsafeGetTensorImpl()] = readers.at(original->second.unsafeGetTensorImpl());
    } else {
      unfilled.push_back(name);
    }
  }
  if (!kept.empty()) {
    TORCH_WARN(text("{} lacks {}, so the model keeps its own.", source.string(), first_of(kept)));
  }
  if (!match.unexpected_keys.empty()) {
    const std::string advice =
        unfilled.empty() ? ""
                         : text(
                               " It lacks {}, which init would fill with new values. If these are the same "
                               "weights under other names, load the model with from_pretrained instead.",
                               first_of(unfilled));
    TORCH_WARN(text("{} has {}, which the model does not take.{}", source.string(),
                    first_of(match.unexpected_keys), advice));
  }
  return readers;
}

}  // namespace

InitialValues::Readers initial_weights(ModelSource& model, const Options& options) {
  InitialValues::Readers readers;
  if (options.weights.empty()) return readers;
  as_checkpoint_error("", [&] {
    BackgroundSave::join_all();
    readers = readers_for(model, options);
  });
  return readers;
}

}  // namespace shardline

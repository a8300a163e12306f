#include "engine/checkpoint/initial_weights.h"

#include <set>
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

/// For a frozen weight of which a checkpoint has only the digests, and an earlier source the values.
std::function<at::Tensor()> checked(std::function<at::Tensor()> read, const LazyTensor& left_out,
                                    const std::string& name, const std::filesystem::path& source) {
  return [=, read = std::move(read)] {
    at::Tensor values = read();
    if (!is_base_of(values, left_out))
      throw CheckpointError(other_frozen_weight(source, name, values, left_out.dtype).what());
    return values;
  };
}

class Filling {
 public:
  Filling(ModelSource& model, const Options& options)
      : model_(model), options_(options), targets_(persistent_tensors(model.registry(true))) {
    for (const NamedTensor& target : targets_) missing_.insert(target.name);
  }

  void add(const std::filesystem::path& typed) {
    const std::filesystem::path source = source_path(typed);
    const std::shared_ptr<StateDict> opened = model_.weights_in(typed);
    StateDict state = opened ? std::move(*opened) : read_state_dict(source, {.masters = true});
    const LoadedWeights match = match_weights(state, targets_, source, {.strict = false});
    bool gives_any = false;
    for (const NamedTensor& target : targets_) {
      const auto found = state.tensors.find(target.name);
      if (found == state.tensors.end()) continue;
      const void* key = target.tensor.unsafeGetTensorImpl();
      if (!found->second.read) {
        if (readers_.contains(key))
          readers_[key] = {checked(readers_[key].read, found->second, target.name, source)};
        continue;
      }
      readers_[key] = {found->second.read, found->second.place};
      gives_any = true;
      // Wrapping leaves an ignored tensor alone, unless it is in the optimizer.
      if (is_ignored(target.name, options_.ignore) && !target.tensor.is_meta()) {
        TORCH_WARN(text("{} is in ignore, so it gets no values from {} unless it is trained.", target.name,
                        source.string()));
      }
    }
    if (!gives_any) {
      throw FileError(source, text("is of another model: it has none of this model's tensors, such as {}.",
                                   targets_.front().name));
    }
    const std::set<std::string> lacked(match.missing_keys.begin(), match.missing_keys.end());
    std::erase_if(missing_, [&](const std::string& name) { return !lacked.contains(name); });
    sources_.push_back(source.string());
    if (!match.unexpected_keys.empty()) {
      TORCH_WARN(text("{} has {}, which the model does not take.", source.string(),
                      first_of(match.unexpected_keys)));
    }
  }

  InitialValues::Readers finish() {
    std::unordered_map<std::string, const void*> keys;
    for (const NamedTensor& target : targets_) keys[target.name] = target.tensor.unsafeGetTensorImpl();
    std::vector<std::string> kept;
    for (const NamedTensor& target : targets_) {
      if (!missing_.contains(target.name)) continue;
      if (!target.tensor.is_meta()) {
        kept.push_back(target.name);
      } else if (const void* original = keys[model_.original_of(target.name)]; readers_.contains(original)) {
        readers_[keys[target.name]] = readers_.at(original);
      }
    }
    if (!kept.empty()) {
      TORCH_WARN(
          text("{} lacks {}, so the model keeps its own.", joined(sources_, " with "), first_of(kept)));
    }
    return std::move(readers_);
  }

 private:
  ModelSource& model_;
  const Options& options_;
  std::vector<NamedTensor> targets_;
  std::set<std::string> missing_;  ///< From all sources so far.
  std::vector<std::string> sources_;
  InitialValues::Readers readers_;
};

}  // namespace

InitialValues::Readers initial_weights(ModelSource& model, const Options& options) {
  InitialValues::Readers readers;
  if (options.weights.empty()) return readers;
  as_checkpoint_error("", [&] {
    BackgroundSave::join_all();
    Filling filling(model, options);
    filling.add(options.weights);
    for (const std::filesystem::path& source : options.more_weights) filling.add(source);
    readers = filling.finish();
  });
  return readers;
}

}  // namespace shardline

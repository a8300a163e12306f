// A load reads twice: once to verify all that this rank needs, and once all ranks have, to apply it.
#include <c10/util/ScopeExit.h>

#include <ranges>

#include "engine/checkpoint/background.h"
#include "engine/checkpoint/checkpoint.h"
#include "engine/checkpoint/json.h"
#include "engine/checkpoint/stored.h"
#include "engine/checkpoint/weights.h"
#include "engine/device/view.h"
#include "engine/util/failure.h"
#include "engine/util/paths.h"
#include "engine/util/progress_line.h"
#include "engine/util/text.h"
#include "engine/weights/packed_weight.h"
#include "kernels/math.h"

namespace shardline {
namespace {

namespace fs = std::filesystem;
using Entry = TrainingState::Entry;

constexpr std::string_view kOptimizerFix =
    "Build the optimizer as the saved run did, or take the weights alone with load_weights.";

StateLayout layout_of(const SavedTensor& saved) {
  StateLayout layout{saved.steps, saved.values, {}};
  for (const auto& [name, slot] : saved.slots) layout.slots[name] = {slot.shape, slot.dim_order, slot.dtype};
  return layout;
}

/// Such as "AdamW with 2 groups".
std::string summary_of(const std::vector<SavedOptimizer>& optimizers) {
  std::vector<std::string> parts;
  for (const auto& [name, groups] : optimizers) {
    parts.push_back(text("{} with {} groups", shortened(name), json::parse(groups).size()));
  }
  return joined(parts, " and ");
}

class Loader {
 public:
  Loader(const TrainingState& state, fs::path folder, StoredCheckpoint& stored)
      : state_(state),
        folder_(std::move(folder)),
        stored_(stored),
        manifest_(stored.manifest()),
        entries_(state.entries()) {}

  /// Returns what the checkpoint holds for the user's program.
  UserState verify(const std::vector<std::string>& module_state_keys) {
    match_quantisation();
    match_model(module_state_keys);
    match_optimizers();
    match_local();
    for (const Entry& entry : entries_) verify(entry);
    verify_random_states();
    UserState user{stored_.read_payload(manifest_.extra)};
    for (const auto& [key, saved] : manifest_.module_states)
      user.module_states[key] = stored_.read_payload(saved);
    return user;
  }

  void apply() {
    for (std::size_t k = 0; k < state_.optimizers.size(); ++k) {
      state_.optimizers[k].source().set_settings(manifest_.optimizers[k].groups, false);
    }
    for (const Entry& entry : entries_) {
      const SavedTensor& tensor = saved(entry);
      if (tensor.trained) state_.trained.insert(entry.tensor);
      if (entry.parameter) {
        fill_parameter(*entry.parameter, tensor);
      } else if (tensor.weight) {
        fill_whole(entry.tensor, tensor);
        if (!entry.saved.is_buffer && !is_ignored(entry.name, state_.options.ignore))
          state_.wrote_frozen(static_cast<std::int64_t>(entry.tensor.nbytes()));
      }
    }
    const bool scaled = state_.options.precision == Precision::fp16;
    const bool keeps_scale = scaled && manifest_.precision == name_of(Precision::fp16);
    const double first_scale = scaled ? kernels::kInitialLossScale : 1;
    state_.control.set({.loss_scale = keeps_scale ? manifest_.loss_scale : first_scale,
                        .good_steps = keeps_scale ? manifest_.good_steps : 0,
                        .applied_steps = manifest_.applied_steps});
    if (!random_.empty()) state_.set_random_states(random_);
  }

 private:
  [[nodiscard]] const SavedTensor& saved(const Entry& entry) const {
    return manifest_.tensors.at(entry.name);
  }

  void match_quantisation() {
    if (manifest_.quantize != state_.options.quantize) {
      const auto option = [](Quantize format) {
        return format == Quantize::none ? std::string("no quantize")
                                        : text("quantize=\"{}\"", name_of(format));
      };
      throw FileError(folder_, text("was saved with {}, and this engine has {}, so its frozen weights "
                                    "differ. Resume with the saved "
                                    "setting, or start a new run from these weights, with weights=.",
                                    option(manifest_.quantize), option(state_.options.quantize)));
    }
    // Version 0.1 saved a weight of bitsandbytes' without its scales.
    for (const std::string& name : state_.model.quantised_parts()) {
      if (manifest_.tensors.contains(name) ||
          std::erase_if(entries_, [&](const Entry& entry) { return entry.name == name; }) == 0)
        continue;
      TORCH_WARN_ONCE(text("{} lacks {} and its like, so the model keeps its own.", folder_.string(), name));
    }
  }

  void match_model(const std::vector<std::string>& module_state_keys) const {
    Shapes ours;
    Shapes theirs;
    for (const Entry& entry : entries_) ours[entry.name] = entry.saved.shape;
    for (const auto& [name, tensor] : manifest_.tensors) theirs[name] = tensor.shape;
    for (const std::string& key : std::views::keys(manifest_.module_states)) {
      if (std::ranges::find(module_state_keys, key) == module_state_keys.end()) theirs[key] = {};
    }
    require_same_shapes(ours, theirs, folder_);
    match_ties();
  }

  void match_ties() const {
    std::unordered_map<std::string, std::string> first_names;
    for (const auto& [first, tensor] : manifest_.tensors) {
      for (const std::string& name : tensor.names) first_names[name] = first;
    }
    for (const Entry& entry : entries_) {
      for (const std::string& name : entry.saved.names) {
        const auto there = first_names.find(name);
        if (there == first_names.end() || there->second == entry.name) continue;
        throw FileError(folder_,
                        text("has {} tied to {}, and this model ties it to {}. Build the model as it "
                             "was when saved.",
                             name, shortened(there->second), entry.name));
      }
    }
  }

  void match_optimizers() const {
    const std::string ours = summary_of(state_.saved_optimizers());
    if (const std::string theirs = summary_of(manifest_.optimizers); ours != theirs) {
      throw FileError(folder_,
                      text("was saved by {}, and this engine has {}. {}", theirs, ours, kOptimizerFix));
    }
    for (const Entry& entry : entries_) {
      const SavedTensor& there = saved(entry);
      const SavedTensor& here = entry.saved;
      if (there.group < 0 || here.group < 0 ||
          (there.group == here.group && there.optimizer == here.optimizer))
        continue;
      const auto place = [&](const SavedTensor& tensor) {
        return text("group {}{}", tensor.group,
                    manifest_.optimizers.size() > 1 ? text(" of optimizer {}", tensor.optimizer) : "");
      };
      throw FileError(folder_, text("has {} in the optimizer's {}, and this engine in {}. {}", entry.name,
                                    place(there), place(here), kOptimizerFix));
    }
    for (std::size_t k = 0; k < state_.optimizers.size(); ++k) {
      state_.optimizers[k].source().set_settings(manifest_.optimizers[k].groups, true);
    }
  }

  void match_local() {
    const Team& team = state_.team();
    for (const Entry& entry : entries_) {
      if (!saved(entry).local) continue;
      if (std::ssize(manifest_.files) != team.size()) {
        throw FileError(folder_,
                        text("has {0} as rank_local, with a copy for each of {1} ranks, and this job has "
                             "{2}. Resume on {1} ranks, or take rank 0's weights alone with load_weights.",
                             entry.name, manifest_.files.size(), team.size()));
      }
      if (!entry.saved.local && team.size() > 1) {
        throw FileError(folder_, text("has each rank's own {}. List it in rank_local, as the saved run did.",
                                      entry.name));
      }
    }
    stored_.take_local_from(team.rank());
  }

  void verify(const Entry& entry) {
    const SavedTensor& tensor = saved(entry);
    const bool owns = entry.owner == state_.team().rank();
    if (!tensor.weight && owns && !matches(entry.tensor, tensor.dtype, tensor.digests)) {
      throw other_frozen_weight(folder_, entry.name, entry.tensor, tensor.dtype);
    }
    if (!entry.parameter) {
      if (!tensor.slots.empty() && PackedWeight::of(entry.tensor) != nullptr &&
          state_.is_optimized(entry.tensor)) {
        throw FileError(folder_, text("has optimizer state for {}, which is frozen and packed here. Set its "
                                      "requires_grad before the load.",
                                      entry.name));
      }
      if (tensor.weight) stored_.verify(*tensor.weight);
      return;
    }
    state_.optimizer_of(*entry.parameter).check_state(*entry.parameter, layout_of(tensor));
    // Which runs of a slot this rank gets is settled only when the state is reset. They are usually
    // those of the weight, and in any case some rank verifies each.
    const ShardedTensor master = state_.masters.values(*entry.parameter);
    const auto verify_share = [&](const SavedArray& array) {
      if (array.shape != master.layout.sizes) {
        if (owns) stored_.verify(array);
        return;
      }
      for (const Run& run : master.runs) stored_.verify(array, run.begin, run.begin + run.count);
    };
    if (tensor.weight) tensor.packing ? stored_.verify(*tensor.weight) : verify_share(*tensor.weight);
    for (const SavedArray& slot : std::views::values(tensor.slots)) verify_share(slot);
  }

  /// Each file is checked by some rank, also where fewer load than saved. Ranks beyond the saved
  /// ones keep their own random state, since a copy would give two ranks the same dropout.
  void verify_random_states() {
    const Team& team = state_.team();
    for (int file = team.rank(); file < std::ssize(manifest_.files); file += team.size()) {
      std::vector<at::Tensor> states = stored_.random_states(file);
      if (file == team.rank()) random_ = std::move(states);
    }
    if (random_.empty()) return;
    if (manifest_.device != c10::DeviceTypeName(state_.job.device.type(), true))
      random_[1] = random_[1].narrow(0, 0, 0);
    // Shows that the generators take the saved states, and leaves the present ones in place.
    const std::vector<at::Tensor> present = state_.random_states();
    const auto restore = c10::make_scope_exit([&] { state_.set_random_states(present); });
    state_.set_random_states(random_);
  }

  void fill_parameter(int p, const SavedTensor& tensor) {
    UpdateRule& rule = state_.optimizer_of(p).rule();
    rule.reset(p, layout_of(tensor));
    for (const auto& [name, slot] : tensor.slots) fill(rule.slot(p, name), slot);
    if (!tensor.weight) return;
    if (tensor.steps > 0 || state_.parameters[p].tensor.requires_grad()) {
      for (const SliceIndex at : state_.parameters.plan().slices_of(p)) state_.masters.allocate(at.bucket);
    }
    const ShardedTensor masters = state_.masters.values(p);
    tensor.packing ? masters.assign(stored_.read_weight(tensor)) : fill(masters, *tensor.weight);
  }

  void fill(const ShardedTensor& target, const SavedArray& array) {
    if (target.runs.empty()) return;
    if (target.layout.dim_order != array.dim_order) {
      return target.assign(stored_.read_whole(array));
    }
    for (const Run& run : target.runs) stored_.read(array, run.begin, run.begin + run.count, target.write);
  }

  void fill_whole(const at::Tensor& target, const SavedTensor& tensor) {
    const SavedArray& array = tensor.weight.value();
    if (PackedWeight* packed = PackedWeight::of(target); packed && packed->form().packing == tensor.packing)
      return packed->assign(stored_.read_whole(array));
    if (tensor.packing || !target.is_non_overlapping_and_dense() || memory_order(target) != array.dim_order) {
      target.detach().copy_(stored_.read_weight(tensor));
      return;
    }
    const at::Tensor flat = flattened(target, array.dim_order);
    stored_.read(array, 0, flat.numel(), [&](std::int64_t at, const at::Tensor& values) {
      flat.narrow(0, at, values.numel()).copy_(values);
    });
  }

  const TrainingState& state_;
  fs::path folder_;
  StoredCheckpoint& stored_;
  const Manifest& manifest_;
  std::vector<Entry> entries_;
  std::vector<at::Tensor> random_;
};

/// The checkpoint that rank 0 found. All ranks load that one, even if a job replaces it meanwhile.
struct Choice {
  std::string manifest;
  std::string data_folder;

  static void fields(auto& self, auto& visit) { visit(self.manifest, self.data_folder); }
};

}  // namespace

UserState load_checkpoint(TrainingState& state, const fs::path& folder,
                          const std::vector<std::string>& module_state_keys,
                          const std::function<void()>& before_writing) {
  state.finish_background_save();
  fs::path checkpoint;
  std::optional<StoredCheckpoint> stored;
  Choice choice;
  state.together([&] {
    BackgroundSave::join_all();  // another engine of this process may still be writing there
    checkpoint = source_path(folder);
    checkpoint = checkpoint_at(checkpoint).value_or(checkpoint);
    if (state.team().rank() != 0) return;
    despite_replacement([&] {
      choice.manifest = Manifest::text_in(checkpoint);
      stored.emplace(checkpoint, Manifest::parse(choice.manifest, checkpoint));
    });
    choice.data_folder = fs::absolute(checkpoint) / stored->manifest().folder;
  });
  choice = state.team().broadcast(state.comm.call(), choice);

  std::optional<Loader> loader;
  UserState user;
  const auto progress_line = [&](const char* work) {
    std::int64_t bytes = 0;
    for (const SavedFile& file : stored->manifest().files) bytes += file.bytes;
    return ProgressLine(state.team().rank() == 0, work, bytes / state.team().size());
  };
  state.together([&] {
    if (!stored) {
      const fs::path data = state.find_shared(checkpoint, choice.data_folder);
      stored.emplace(data.parent_path(), Manifest::parse(choice.manifest, checkpoint));
    }
    const ProgressLine progress = progress_line("rank 0 checks its part");
    user = loader.emplace(state, checkpoint, *stored).verify(module_state_keys);
  });
  try {
    before_writing();
    const ProgressLine progress = progress_line("rank 0 loads its part");
    loader->apply();
  } catch (...) {
    // The files changed or failed since they were verified. The state is now neither old nor new.
    state.team().watchdog().fail("failed in the middle of a load: " + Failure::current().message);
    throw;
  }
  state.progress = stored->manifest().progress;
  return user;
}

}  // namespace shardline

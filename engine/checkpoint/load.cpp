// A load reads twice: once to verify all that this rank needs, and once all ranks have, to apply it.
#include <c10/util/ScopeExit.h>

#include "engine/checkpoint/checkpoint.h"
#include "engine/checkpoint/json.h"
#include "engine/checkpoint/stored.h"
#include "engine/checkpoint/weights.h"
#include "engine/util/failure.h"
#include "engine/util/text.h"
#include "kernels/math.h"

namespace shardline {
namespace {

namespace fs = std::filesystem;
using Entry = TrainingState::Entry;

class Loader {
 public:
  Loader(const TrainingState& state, const fs::path& folder)
      : state_(state),
        folder_(folder),
        stored_(folder),
        manifest_(stored_.manifest()),
        entries_(state.entries()) {}

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }

  void verify() {
    match_model();
    match_optimizer();
    for (const Entry& entry : entries_) {
      visit_needs(entry, [&](Field field, const OwnedSlice& slice) {
        const bool whole = reordered(entry);
        stored_.verify({entry.name, field, whole ? 0 : slice.begin,
                        whole ? entry.tensor.numel() : slice.begin + slice.count});
      });
    }
    // Each file is checked by some rank, also where fewer load than saved. Extra ranks keep their
    // own random state: a copy would give two ranks the same dropout.
    const Job& job = state_.job;
    for (int file = job.team.rank(); file < std::ssize(manifest_.files); file += job.team.size()) {
      std::vector<at::Tensor> states = stored_.random_states(file);
      if (file == job.team.rank()) random_ = std::move(states);
    }
    if (random_.empty()) return;
    if (manifest_.device != c10::DeviceTypeName(job.device.type(), true)) {
      random_[1] = random_[1].narrow(0, 0, 0);
    }
    try_random_states();
  }

  void apply() {
    for (const Entry& entry : entries_) {
      if (!entry.parameter) continue;
      const int p = *entry.parameter;
      StateLayout layout{saved(entry).steps};
      for (const Field field : {Field::first, Field::second}) {
        if (layout.steps == 0 || state_.slot_for(field).empty()) continue;
        layout.slots[state_.slot_for(field)] = ShardedTensor::layout_of(state_.parameters[p]);
      }
      state_.optimizer_of(p).rule().reset(p, layout);
      for (const SliceIndex at : state_.parameters.plan().slices_of(p)) {
        if (layout.steps > 0 || entry.tensor.requires_grad()) state_.masters.allocate(at.bucket);
      }
    }
    for (const Entry& entry : entries_) apply(entry);
    const bool scaled = state_.options.precision == Precision::fp16;
    if (scaled && manifest_.precision == name_of(Precision::fp16)) {
      state_.control.set({.loss_scale = manifest_.loss_scale, .good_steps = manifest_.good_steps});
    } else {
      state_.control.set({.loss_scale = scaled ? kernels::kInitialLossScale : 1});
    }
    state_.optimizers.front().source().set_settings(manifest_.groups, false);
    if (!random_.empty()) state_.set_random_states(random_);
  }

 private:
  [[nodiscard]] const SavedTensor& saved(const Entry& entry) const {
    return manifest_.tensors.at(entry.name);
  }
  [[nodiscard]] bool reordered(const Entry& entry) const {
    return saved(entry).order != entry.description.order || !entry.tensor.is_non_overlapping_and_dense();
  }

  [[nodiscard]] int saved_moments() const {
    int moments = 0;
    for (const auto& [name, tensor] : manifest_.tensors) {
      if (!tensor.pieces.empty()) moments = std::max(moments, static_cast<int>(tensor.pieces.back().field));
    }
    return moments;
  }

  /// Shows that the generators take the saved states, and leaves the present ones in place.
  void try_random_states() const {
    const std::vector<at::Tensor> present = state_.random_states();
    const auto restore = c10::make_scope_exit([&] { state_.set_random_states(present); });
    state_.set_random_states(random_);
  }

  void match_model() const {
    Shapes ours;
    Shapes theirs;
    for (const Entry& entry : entries_) ours[entry.name] = entry.description.shape;
    for (const auto& [name, tensor] : manifest_.tensors) theirs[name] = tensor.shape;
    require_same_shapes(ours, theirs, folder_);
  }

  void match_optimizer() const {
    constexpr std::string_view kFix =
        "Build the optimizer as the saved run did, or take the weights alone with load_weights.";
    const std::size_t groups = json::parse(manifest_.groups).size();
    if (manifest_.optimizer != state_.optimizers.front().source().name() ||
        groups != state_.optimizers.front().source().groups().size() ||
        saved_moments() > (manifest_.optimizer == "SGD" ? 1 : 2)) {
      throw FileError(folder_, text("was saved by {} with {} groups, and this optimizer is {} with {}. {}",
                                    manifest_.optimizer, groups, state_.optimizers.front().source().name(),
                                    state_.optimizers.front().source().groups().size(), kFix));
    }
    for (const Entry& entry : entries_) {
      const int group = saved(entry).group;
      if (group >= 0 && entry.description.group >= 0 && group != entry.description.group) {
        throw FileError(folder_,
                        text("has {} in the optimizer's group {}, and this optimizer in group {}. {}",
                             entry.name, group, entry.description.group, kFix));
      }
    }
    state_.optimizers.front().source().set_settings(manifest_.groups, true);
  }

  /// This rank needs its own slices of a sharded parameter, and all of any other tensor.
  void visit_needs(const Entry& entry, c10::function_ref<void(Field, const OwnedSlice&)> visit) const {
    if (!entry.parameter) {
      return visit(
          Field::weight,
          {{.parameter = -1, .begin = 0, .count = entry.tensor.numel(), .offset = 0, .padded = 0}, -1});
    }
    for (const Field field : {Field::weight, Field::first, Field::second}) {
      if (!saved(entry).has(field) || (field != Field::weight && saved(entry).steps == 0)) continue;
      for (const OwnedSlice& slice : state_.parameters[*entry.parameter].owned) visit(field, slice);
    }
  }

  void apply(const Entry& entry) {
    if (!entry.parameter && reordered(entry)) {
      entry.tensor.detach().copy_(stored_.read_whole(entry.name, Field::weight));
      return;
    }
    std::optional<std::pair<Field, at::Tensor>> whole;
    visit_needs(entry, [&](Field field, const OwnedSlice& slice) {
      const auto put = [&](std::int64_t at, const at::Tensor& values) {
        if (entry.parameter) {
          const int p = *entry.parameter;
          return (field == Field::weight ? state_.masters.values(p)
                                         : state_.optimizer_of(p).rule().slot(p, state_.slot_for(field)))
              .write(at, values);
        }
        flattened(entry.tensor, entry.description.order).narrow(0, at, values.numel()).copy_(values);
      };
      if (!reordered(entry)) {
        return stored_.read({entry.name, field, slice.begin, slice.begin + slice.count}, put);
      }
      if (!whole || whole->first != field) {
        whole = {field, flattened(stored_.read_whole(entry.name, field), entry.description.order)};
      }
      put(slice.begin, whole->second.narrow(0, slice.begin, slice.count));
    });
  }

  const TrainingState& state_;
  const fs::path& folder_;
  StoredCheckpoint stored_;
  const Manifest& manifest_;
  std::vector<Entry> entries_;
  std::vector<at::Tensor> random_;
};

}  // namespace

std::string load_checkpoint(TrainingState& state, const fs::path& folder,
                            const std::function<void()>& before_writing) {
  std::optional<Loader> loader;
  std::exception_ptr unreadable;
  try {
    loader.emplace(state, folder);
  } catch (...) {
    unreadable = std::current_exception();
  }
  const std::vector<std::string> seen =
      state.comm.team().all_gather(state.comm.call(), loader ? loader->manifest().folder : "");
  state.together([&] {
    if (const auto other = std::ranges::find_if(seen, [&](const auto& name) { return name != seen[0]; });
        other != seen.end()) {
      throw FileError(folder, text("is not the same on rank 0 and rank {}. All ranks must pass the same "
                                   "path, on a shared file system.",
                                   other - seen.begin()));
    }
    if (!loader) std::rethrow_exception(unreadable);
    loader->verify();
  });
  try {
    before_writing();
    loader.value().apply();
  } catch (...) {
    // The files changed or failed since they were verified. The state is now neither old nor new.
    state.job.team.watchdog().fail("failed in the middle of a load: " + Failure::current().message);
    throw;
  }
  state.progress = loader.value().manifest().progress;
  return loader.value().manifest().extra;
}

}  // namespace shardline

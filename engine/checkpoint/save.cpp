// Collects what each rank has to write. replacement.h describes how the files then replace the old.
#include <ranges>

#include "engine/checkpoint/background.h"
#include "engine/checkpoint/checkpoint.h"
#include "engine/checkpoint/crc32c.h"
#include "engine/checkpoint/json.h"
#include "engine/checkpoint/weights.h"
#include "engine/device/view.h"
#include "engine/util/paths.h"
#include "engine/util/progress_line.h"
#include "engine/util/text.h"
#include "engine/weights/packed_weight.h"

namespace shardline {
namespace {

namespace fs = std::filesystem;

/// What a rank tells rank 0 before it writes. Every rank lists the parameters alike, and rank 0's
/// lists then go on with what it alone saves.
struct Contribution {
  std::vector<std::vector<Run>> runs;  ///< For each array.
  /// For each weight that is left out. Empty unless this rank is its owner.
  std::vector<std::vector<std::uint32_t>> digests;

  static void fields(auto& self, auto& visit) { visit(self.runs, self.digests); }
};

class Saver {
 public:
  Saver(const TrainingState& state, const SaveRequest& request) : state_(state), request_(request) {
    const std::vector<TrainingState::Entry> entries = state.entries();
    for (const TrainingState::Entry& entry : entries) {
      if (!entry.saved.is_buffer || entry.saved.local) add_tensor(entry);
    }
    const std::vector<at::Tensor> random = state.random_states();
    for (std::size_t k = 0; k < random.size(); ++k) add_bytes(kRandomKeys.at(k), random[k]);
    for (const SavedArray* array : arrays_) digest_ = crc32c(array->key(0), digest_);
    if (state.team().rank() != 0) return;

    for (const TrainingState::Entry& entry : entries) {
      if (entry.saved.is_buffer && !entry.saved.local) add_tensor(entry);
    }
    add_payload(work_.manifest.extra, request.user.extra, "extra", "");
    for (const auto& [key, payload] : request.user.module_states) {
      add_payload(work_.manifest.module_states[key], payload, "module_state", key + "/");
    }
    add_run();
  }

  [[nodiscard]] SaveWork& work() { return work_; }
  [[nodiscard]] const Contribution& contribution() const { return own_; }
  /// Equal on ranks that list the parameters' arrays alike.
  [[nodiscard]] std::uint32_t digest() const { return digest_; }

  /// On rank 0. Leaves only the files' sizes and checksums to be filled in.
  void complete_manifest(const std::vector<Contribution>& all) {
    for (std::size_t a = 0; a < arrays_.size(); ++a) {
      std::vector<Piece> pieces;
      for (int rank = 0; rank < std::ssize(all); ++rank) {
        if (a >= all[rank].runs.size()) continue;
        for (const Run& run : all[rank].runs[a]) pieces.push_back({run.begin, run.begin + run.count, rank});
      }
      arrays_[a]->set_pieces(std::move(pieces));
    }
    for (std::size_t w = 0; w < left_out_.size(); ++w) {
      const auto& [saved, owner] = left_out_[w];
      const std::vector<c10::ScalarType> dtypes = digest_dtypes(saved->dtype);
      for (std::size_t d = 0; d < dtypes.size(); ++d) {
        saved->digests[std::string(dtype_name(dtypes[d]))] = all[owner].digests.at(w).at(d);
      }
    }
    Manifest& manifest = work_.manifest;
    manifest.folder = work_.data_folder.filename();
    manifest.files.assign(all.size(), Receipt{INT64_MAX, UINT32_MAX, UINT32_MAX}.saved_file());
    try {
      Manifest::parse(manifest.serialize());
    } catch (const Malformed& error) {
      throw FileError(work_.data_folder.parent_path() / kManifestName,
                      text("could not be loaded again, so nothing was written: {}. If extra is large, put "
                           "its numbers in tensors.",
                           error.what()));
    }
  }

 private:
  void add_bytes(const std::string& key, const at::Tensor& bytes) {
    work_.tensors.push_back({key, c10::kByte, {bytes.numel()}, producer_of([bytes] { return bytes; }, {0})});
  }

  void add_array(SavedArray& array, const std::string& field, const std::string& owner,
                 const TensorLayout& layout, std::vector<Run> runs,
                 const std::function<Producer(Run)>& producer, Encoding encoding = Encoding::none) {
    array = {field, owner, layout.dtype, layout.sizes, layout.dim_order, {}, encoding};
    for (const Run& run : runs)
      work_.tensors.push_back(
          {array.key(run.begin), array.stored_dtype(), {array.stored_count(run.count)}, producer(run)});
    arrays_.push_back(&array);
    // The manifest lists rank 0's pieces of a local array, and they stand for those of every rank.
    if (local_) digest_ = crc32c(to_wire(layout), digest_);
    own_.runs.push_back(local_ && state_.team().rank() != 0 ? std::vector<Run>() : std::move(runs));
  }

  void add_sharded(SavedArray& array, const std::string& field, const std::string& owner,
                   const ShardedTensor& tensor) {
    const auto producer = [&](Run run) -> Producer {
      if (tensor.encoding == Encoding::none)
        return [read = tensor.read, run](std::int64_t at, std::int64_t count) {
          return read({run.begin + at, count});
        };
      return
          [read = tensor.read_encoded, encoding = tensor.encoding, run](std::int64_t at, std::int64_t count) {
            const Run part = elements_held(encoding, {at, count});
            return read({run.begin + part.begin, part.count})
                .narrow(0, at - bytes_holding(encoding, part).begin, count);
          };
    };
    add_array(array, field, owner, tensor.layout, tensor.runs, producer, tensor.encoding);
  }

  void add_whole(SavedArray& array, const std::string& field, const std::string& owner,
                 const at::Tensor& tensor, int writer) {
    const TensorLayout layout{tensor.sizes().vec(), memory_order(tensor), tensor.scalar_type()};
    std::vector<Run> runs;
    if (writer == state_.team().rank() && tensor.numel() > 0) runs.push_back({0, tensor.numel()});
    add_array(array, field, owner, layout, runs,
              [&](Run /*run*/) { return producer_of([tensor] { return tensor; }, layout.dim_order); });
  }

  void add_tensor(const TrainingState::Entry& entry) {
    SavedTensor& saved = work_.manifest.tensors[entry.name] = entry.saved;
    local_ = saved.local;
    if (entry.parameter) {
      const UpdateRule& rule = state_.optimizer_of(*entry.parameter).rule();
      const StateLayout layout = rule.layout(*entry.parameter);
      saved.steps = layout.steps;
      saved.values = layout.values;
      for (const std::string& slot : std::views::keys(layout.slots)) {
        add_sharded(saved.slots[slot], "state." + slot, entry.name, rule.slot(*entry.parameter, slot));
      }
    }
    const PackedWeight* packed = PackedWeight::of(entry.tensor);
    if (packed != nullptr && packed->is_intact()) saved.packing = packed->form().packing;
    const bool was_updated =
        saved.trained || saved.steps > 0 || !saved.slots.empty() || !saved.values.empty();
    if (!request_.frozen && !saved.is_buffer && !saved.local && !entry.tensor.requires_grad() &&
        !was_updated) {
      left_out_.emplace_back(&saved, entry.owner);
      std::vector<std::uint32_t>& digests = own_.digests.emplace_back();
      if (entry.owner != state_.team().rank()) return;
      for (const c10::ScalarType dtype : digest_dtypes(saved.dtype))
        digests.push_back(digest_as(dtype, entry.tensor));
    } else if (entry.parameter) {
      add_sharded(saved.weight.emplace(), "weight", entry.name, state_.masters.values(*entry.parameter));
    } else {
      add_whole(saved.weight.emplace(), "weight", entry.name,
                saved.packing ? packed->form().bytes : entry.tensor, entry.owner);
      if (saved.packing) digest_ = crc32c(entry.name, digest_);
    }
    if (std::exchange(local_, false)) add_bytes(values_key(entry.name), bytes_tensor(saved.values));
  }

  void add_payload(SavedPayload& saved, const Payload& payload, const std::string& field,
                   const std::string& prefix) {
    saved.json = payload.json;
    for (const auto& [name, tensor] : payload.tensors) {
      require_storable(prefix + name, tensor);
      add_whole(saved.tensors[name], field, prefix + name, tensor, 0);
    }
  }

  void add_run() {
    Manifest& m = work_.manifest;
    m.stage = state_.options.stage;
    m.precision = name_of(state_.options.precision);
    m.quantize = state_.options.quantize;
    m.device = c10::DeviceTypeName(state_.job.device.type(), true);
    m.optimizers = state_.saved_optimizers();
    m.progress = state_.progress;
    const kernels::Control control = state_.control.get();
    m.loss_scale = control.loss_scale;
    m.good_steps = control.good_steps;
    m.applied_steps = control.applied_steps;
  }

  const TrainingState& state_;
  const SaveRequest& request_;
  SaveWork work_;
  Contribution own_;
  std::vector<SavedArray*> arrays_;                     ///< In the manifest, in the order of own_.runs.
  std::vector<std::pair<SavedTensor*, int>> left_out_;  ///< With their owners, in the order of own_.digests.
  std::uint32_t digest_ = request_.wait ? 1 : 0;
  bool local_ = false;  ///< The tensor that is being added is.
};

void require_acceptable(const UserState& user) {
  if (!user.refusal.empty()) throw Error(user.refusal);
  try {
    parse_json(user.extra.json);
  } catch (const Malformed& error) {
    throw Error(text("extra is not JSON that a checkpoint can hold: {}.", error.what()));
  }
}

/// The data folder of the save, and the digest that every rank's lists must have.
struct Announcement {
  std::string data_folder;
  std::uint32_t digest = 0;

  static void fields(auto& self, auto& visit) { visit(self.data_folder, self.digest); }
};

}  // namespace

void save_checkpoint(const TrainingState& state, const fs::path& folder, const SaveRequest& request) {
  state.finish_background_save();
  const Team& team = state.team();
  const bool leads = team.rank() == 0;
  fs::path checkpoint;
  std::optional<Saver> saver;
  Announcement announcement;
  state.together([&] {
    require_acceptable(request.user);
    for (const ShardedOptimizer& optimizer : state.optimizers) optimizer.source().require_portable_state();
    // The program may change its working folder during a background save.
    checkpoint = fs::absolute(target_path(folder));
    saver.emplace(state, request);
  });
  // Nothing is created until all ranks have accepted the request.
  state.together([&] {
    if (!leads) return;
    saver->work().replacement = std::make_unique<Replacement>(checkpoint, state.patience());
    announcement = {saver->work().replacement->data_folder(), saver->digest()};
  });
  announcement = team.broadcast(state.comm.call(), announcement);
  SaveWork& work = saver->work();
  state.together([&] {
    if (saver->digest() != announcement.digest) {
      throw Error(
          "it would save other tensors than rank 0, or in another way. All ranks must pass the same "
          "frozen and wait, freeze the same parameters, and keep the shapes of rank_local tensors alike.");
    }
    work.data_folder = state.find_shared(checkpoint, announcement.data_folder);
  });
  const std::vector<Contribution> contributions = team.gather(state.comm.call(), saver->contribution());
  state.together([&] {
    if (leads) saver->complete_manifest(contributions);
    if (request.wait) return;
    if (state.background_save) work.snapshot = state.background_save->hand_on_snapshot();
    if (!work.snapshot) work.snapshot = std::make_shared<Snapshot>();
    work.snapshot->take(work.tensors);
  });
  if (!request.wait) {
    state.background_save = std::make_shared<BackgroundSave>(team, state.options.timeout, std::move(work));
    return;
  }

  Receipt receipt;
  state.together([&] {
    std::int64_t bytes = 0;
    for (const OutgoingTensor& tensor : work.tensors) bytes += byte_count(tensor.dtype, tensor.shape);
    const ProgressLine progress(leads, "rank 0 saves its part", bytes);
    receipt = write_rank_file(work.data_folder, team.rank(), std::move(work.tensors));
  });
  const std::vector<Receipt> receipts = team.gather(state.comm.call(), receipt);
  state.together([&] {
    if (!leads) return;
    work.commit(receipts);
    work.replacement.reset();
  });
}

void export_model(const TrainingState& state, const fs::path& target, const UserState& user,
                  const ExportForm& form) {
  // An aborted gather ends without an error, and its weights must not replace a good file.
  state.comm.drain();
  state.team().watchdog().check();
  state.together([&] { require_acceptable(user); });
  state.together([&] {
    if (state.team().rank() != 0) return;
    if (!state.options.rank_local.empty() && state.team().size() > 1)
      warn_of_one_copy(state.options.rank_local.front(), target);
    write_state_dict(state_dict_of(state.registry, user.module_states), target_path(target), form,
                     state.patience());
  });
}

}  // namespace shardline

// A save writes a new folder of data, and then switches to it by renaming one file, the manifest.
#include <ranges>

#include "engine/checkpoint/checkpoint.h"
#include "engine/checkpoint/json.h"
#include "engine/checkpoint/weights.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kNextManifest = "manifest.next";

struct NamedPiece {
  std::string tensor;
  Piece piece;

  static void fields(auto& self, auto& visit) { visit(self.tensor, self.piece); }
};

/// What a rank has written.
struct Receipt {
  SavedFile file;
  std::vector<NamedPiece> pieces;

  static void fields(auto& self, auto& visit) { visit(self.file, self.pieces); }
};

bool is_rank_file(const std::string& name) {
  const std::string digits = name.size() > 5 ? name.substr(5, name.find('.') - 5) : "";
  return !digits.empty() && digits.size() < 9 &&
         digits.find_first_not_of("0123456789") == std::string::npos &&
         name == rank_file_name(std::stoi(digits));
}

/// Removes our own files from the data folders that `doomed` picks. Anything else stays, and so
/// does a folder that holds it. What cannot be removed is left for the next save.
void remove_data(const fs::path& checkpoint, const std::function<bool(const std::string&)>& doomed) {
  std::error_code ignored;
  for (const auto& folder : fs::directory_iterator(checkpoint, ignored)) {
    const std::string name = folder.path().filename();
    if (!is_data_folder(name) || folder.is_symlink(ignored) || !doomed(name)) continue;
    for (const auto& file : fs::directory_iterator(folder, ignored)) {
      const std::string leaf = file.path().filename();
      if (leaf == kNextManifest || is_rank_file(leaf)) ::unlink(file.path().c_str());
    }
    ::rmdir(folder.path().c_str());
  }
}

/// Frees the room that failed saves take up. If the manifest cannot be read, any of the folders
/// may be the last good one, and all stay.
void remove_leftovers(const fs::path& checkpoint) {
  std::string in_use;
  try {
    if (fs::exists(fs::symlink_status(checkpoint / kManifestName))) {
      in_use = Manifest::read(checkpoint).folder;
    }
  } catch (const std::runtime_error&) {
    return;
  }
  remove_data(checkpoint, [&](const std::string& name) { return name != in_use; });
}

void require_ours(const fs::path& manifest) {
  if (std::error_code error; !fs::exists(fs::symlink_status(manifest, error))) return;
  const File file = File::open(manifest, false);
  if (file.read(0, std::min<std::int64_t>(file.size(), 1 << 16)).find(kFormatName) == std::string::npos) {
    throw FileError(manifest,
                    "is not shardline's, and a save would replace it. Move it, or save in another folder.");
  }
}

Receipt write_shard(const TrainingState& state, const std::vector<TrainingState::Entry>& entries,
                    const std::vector<std::int64_t>& steps, const fs::path& data) {
  const Job& job = state.job;
  Receipt receipt;
  std::vector<OutgoingTensor> tensors;
  const auto add = [&](const TrainingState::Entry& entry, Piece piece, Producer produce) {
    tensors.push_back({piece.key(entry.name),
                       entry.description.stored_dtype,
                       {piece.end - piece.begin},
                       std::move(produce)});
    receipt.pieces.push_back({entry.name, piece});
  };
  int turn = 0;
  for (const TrainingState::Entry& entry : entries) {
    if (!entry.parameter) {
      // Ranks take turns at what they all hold alike. Rank 0 speaks for what may differ.
      const bool alike = !entry.description.is_buffer && !is_ignored(entry.name, state.options.ignore);
      if (job.team.rank() == (alike ? turn++ % job.team.size() : 0) && entry.tensor.numel() > 0) {
        add(entry, {Field::weight, 0, entry.tensor.numel(), job.team.rank()},
            producer_of([&] { return entry.tensor; }, entry.description.order));
      }
      continue;
    }
    const int p = *entry.parameter;
    const UpdateRule& rule = state.optimizer_of(p).rule();
    for (const Field field : {Field::weight, Field::first, Field::second}) {
      if (field != Field::weight && (steps[p] == 0 || state.slot_for(field).empty())) continue;
      const ShardedTensor values =
          field == Field::weight ? state.masters.values(p) : rule.slot(p, state.slot_for(field));
      for (const Run& run : values.runs) {
        add(entry, {field, run.begin, run.begin + run.count, job.team.rank()},
            [read = values.read, run](std::int64_t at, std::int64_t count) {
              return read({run.begin + at, count});
            });
      }
    }
  }
  const std::vector<at::Tensor> random = state.random_states();
  for (std::size_t k = 0; k < random.size(); ++k) {
    tensors.push_back(
        {kRandomKeys.at(k), c10::kByte, {random[k].numel()}, producer_of([&, k] { return random[k]; }, {0})});
  }

  File file = File::create(data / rank_file_name(job.team.rank()));
  receipt.file.header_checksum = write_safetensors(file, tensors);
  receipt.file.bytes = file.size();
  file.commit();
  sync_folder(data);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    (i < receipt.pieces.size() ? receipt.pieces[i].piece.checksum
                               : receipt.file.random_checksums.emplace_back()) = tensors[i].checksum;
  }
  return receipt;
}

Manifest describe(const TrainingState& state, const std::vector<TrainingState::Entry>& entries,
                  const std::vector<std::int64_t>& steps, const std::vector<Receipt>& receipts) {
  Manifest m;
  m.stage = state.options.stage;
  m.precision = name_of(state.options.precision);
  m.device = c10::DeviceTypeName(state.job.device.type(), true);
  m.optimizer = state.optimizers.front().source().name();
  m.groups = state.optimizers.front().source().settings();
  m.progress = state.progress;
  const kernels::Control control = state.control.get();
  m.loss_scale = control.loss_scale;
  m.good_steps = control.good_steps;
  for (const TrainingState::Entry& entry : entries) {
    (m.tensors[entry.name] = entry.description).steps = entry.parameter ? steps[*entry.parameter] : 0;
  }
  for (const Receipt& receipt : receipts) {
    m.files.push_back(receipt.file);
    for (const auto& [tensor, piece] : receipt.pieces) m.tensors[tensor].pieces.push_back(piece);
  }
  for (SavedTensor& tensor : std::views::values(m.tensors)) {
    std::ranges::sort(tensor.pieces, {},
                      [](const Piece& piece) { return std::pair(piece.field, piece.begin); });
  }
  return m;
}

void switch_to(const Manifest& manifest, const fs::path& checkpoint) {
  const std::string content = manifest.serialize();
  try {
    Manifest::parse(content);
  } catch (const Malformed& error) {
    throw FileError(checkpoint / kManifestName,
                    text("could not be loaded again, so it was not written: {}.", error.what()));
  }
  File next = File::create(checkpoint / manifest.folder / kNextManifest);
  next.append(content);
  next.commit();
  move_file(next.path(), checkpoint / kManifestName);
  remove_data(checkpoint, [&](const std::string& name) { return name != manifest.folder; });
}

}  // namespace

void save_checkpoint(const TrainingState& state, const fs::path& folder, const std::string& extra,
                     const std::string& refusal) {
  const bool leads = state.job.team.rank() == 0;
  const std::string name =
      state.comm.team().broadcast(state.comm.call(), std::string(kDataFolderPrefix) + random_token());
  const fs::path data = folder / name;
  std::vector<TrainingState::Entry> entries;
  std::vector<std::int64_t> steps;
  state.together([&] {
    if (!refusal.empty()) throw Error(refusal);
    try {
      parse_json(extra);
    } catch (const Malformed& error) {
      throw Error(text("extra is not JSON that a checkpoint can hold: {}.", error.what()));
    }
    if (folder.empty()) throw Error("the folder's name is empty.");
    entries = state.entries();
    for (int p = 0; p < state.parameters.count(); ++p)
      steps.push_back(state.optimizer_of(p).rule().layout(p).steps);
    static_cast<void>(state.slot_for(Field::first));
    if (!leads) return;
    make_folders(folder);
    require_ours(folder / kManifestName);
    remove_leftovers(folder);
    make_folders(data);
  });
  try {
    Receipt receipt;
    state.together([&] {
      if (std::error_code error; !fs::is_directory(data, error)) {
        throw FileError(folder,
                        "is not the folder that rank 0 saves in. All ranks must pass the same path, on a "
                        "shared file system.");
      }
      receipt = write_shard(state, entries, steps, data);
    });
    const std::vector<Receipt> receipts = state.comm.team().gather(state.comm.call(), receipt);
    state.together([&] {
      if (!leads) return;
      Manifest manifest = describe(state, entries, steps, receipts);
      manifest.folder = name;
      manifest.extra = extra;
      switch_to(manifest, folder);
    });
  } catch (const CheckpointError&) {
    if (leads) remove_leftovers(folder);  // a full disk gets its room back
    throw;
  }
}

void export_model(const TrainingState& state, const fs::path& file) {
  // An aborted gather ends without an error, and its weights must not replace a good file.
  state.comm.drain();
  state.job.team.watchdog().check();
  state.together([&] {
    if (state.job.team.rank() == 0) write_weights(weights_of(state.registry), file);
  });
}

}  // namespace shardline

#include <iostream>
#include <ranges>

#include "engine/checkpoint/json.h"
#include "engine/checkpoint/state_dict.h"
#include "engine/checkpoint/stored.h"
#include "engine/cli/commands.h"
#include "engine/cli/flags.h"
#include "engine/cli/model_size.h"
#include "engine/util/paths.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

namespace fs = std::filesystem;
using Table = std::vector<std::vector<std::string>>;

constexpr std::size_t kWidestCell = 300;

std::string size_of(const Manifest& manifest) {
  double bytes = 0;
  for (const SavedFile& file : manifest.files) bytes += static_cast<double>(file.bytes);
  return bytes_text(bytes);
}

std::string kind_of(const SavedTensor& tensor, const Manifest& manifest) {
  std::string kind = tensor.is_buffer ? "buffer" : "parameter";
  if (tensor.group >= 0) kind += text(" of group {}", tensor.group);
  if (tensor.group >= 0 && manifest.optimizers.size() > 1) kind += text(" of optimizer {}", tensor.optimizer);
  if (tensor.local) kind += ", one for each rank";
  if (tensor.packing) kind += text(", packed as {}", name_of(tensor.packing.format));
  return tensor.weight ? kind : kind + ", frozen and left out";
}

void inspect_checkpoint(const Manifest& m) {
  double parameters = 0;
  Table rows{{"tensor", "shape", "dtype", "kind", "steps", "state"}};
  for (const auto& [name, tensor] : m.tensors) {
    if (!tensor.is_buffer) parameters += static_cast<double>(element_count(tensor.shape));
    std::vector<std::string> slots;
    for (const auto& [slot, array] : tensor.slots)
      slots.push_back(slot + (array.encoding == Encoding::none ? "" : " (8 bits)"));
    rows.push_back({shortened(tensor.names.empty() ? name : joined(tensor.names, " = "), kWidestCell),
                    shape_text(tensor.shape), std::string(dtype_name(tensor.dtype)), kind_of(tensor, m),
                    std::to_string(tensor.steps), shortened(joined(slots))});
  }
  const auto add_tensors = [&](const SavedPayload& payload, const std::string& kind) {
    for (const SavedArray& array : std::views::values(payload.tensors)) {
      rows.push_back({shortened(array.owner, kWidestCell), shape_text(array.shape),
                      std::string(dtype_name(array.dtype)), kind});
    }
  };
  add_tensors(m.extra, "in extra");
  for (const SavedPayload& state : std::views::values(m.module_states))
    add_tensors(state, "a module's state");
  Table summary{
      {"format", text("version {}", m.version)},
      {"steps", std::to_string(m.progress.steps)},
      {"saved by", text("{} ranks on {}, stage {}, {}", m.files.size(), m.device, m.stage, m.precision)},
      {"parameters", text("{:.0f}", parameters)},
      {"size", size_of(m)}};
  for (const auto& [name, groups] : m.optimizers) {
    summary.push_back({"optimizer", shortened(name + " " + groups, kWidestCell)});
  }
  summary.push_back({"loss scale", text("{}", m.loss_scale)});
  summary.push_back({"extra", shortened(m.extra.json, kWidestCell)});
  std::cout << table_text(summary) << "\n" << table_text(rows);
}

void inspect_weights(const StateDict& state) {
  double bytes = 0;
  Table rows{{"tensor", "shape", "dtype", "kind"}};
  for (const auto& [name, tensor] : state.tensors) {
    bytes += static_cast<double>(tensor.bytes());
    const std::string kind = tensor.is_buffer ? "buffer" : "";
    rows.push_back({shortened(name, kWidestCell), shape_text(tensor.shape),
                    tensor.unknown_dtype + std::string(dtype_name(tensor.dtype)),
                    tensor.tied_to.empty() ? kind : "tied to " + shortened(tensor.tied_to)});
  }
  std::cout << table_text({{"format", "safetensors: weights alone"},
                           {"parameters", std::to_string(ModelSize::of(state).count())},
                           {"size", bytes_text(bytes)}})
            << "\n"
            << table_text(rows);
}

void require_outside(const fs::path& checkpoint, const fs::path& target) {
  const fs::path resolved = fs::weakly_canonical(fs::absolute(folder_of(target))) / target.filename();
  const fs::path root = fs::canonical(checkpoint);
  const fs::path inside = resolved.lexically_relative(root);
  if (inside == kManifestName || (!inside.empty() && is_data_folder(inside.begin()->string()))) {
    throw FileError(target, "is part of the checkpoint. Export to another place.");
  }
}

}  // namespace

int inspect_command(const Arguments& arguments) {
  std::string typed;
  if (!Flags("shardline inspect", "Lists what a checkpoint or a model's files hold, from their headers.")
           .add("SOURCE", typed, "a checkpoint, a .safetensors file, an index or a Transformers folder")
           .parse(arguments))
    return 0;
  const fs::path source = source_path(typed);
  if (const auto checkpoint = checkpoint_at(source)) {
    inspect_checkpoint(Manifest::read(*checkpoint));
  } else {
    inspect_weights(read_state_dict(source, {.whole_model = true}));
  }
  return 0;
}

int verify_command(const Arguments& arguments) {
  std::string folder;
  if (!Flags("shardline verify", "Reads all of a checkpoint, and checks every checksum.")
           .add("FOLDER", folder, "the checkpoint")
           .parse(arguments))
    return 0;
  const fs::path source = source_path(folder);
  std::cout << despite_replacement([&] {
    StoredCheckpoint checkpoint = StoredCheckpoint::open(checkpoint_at(source).value_or(source));
    checkpoint.verify_all();
    const Manifest& m = checkpoint.manifest();
    return text("{} is whole: {} tensors in {} files, {}.\n", printable(folder), m.tensors.size(),
                m.files.size(), size_of(m));
  });
  return 0;
}

int export_command(const Arguments& arguments) {
  std::string folder;
  std::string file;
  std::string part_size;
  bool fp32 = false;
  Flags flags("shardline export", "Writes a checkpoint's weights under the model's own names.");
  flags.add("FOLDER", folder, "the checkpoint")
      .add("FILE", file, "the .safetensors file to write, or a folder")
      .add("--fp32", fp32, "write the master weights of a 16-bit model")
      .add("--max-shard-size", part_size, "write a folder of parts of at most this size, such as 5GB");
  if (!flags.parse(arguments)) return 0;
  const std::int64_t max_bytes = part_size.empty() ? 0 : parse_bytes("--max-shard-size", part_size);
  const fs::path source = source_path(folder);
  const fs::path target = target_path(file);
  const auto checkpoint = checkpoint_at(source);
  if (checkpoint) require_outside(*checkpoint, target);
  const StateDict state = read_state_dict(source, {.masters = fp32, .whole_model = true});
  if (fp32 && !checkpoint)
    throw FileError(source, "is no checkpoint, so it has no master weights for --fp32.");
  write_state_dict(state, target, {.max_shard_bytes = max_bytes});
  const auto left_out =
      std::ranges::count_if(state.tensors, [](const auto& entry) { return !entry.second.read; });
  std::cout << text("Wrote {} tensors to {}.\n", std::ssize(state.tensors) - left_out, printable(file));
  if (left_out > 0) {
    std::cout << text("The checkpoint was saved without {} frozen tensors, so the export lacks them too.\n",
                      left_out);
  }
  return 0;
}

}  // namespace shardline

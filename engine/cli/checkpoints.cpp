#include <iostream>

#include "engine/checkpoint/json.h"
#include "engine/checkpoint/stored.h"
#include "engine/checkpoint/weights.h"
#include "engine/cli/commands.h"
#include "engine/cli/flags.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

std::string size_of(const Manifest& manifest) {
  double bytes = 0;
  for (const SavedFile& file : manifest.files) bytes += static_cast<double>(file.bytes);
  return bytes_text(bytes);
}

std::string shortened(const std::string& value) {
  return text("{:.300}{}", value, value.size() > 300 ? "..." : "");
}

}  // namespace

int inspect_command(const Arguments& arguments) {
  std::string folder;
  if (!Flags("shardline inspect", "Describes a checkpoint from its manifest.")
           .add("FOLDER", folder, "the checkpoint")
           .parse(arguments))
    return 0;
  const Manifest m = Manifest::read(folder);
  double parameters = 0;
  std::vector<std::vector<std::string>> rows{{"tensor", "shape", "dtype", "kind", "steps"}};
  for (const auto& [name, tensor] : m.tensors) {
    if (!tensor.is_buffer) parameters += static_cast<double>(element_count(tensor.shape));
    std::string kind = tensor.is_buffer ? "buffer" : "parameter";
    if (tensor.group >= 0) kind += text(" of group {}", tensor.group);
    rows.push_back({shortened(tensor.names.empty() ? name : joined(tensor.names, " = ")),
                    shape_text(tensor.shape), std::string(dtype_name(tensor.dtype)), kind,
                    std::to_string(tensor.steps)});
  }
  std::cout << table_text({{"format", text("version {}", kFormatVersion)},
                           {"steps", std::to_string(m.progress.steps)},
                           {"saved by", text("{} ranks on {}, stage {}, {}", m.files.size(), m.device,
                                             m.stage, m.precision)},
                           {"parameters", text("{:.0f}", parameters)},
                           {"size", size_of(m)},
                           {"optimizer", m.optimizer + " " + shortened(m.groups)},
                           {"loss scale", text("{}", m.loss_scale)},
                           {"extra", shortened(m.extra)}})
            << "\n"
            << table_text(rows);
  return 0;
}

int verify_command(const Arguments& arguments) {
  std::string folder;
  if (!Flags("shardline verify", "Reads all of a checkpoint, and checks every checksum.")
           .add("FOLDER", folder, "the checkpoint")
           .parse(arguments))
    return 0;
  StoredCheckpoint checkpoint(folder);
  checkpoint.verify_all();
  const Manifest& m = checkpoint.manifest();
  std::cout << text("{} is whole: {} tensors in {} files, {}.\n", printable(folder), m.tensors.size(),
                    m.files.size(), size_of(m));
  return 0;
}

int export_command(const Arguments& arguments) {
  std::string folder;
  std::string file;
  bool fp32 = false;
  Flags flags("shardline export", "Writes a checkpoint's weights under the model's own names.");
  flags.add("FOLDER", folder, "the checkpoint")
      .add("FILE", file, "the .safetensors file to write")
      .add("--fp32", fp32, "write the master weights of a 16-bit model");
  if (!flags.parse(arguments)) return 0;
  const Manifest manifest = Manifest::read(folder);
  const std::filesystem::path target = std::filesystem::weakly_canonical(std::filesystem::absolute(file));
  const std::filesystem::path root = std::filesystem::canonical(folder);
  if (target == root / kManifestName || target.parent_path() == root / manifest.folder) {
    throw FileError(file, "is part of the checkpoint. Export to another place.");
  }
  Weights weights = weights_in(folder);
  for (const auto& [key, tensor] : manifest.tensors) {
    for (const std::string& name : tensor.names) {
      weights.at(name).dtype = fp32 ? tensor.stored_dtype : tensor.dtype;
    }
  }
  write_weights(weights, file);
  std::cout << text("Wrote {} tensors to {}.\n", weights.size(), printable(file));
  return 0;
}

}  // namespace shardline

// Exports. A split export gives its parts new names each time, and switches to them by renaming
// the index, in the way that replacement.h describes for a checkpoint.
#include <ranges>
#include <set>

#include "engine/checkpoint/json.h"
#include "engine/checkpoint/state_dict.h"
#include "engine/util/file_lock.h"
#include "engine/util/paths.h"
#include "engine/util/progress_line.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

namespace fs = std::filesystem;

struct Part {
  std::vector<OutgoingTensor> tensors;
  Metadata metadata;
  std::int64_t bytes = 0;
};

/// A tensor that is larger than `max_bytes` gets a part of its own.
std::vector<Part> split(const StateDict& state, std::int64_t max_bytes) {
  std::vector<Part> parts(1);
  if (state.as_in_memory) parts[0].metadata[std::string(kAsInMemoryKey)] = "";
  for (const auto& [key, value] : state.module_json)
    parts[0].metadata[std::string(kModuleStateKey) + key] = value;
  for (const auto& [name, tensor] : state.tensors) {
    if (!tensor.read) continue;
    if (!tensor.unknown_dtype.empty()) {
      throw Error(text("{} has the dtype {}, which torch lacks.", shortened(name), tensor.unknown_dtype));
    }
    if (max_bytes > 0 && parts.back().bytes > 0 && parts.back().bytes + tensor.bytes() > max_bytes)
      parts.emplace_back();
    Part& part = parts.back();
    part.bytes += tensor.bytes();
    part.tensors.push_back(
        {name, tensor.dtype, tensor.shape, producer_of(tensor.read, row_major(tensor.shape.size()))});
    if (tensor.is_buffer) part.metadata[std::string(kBufferKey) + name] = "";
    if (!tensor.tied_to.empty()) part.metadata[std::string(kTiedKey) + name] = tensor.tied_to;
  }
  return parts;
}

/// `earlier` is a file of the weights that these replace.
void write_part(File& file, Part& part, const fs::path& earlier) {
  file.take_mode_of(earlier);
  write_safetensors(file, part.tensors, part.metadata);
}

void replace_with(const fs::path& file, Part& part, const fs::path& earlier) {
  replace_file(file, [&](File& target) { write_part(target, part, earlier); });
}

/// It ends as Transformers' names do, so that save_pretrained clears it like one of its own.
std::string part_name(std::string_view token, std::size_t index, std::size_t count) {
  return text("model-{}-{:05}-of-{:05}.safetensors", token, index + 1, count);
}

bool is_our_part(const std::string& name) {
  return name.size() == part_name(std::string(16, '0'), 0, 1).size() && name.starts_with("model-") &&
         name.ends_with(".safetensors") && is_token(name.substr(6, 16));
}

/// None without an index, and nothing if it cannot be read.
std::optional<std::set<std::string>> listed_parts(const fs::path& index) {
  try {
    const auto files = exists_now(index) ? read_index(index) : std::map<std::string, std::string>();
    return std::set(std::views::values(files).begin(), std::views::values(files).end());
  } catch (const FileError&) {
    return std::nullopt;
  }
}

/// Removes the parts that the index does not list, if they are ours or among the `replaced`.
void remove_unused_parts(const fs::path& folder, const std::set<std::string>& replaced = {}) {
  const std::vector<std::string> names = names_in(folder);
  remove_leftovers_of(folder / kModelIndexName);  // so that no other export can still switch to its parts
  const auto in_use = listed_parts(folder / kModelIndexName);
  for (const std::string& name : names) {
    const bool was_part =
        replaced.contains(name) && name.starts_with("model-") && name.ends_with(".safetensors");
    if (in_use && !in_use->contains(name) && (was_part || is_our_part(name)))
      ::unlink((folder / name).c_str());
  }
}

void write_with_index(const fs::path& folder, std::vector<Part>& parts, const fs::path& earlier) {
  replace_file(folder / kModelIndexName, [&](File& index) {
    const std::string token = random_token();
    json weight_map;
    std::int64_t total = 0;
    for (std::size_t p = 0; p < parts.size(); ++p) {
      const std::string name = part_name(token, p, parts.size());
      File file = File::create(folder / name);
      write_part(file, parts[p], earlier);
      file.commit();
      for (const OutgoingTensor& tensor : parts[p].tensors) weight_map[tensor.name] = name;
      total += parts[p].bytes;
    }
    sync_folder(folder);
    index.append(json{{"metadata", {{"total_size", total}}}, {"weight_map", weight_map}}.dump(2) + "\n");
  });
}

void write_folder(const fs::path& folder, std::vector<Part>& parts) {
  remove_unused_parts(folder);
  const auto replaced = listed_parts(folder / kModelIndexName).value_or(std::set<std::string>());
  const fs::path earlier = folder / (replaced.empty() ? std::string(kModelFileName) : *replaced.begin());
  try {
    parts.size() == 1 ? replace_with(folder / kModelFileName, parts.front(), earlier)
                      : write_with_index(folder, parts, earlier);
    // A single file takes precedence over an index, so an old one must not stay.
    remove_file(folder / (parts.size() == 1 ? kModelIndexName : kModelFileName));
  } catch (...) {
    remove_unused_parts(folder);
    throw;
  }
  remove_unused_parts(folder, replaced);
}

}  // namespace

void write_state_dict(const StateDict& state, const fs::path& target, const ExportForm& form,
                      double patience) {
  const std::int64_t max_shard_bytes = form.max_shard_bytes;
  if (max_shard_bytes < 0) throw Error(text("max_shard_size must be positive, not {}.", max_shard_bytes));
  std::error_code ignored;
  const bool as_folder = max_shard_bytes > 0 || !target.has_filename() || fs::is_directory(target, ignored);
  if (max_shard_bytes > 0 && target.extension() == ".safetensors") {
    throw FileError(target, "is the name of a file, but a split export is a folder. Give a folder's name.");
  }
  std::vector<Part> parts = split(state, max_shard_bytes);
  const fs::path file = as_folder ? target / kModelFileName : target;
  make_folders(folder_of(file));
  const WriterLock lock(file, patience);
  remove_leftovers_of(file);
  std::int64_t bytes = 0;
  for (const auto& [name, tensor] : state.tensors) bytes += tensor.bytes();
  const ProgressLine progress(true, "exporting", bytes);
  if (as_folder && form.folder_files) {
    for (const auto& [name, content] : form.folder_files()) {
      remove_leftovers_of(target / name);
      replace_file(target / name, [&bytes = content](File& out) { out.append(bytes); });
    }
  }
  as_folder ? write_folder(target, parts) : replace_with(file, parts.front(), file);
}

}  // namespace shardline

// Finds and opens a model's weights, in the forms in which people have them.
#include <charconv>
#include <ranges>

#include "engine/checkpoint/json.h"
#include "engine/checkpoint/state_dict.h"
#include "engine/checkpoint/stored.h"
#include "engine/util/paths.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMostParts = 10'000;
constexpr std::int64_t kMostHeaderBytes = 256 << 20;  ///< Of all parts together.

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

StateDict checkpoint_weights(const fs::path& folder, const ModelReadOptions& options) {
  const auto checkpoint = std::make_shared<StoredCheckpoint>(folder, Manifest::read(folder));
  if (const auto local = checkpoint->manifest().first_local();
      local && checkpoint->manifest().files.size() > 1)
    warn_of_one_copy(*local, folder);
  const auto lazy = [&](const SavedArray& array) -> LazyTensor {
    if (options.verify) checkpoint->verify(array);
    return {array.dtype, array.shape, [checkpoint, &array] { return checkpoint->read_whole(array); }};
  };
  StateDict state;
  state.as_in_memory = true;
  for (const SavedTensor& saved : std::views::values(checkpoint->manifest().tensors)) {
    LazyTensor tensor = saved.weight ? lazy(*saved.weight) : LazyTensor{saved.dtype, saved.shape, {}};
    if (saved.weight && saved.packing)
      tensor = {c10::kFloat, saved.shape, [checkpoint, &saved] { return checkpoint->read_weight(saved); }};
    tensor.packing = saved.packing;
    if (!options.masters) tensor.dtype = saved.dtype;
    tensor.is_buffer = saved.is_buffer;
    tensor.digests = saved.digests;
    for (const std::string& name : saved.names) {
      state.tensors[name] = tensor;
      tensor.tied_to = saved.names.front();
    }
  }
  for (const auto& [key, saved] : checkpoint->manifest().module_states) {
    std::map<std::string, LazyTensor> parts;
    for (const auto& [name, array] : saved.tensors) parts[name] = lazy(array);
    state.add_module_state(key, saved.json, parts);
  }
  return state;
}

/// Adds the file's tensors, but none that `index` puts in another file. Returns its header's size.
std::int64_t add_part(StateDict& state, const fs::path& folder, const std::string& part,
                      const std::map<std::string, std::string>& index) {
  // The file stays open, so it can still be read after an export has replaced it.
  const auto file = std::make_shared<File>(File::open(folder / part));
  const SafetensorsHeader header = SafetensorsHeader::read(*file);
  for (const auto& [name, stored] : header.tensors) {
    if (const auto listed = index.find(name); listed != index.end() && listed->second != part) continue;
    if (state.tensors.contains(name)) {
      throw FileError(file->path(), text("holds {}, and so does another part.", shortened(name)));
    }
    LazyTensor& tensor =
        state.tensors[name] = {stored.dtype, stored.shape, [file, where = stored] {
                                 return where.read(*file, 0, element_count(where.shape)).view(where.shape);
                               }};
    tensor.is_buffer = header.metadata.contains(std::string(kBufferKey) + name);
    if (const auto tie = header.metadata.find(std::string(kTiedKey) + name); tie != header.metadata.end()) {
      tensor.tied_to = tie->second;
    }
    if (stored.dtype != c10::ScalarType::Undefined) {
      tensor.place = {file, stored.begin, stored.dtype};
      continue;
    }
    tensor.unknown_dtype = stored.dtype_name;
    tensor.unknown_bytes = stored.end - stored.begin;
  }
  for (const auto& [key, value] : header.metadata) {
    // Exports of 0.1 have only the other keys.
    state.as_in_memory = state.as_in_memory || key.starts_with("shardline.");
    if (!key.starts_with(kModuleStateKey)) continue;
    as_json_file(file->path(), [&, &source = value] { parse_json(source); });
    state.module_json[key.substr(kModuleStateKey.size())] = value;
  }
  return header.bytes;
}

StateDict read_parts(const fs::path& source, const std::set<std::string>& parts,
                     const std::map<std::string, std::string>& index = {}) {
  if (parts.size() > kMostParts) throw FileError(source, text("is over the limit of {} parts.", kMostParts));
  StateDict state;
  std::int64_t header_bytes = 0;
  for (const std::string& part : parts) {
    header_bytes += add_part(state, source.parent_path(), part, index);
    if (header_bytes > kMostHeaderBytes) {
      throw FileError(source,
                      text("has parts whose headers are over the limit of {} MiB.", kMostHeaderBytes >> 20));
    }
  }
  for (const auto& [name, part] : index) {
    if (state.tensors.contains(name)) continue;
    throw FileError(source.parent_path() / part,
                    text("lacks {}, which {} says it holds. The two are not of the same save.",
                         shortened(name), source.filename().string()));
  }
  return state;
}

/// For "model-00002-of-00003.safetensors", the names of all three. For any other name, itself.
std::set<std::string> all_parts_like(const std::string& name) {
  constexpr std::string_view kEnd = "-00000-of-00000.safetensors";
  if (name.size() < kEnd.size()) return {name};
  const std::string stem = name.substr(0, name.size() - kEnd.size());
  int count = 0;
  const char* digits = name.data() + stem.size() + kEnd.rfind('-') + 1;
  std::from_chars(digits, digits + 5, count);
  std::set<std::string> parts;
  for (int part = 1; part <= count; ++part)
    parts.insert(text("{}-{:05}-of-{:05}.safetensors", stem, part, count));
  return parts.contains(name) ? parts : std::set{name};
}

/// In the hub's cache, a model's folder holds revisions, and refs/main names the usual one.
fs::path hub_snapshot_or(const fs::path& folder) {
  if (!is_folder(folder / "snapshots") || !exists_now(folder / "refs/main")) return folder;
  const File reference = File::open(folder / "refs/main");
  const std::string revision =
      split_at(reference.read(0, std::min<std::int64_t>(reference.size(), 200)), '\n').front();
  return revision.find_first_not_of("0123456789abcdef") == std::string::npos ? folder / "snapshots" / revision
                                                                             : folder;
}

/// A Lightning checkpoint is a pickle, so the strategy leaves what we read in a folder beside it. That
/// folder has the file's last bytes, a zip's checksums, so that it never stands for another save.
fs::path lightning_shards_or(const fs::path& file) {
  std::error_code ignored;
  if (!fs::is_regular_file(file, ignored)) return file;
  fs::path shards = fs::canonical(file) += ".shards";
  if (!exists_now(shards / "ckpt-tail")) return file;
  const auto tail_of = [](const fs::path& path) {
    const File opened = File::open(path);
    const std::int64_t count = std::min<std::int64_t>(opened.size(), 1024);
    return opened.read(opened.size() - count, count);
  };
  return tail_of(file) == tail_of(shards / "ckpt-tail") ? shards : file;
}

/// The index or the single file that stands for the model in a folder.
fs::path model_file_in(const fs::path& folder) {
  // Diffusers keeps variants, such as fp16, beside these.
  constexpr std::string_view kOfDiffusers = "diffusion_pytorch_model.safetensors";
  constexpr std::string_view kIndexOfDiffusers = "diffusion_pytorch_model.safetensors.index.json";
  for (const std::string_view usual : {kModelFileName, kModelIndexName, kOfDiffusers, kIndexOfDiffusers}) {
    if (exists_now(folder / usual)) return folder / usual;
  }
  const std::vector<std::string> names = names_in(folder);
  for (const std::string_view ending : {".safetensors.index.json", ".safetensors"}) {
    std::vector<std::string> found;
    std::ranges::copy_if(names, std::back_inserter(found), [&](const std::string& name) {
      return name.ends_with(ending) && !name.starts_with('.');
    });
    if (found.empty()) continue;
    const std::set<std::string> parts = all_parts_like(found.front());
    const auto other =
        std::ranges::find_if(found, [&](const std::string& name) { return !parts.contains(name); });
    if (other == found.end()) return folder / found.front();
    throw FileError(
        folder, text("holds both {} and {}. Give the path of the one that you mean.", found.front(), *other));
  }
  // Where the manifest is not recognised as ours, its reader says what is wrong with it.
  if (std::ranges::any_of(names, is_data_folder)) Manifest::read(folder);
  const bool pickled =
      std::ranges::any_of(names, [](const std::string& name) { return name.starts_with("pytorch_model"); });
  throw FileError(
      folder,
      text("holds no checkpoint or model: it has no {} and no .safetensors file.{}", kManifestName,
           pickled
               ? " Its pytorch_model files are pickles, which only Python's weights= and load_weights read."
               : ""));
}

}  // namespace

void warn_of_one_copy(const std::string& name, const fs::path& place) {
  TORCH_WARN(
      text("{} is rank_local, and the weights in {} have rank 0's copy of it. Only the engine's save() and "
           "load() keep each rank's own.",
           shortened(name), place.string()));
}

std::map<std::string, std::string> read_index(const fs::path& index) {
  const std::string source = read_json_text(index);
  std::map<std::string, std::string> files;
  as_json_file(index, [&] {
    const json root = parse_json(source);
    if (!root.contains("weight_map")) {
      throw FileError(index,
                      "has no weight_map, so it is no index of a split model. Give the model's folder.");
    }
    object_of(root.at("weight_map")).get_to(files);
  });
  for (const std::string& file : std::views::values(files)) {
    const fs::path path = fs::path(file).lexically_normal();
    if (file.empty() || file.find('\0') != std::string::npos || path.is_absolute() || *path.begin() == ".." ||
        file.find("../") != std::string::npos) {
      throw FileError(index, text("names '{}', which is no file inside its folder.", shortened(file)));
    }
  }
  return files;
}

std::optional<fs::path> checkpoint_at(const fs::path& source) {
  fs::path folder =
      source.filename() == kManifestName ? folder_of(source) : hub_snapshot_or(lightning_shards_or(source));
  if (is_folder(folder) && has_our_manifest(folder)) return folder;
  return std::nullopt;
}

bool is_checkpoint(const fs::path& source) {
  return lightning_shards_or(source) != source || checkpoint_at(source);
}

StateDict read_state_dict(const fs::path& source, const ModelReadOptions& options) {
  return despite_replacement([&] {
    // The file's weights, where they are not the engine's, as under weight averaging.
    if (const fs::path shards = lightning_shards_or(source);
        shards != source && exists_now(shards / kModelFileName))
      return read_parts(shards / kModelFileName, {std::string(kModelFileName)});
    if (const auto checkpoint = checkpoint_at(source)) return checkpoint_weights(*checkpoint, options);
    const fs::path file = is_folder(source) ? model_file_in(hub_snapshot_or(source)) : source;
    const std::string name = file.filename();
    if (file.extension() != ".json") {
      return read_parts(file, options.whole_model || file != source ? all_parts_like(name) : std::set{name});
    }
    const std::map<std::string, std::string> index = read_index(file);
    const auto parts = std::views::values(index);
    return read_parts(file, {parts.begin(), parts.end()}, index);
  });
}

std::vector<std::string> StateDict::scales() const {
  const auto layer_of = [](const std::string& name) { return name.substr(0, name.rfind('.') + 1); };
  std::set<std::string> packed;
  for (const auto& [name, tensor] : tensors) {
    const bool known = tensor.dtype != c10::ScalarType::Undefined;
    if (known && tensor.shape.size() > 1 &&
        (tensor.dtype == c10::kInt || c10::elementSize(tensor.dtype) == 1))
      packed.insert(layer_of(name));
  }
  std::vector<std::string> found;
  for (const std::string& name : std::views::keys(tensors)) {
    const std::string layer = layer_of(name);
    const bool is_scale = name.find("scale", layer.size()) != std::string::npos || name.ends_with(".SCB");
    if (name.ends_with("weight.absmax") || (is_scale && packed.contains(layer))) found.push_back(name);
  }
  return found;
}

void StateDict::add_module_state(const std::string& key, const std::string& json,
                                 const std::map<std::string, LazyTensor>& parts) {
  if (!json.empty()) module_json[key] = json;
  for (const auto& [name, part] : parts) {
    (tensors[json.empty() ? key : key + "/" + name] = part).is_buffer = true;
  }
}

std::optional<Payload> StateDict::take_module_state(const std::string& key) {
  const auto stored_json = module_json.extract(key);
  const std::string prefix = stored_json ? key + "/" : key;
  Payload state{stored_json ? stored_json.mapped() : ""};
  for (auto at = tensors.lower_bound(prefix);
       at != tensors.end() && at->second.read &&
       (stored_json ? at->first.starts_with(prefix) : at->first == key);
       at = tensors.erase(at)) {
    state.tensors[at->first.substr(prefix.size())] = at->second.read();
  }
  if (!stored_json && state.tensors.empty()) return std::nullopt;
  return state;
}

}  // namespace shardline

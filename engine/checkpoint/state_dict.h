// A model's weights alone, as a model, a checkpoint or ordinary .safetensors files hold them.
#pragma once

#include "engine/checkpoint/manifest.h"
#include "engine/checkpoint/payload.h"
#include "engine/checkpoint/safetensors.h"
#include "engine/model/file_tensor.h"

namespace shardline {

/// A tensor that is read only when it is needed.
struct LazyTensor {
  c10::ScalarType dtype;  ///< Undefined if torch has none for it.
  std::vector<std::int64_t> shape;
  std::function<at::Tensor()> read;  ///< Empty for a frozen weight that a checkpoint left out.
  bool is_buffer = false;            ///< Where the source says so.
  std::string tied_to{};             ///< The tensor's first name, if this is a later one.
  Digests digests{};                 ///< Of a weight that was left out.
  std::string unknown_dtype{};       ///< The file's name for an undefined dtype.
  std::int64_t unknown_bytes = 0;
  Packing packing{};  ///< That it had in a checkpoint's run. The digests are of the rounded values.
  std::optional<FileTensor> place{};  ///< If `read` gives just what lies there.

  [[nodiscard]] std::int64_t bytes() const {
    return dtype == c10::ScalarType::Undefined ? unknown_bytes : byte_count(dtype, shape);
  }
};

/// A module's extra state with the key K is the tensor K, or else JSON with the tensors K/<name>.
struct StateDict {
  std::map<std::string, LazyTensor> tensors;
  std::map<std::string, std::string> module_json;
  /// The engine took it from a model in memory, so it has the names and layouts that the model computes with.
  bool as_in_memory = false;

  /// The scales of quantised layers: tensors that are so named, beside one of integers or 8-bit floats.
  [[nodiscard]] std::vector<std::string> scales() const;

  /// Takes an empty `json` for a state that is just the tensor with the empty name.
  void add_module_state(const std::string& key, const std::string& json,
                        const std::map<std::string, LazyTensor>& parts);
  /// Reads the state and removes it. Nothing if there is none.
  std::optional<Payload> take_module_state(const std::string& key);
};

// The keys of a .safetensors file's metadata that an export writes, each followed by a name.
constexpr std::string_view kTiedKey = "shardline.tied/";
constexpr std::string_view kBufferKey = "shardline.buffer/";
constexpr std::string_view kModuleStateKey = "shardline.module_state/";
constexpr std::string_view kAsInMemoryKey = "shardline.as_in_memory";  // followed by nothing

// What Transformers looks for in a folder, in this order.
constexpr std::string_view kModelFileName = "model.safetensors";
constexpr std::string_view kModelIndexName = "model.safetensors.index.json";

struct ModelReadOptions {
  bool verify = true;        ///< Checks a checkpoint's weights at once, and not each when it is read.
  bool masters = false;      ///< Gives a checkpoint's weights the dtype of their master weights.
  bool whole_model = false;  ///< Takes one part of a split model to mean all of its parts.
};

/// From a checkpoint, a .safetensors file, an index, or a folder with one of these. Only headers
/// are read until a tensor is asked for. Throws FileError.
StateDict read_state_dict(const std::filesystem::path& source, const ModelReadOptions& options = {});

/// The folder of the checkpoint that `source` stands for, if it is one.
std::optional<std::filesystem::path> checkpoint_at(const std::filesystem::path& source);

/// The same, or a Lightning file that has only its weights beside it.
bool is_checkpoint(const std::filesystem::path& source);

/// The file of each tensor that an index lists. Throws FileError.
std::map<std::string, std::string> read_index(const std::filesystem::path& index);

struct ExportForm {
  std::int64_t max_shard_bytes = 0;  ///< Zero for no limit.
  /// The contents, by name, of files that a folder needs beside the weights.
  std::function<std::map<std::string, std::string>()> folder_files{};
};

/// Replaces `target` atomically. With `max_shard_bytes`, or if `target` is a folder or ends in a
/// slash, it writes a folder as Transformers does. A tied weight is written under each of its names,
/// which is what a strict load_state_dict expects. `patience` is for another writer, in seconds.
void write_state_dict(const StateDict& state, const std::filesystem::path& target,
                      const ExportForm& form = {}, double patience = 60);

/// Says that `place` has, or gives, only rank 0's copy of the local tensor or layer `name`.
void warn_of_one_copy(const std::string& name, const std::filesystem::path& place);

}  // namespace shardline

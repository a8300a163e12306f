// The checkpoint format of docs/reference/checkpoint-format.md, as plain data. All versions are read into it.
#pragma once

#include <c10/core/ScalarType.h>

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/plan/options.h"
#include "engine/shard/encoding.h"

namespace shardline {

/// Version 3 adds local tensors to 2, 4 packed weights, and 5 encoded arrays. A checkpoint has the lowest
/// that it needs.
constexpr int kFormatVersion = 5;
constexpr std::string_view kManifestName = "manifest.json";
constexpr std::string_view kFormatName = "shardline-checkpoint";
/// Each save writes into a new data folder, named by this and a random token.
constexpr std::string_view kDataFolderPrefix = "shardline-";
/// In every rank's file: torch's generators for the CPU and the device, and the language's own.
inline constexpr std::array kRandomKeys{"random/cpu", "random/device", "random/host"};
/// In every rank's file since version 2: the checksums of its other tensors, sorted by name.
constexpr const char* kChecksumsKey = "checksums";

/// In every rank's file: the bytes of a local tensor's SavedTensor::values.
inline std::string values_key(const std::string& name) { return "values/0/" + name; }
std::string rank_file_name(int rank);
bool is_data_folder(std::string_view name);

/// A range of an array's elements, which one rank's file holds as a flat tensor.
struct Piece {
  std::int64_t begin = 0;
  std::int64_t end = 0;
  int file = 0;
};

/// Consecutive pieces of one length in evenly spaced files. A bucket's shards make one series,
/// which keeps the manifest's size independent of the number of ranks.
struct PieceSeries {
  std::int64_t begin = 0;
  std::int64_t length = 0;
  std::int64_t count = 1;
  int first_file = 0;
  int file_step = 0;

  [[nodiscard]] std::int64_t end() const { return begin + length * count; }
  [[nodiscard]] Piece operator[](std::int64_t index) const;
};

/// Elements that are stored in pieces: a weight, a slot of optimizer state, or a tensor of a payload.
struct SavedArray {
  std::string field;  ///< "weight", "state.<slot>", "extra" or "module_state".
  std::string owner;  ///< The name of the parameter, the buffer or the payload's tensor.
  c10::ScalarType dtype = c10::kFloat;
  std::vector<std::int64_t> shape{};
  std::vector<std::int64_t> dim_order{};  ///< Outermost first. Pieces count the elements in this order.
  std::vector<PieceSeries> series{};      ///< In order. They cover the array exactly.
  Encoding encoding = Encoding::none;     ///< If it has one, each piece is stored as its bytes.

  /// The name, in its file, of the piece that starts at `begin`.
  [[nodiscard]] std::string key(std::int64_t begin) const;
  /// What its file holds for a piece of `count` elements.
  [[nodiscard]] c10::ScalarType stored_dtype() const {
    return encoding == Encoding::none ? dtype : c10::kByte;
  }
  [[nodiscard]] std::int64_t stored_count(std::int64_t count) const {
    return encoding == Encoding::none ? count : bytes_holding(encoding, {0, count}).count;
  }
  /// Takes pieces in any order.
  void set_pieces(std::vector<Piece> pieces);
  /// Calls `visit` with each piece that holds any of the range.
  void for_each_piece(std::int64_t begin, std::int64_t end,
                      const std::function<void(const Piece&)>& visit) const;
};

/// Checksums of a tensor's elements in row-major order, by the name of the dtype that they were cast to.
using Digests = std::map<std::string, std::uint32_t>;

/// A parameter or a buffer.
struct SavedTensor {
  std::vector<std::string> names{};  ///< In the model's state dict: several if tied, none if outside it.
  bool is_buffer = false;
  std::vector<std::int64_t> shape{};
  c10::ScalarType dtype = c10::kFloat;  ///< In the model.
  std::optional<SavedArray> weight{};   ///< The master weight, if it has one. Absent if it was left out.
  Digests digests{};                    ///< Of a frozen weight that was left out.
  int optimizer = -1;                   ///< Negative outside the optimizers, and then so is `group`.
  int group = -1;
  std::int64_t steps = 0;
  std::string values{};  ///< The optimizer's state that is no tensor. JSON, or empty.
  std::map<std::string, SavedArray> slots{};
  bool trained = false;  ///< A step of the run may have changed it, so no base model has its values.
  /// Each rank has its own. Its arrays lie in file 0, and every other file has pieces of the same names.
  bool local = false;
  Packing packing{};  ///< If it has one, `weight` is the packed bytes.
};

/// The user's `extra`, or a module's extra state.
struct SavedPayload {
  std::string json;
  std::map<std::string, SavedArray> tensors{};
};

struct SavedOptimizer {
  std::string name;    ///< Of its class.
  std::string groups;  ///< A JSON array of each group's settings.
};

struct SavedFile {
  std::int64_t bytes = 0;
  std::uint32_t header_checksum = 0;
  /// By key. Version 1 lists every tensor's here, and version 2 only that of kChecksumsKey.
  std::map<std::string, std::uint32_t> checksums{};
};

/// How far a run has got.
struct RunProgress {
  std::int64_t steps = 0;
  double weight_unit = 1;  ///< What fp16 divides the losses' weights by.
};

struct Manifest {
  int version = kFormatVersion;
  std::string folder;
  std::vector<SavedFile> files;
  std::map<std::string, SavedTensor> tensors;
  std::vector<SavedOptimizer> optimizers;
  int stage = 0;
  std::string precision;
  Quantize quantize = Quantize::none;
  std::string device;  ///< Its type, which the device's random state belongs to.
  RunProgress progress;
  double loss_scale = 1;
  int good_steps = 0;
  std::int64_t applied_steps = 0;
  SavedPayload extra{"null"};
  std::map<std::string, SavedPayload> module_states;  ///< By their keys in the state dict.

  /// Every array, in an order that depends on their names alone.
  [[nodiscard]] std::vector<const SavedArray*> arrays() const;

  /// The name of the first local tensor, if there is any.
  [[nodiscard]] std::optional<std::string> first_local() const;

  [[nodiscard]] std::string serialize() const;
  /// Throws Malformed, or NewerFormat.
  static Manifest parse(std::string_view source);
  /// These throw FileError.
  static std::string text_in(const std::filesystem::path& checkpoint);
  static Manifest parse(std::string_view source, const std::filesystem::path& checkpoint);
  static Manifest read(const std::filesystem::path& checkpoint) {
    return parse(text_in(checkpoint), checkpoint);
  }
};

/// Whether `folder` has a manifest.json that is shardline's, be it whole or damaged.
bool has_our_manifest(const std::filesystem::path& folder);

struct NewerFormat : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace shardline

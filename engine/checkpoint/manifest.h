// The checkpoint format of docs/checkpoints.md, as plain data.
#pragma once

#include <c10/core/ScalarType.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "engine/checkpoint/field.h"

namespace shardline {

constexpr int kFormatVersion = 1;
constexpr std::string_view kManifestName = "manifest.json";
constexpr std::string_view kFormatName = "shardline-checkpoint";
/// Each save writes into a new folder: this, and a random token.
constexpr std::string_view kDataFolderPrefix = "shardline-";

std::string rank_file_name(int rank);
bool is_data_folder(std::string_view name);

/// A range of one field's elements, in one rank's file.
struct Piece {
  Field field = Field::weight;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  int file = 0;
  std::uint32_t checksum = 0;

  /// Its name inside the file.
  [[nodiscard]] std::string key(const std::string& tensor) const;
  static void fields(auto& self, auto& visit) {
    visit(self.field, self.begin, self.end, self.file, self.checksum);
  }
};

struct SavedTensor {
  std::vector<std::string> names;  ///< In the model's state dict: several if tied, none if outside.
  bool is_buffer = false;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> order;             ///< Of the dimensions, in which ranges count the elements.
  c10::ScalarType dtype = c10::kFloat;         ///< In the model.
  c10::ScalarType stored_dtype = c10::kFloat;  ///< In the files.
  int group = -1;                              ///< Negative outside the optimizer.
  std::int64_t steps = 0;
  std::vector<Piece> pieces;  ///< Sorted. Those of a field cover the tensor exactly, or are absent.

  [[nodiscard]] bool has(Field field) const;
};

struct SavedFile {
  std::int64_t bytes = 0;
  std::uint32_t header_checksum = 0;
  std::vector<std::uint32_t> random_checksums;  ///< For each of kRandomKeys.

  static void fields(auto& self, auto& visit) {
    visit(self.bytes, self.header_checksum, self.random_checksums);
  }
};

inline constexpr std::array kRandomKeys{"random/cpu", "random/device", "random/host"};

/// How far a run has got.
struct RunProgress {
  std::int64_t steps = 0;
  double weight_unit = 1;
};

struct Manifest {
  std::string folder;
  std::vector<SavedFile> files;
  std::map<std::string, SavedTensor> tensors;
  int stage = 0;
  std::string precision;
  std::string device;         ///< Its type, which the device's random state belongs to.
  std::string optimizer;      ///< "Adam", "AdamW" or "SGD".
  std::string groups = "[]";  ///< JSON.
  RunProgress progress;
  double loss_scale = 1;
  int good_steps = 0;
  std::string extra = "null";  ///< JSON.

  [[nodiscard]] std::string serialize() const;
  /// Throws Malformed, or NewerFormat.
  static Manifest parse(std::string_view source);
  /// Throws FileError.
  static Manifest read(const std::filesystem::path& checkpoint);
};

struct NewerFormat : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace shardline

#pragma once

#include <set>

#include "engine/checkpoint/manifest.h"
#include "engine/checkpoint/payload.h"
#include "engine/checkpoint/safetensors.h"

namespace shardline {

/// A checkpoint on the disk. It needs no model, and opens only the files that are asked for. While
/// it lives, a save in the same folder leaves its data in place. Every error is a FileError.
class StoredCheckpoint {
 public:
  /// The checkpoint that is in `folder` now.
  static StoredCheckpoint open(const std::filesystem::path& folder);
  StoredCheckpoint(std::filesystem::path folder, Manifest manifest);

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }

  /// From here on, the manifest's local tensors are those of that rank. At first they are rank 0's.
  void take_local_from(int index);

  /// Checks the pieces that hold any of the range, once each.
  void verify(const SavedArray& array, std::int64_t begin, std::int64_t end);
  void verify(const SavedArray& array);
  void verify_all();

  /// Hands the range to `take` in flat chunks, each with the index of its first element. They do not depend
  /// on the pieces, so a block of small state is never written in two parts.
  void read(const SavedArray& array, std::int64_t begin, std::int64_t end,
            const std::function<void(std::int64_t, const at::Tensor&)>& take);
  /// These four verify what they return.
  at::Tensor read_whole(const SavedArray& array);
  /// Of a tensor that was not left out. A packed one is unpacked.
  at::Tensor read_weight(const SavedTensor& tensor);
  Payload read_payload(const SavedPayload& saved);
  /// A rank's states, for each of kRandomKeys.
  std::vector<at::Tensor> random_states(int index);

 private:
  struct Contents {
    std::map<std::string, StoredTensor> tensors;
    std::map<std::string, std::uint32_t> checksums;
    std::set<const StoredTensor*> verified{};
  };

  [[nodiscard]] std::filesystem::path path_of(int index) const;
  const File& file(int index);
  Contents& contents(int index);
  /// The flat tensor `key` in a rank's file.
  const StoredTensor& find(int index, const std::string& key, c10::ScalarType dtype);
  const StoredTensor& find(const SavedArray& array, const Piece& piece);
  /// The bytes `key` in a rank's file, verified.
  at::Tensor read_bytes(int index, const std::string& key);
  void check(int index, const std::string& key, const StoredTensor& stored);

  std::filesystem::path folder_;
  Manifest manifest_;
  File locked_;  ///< Rank 0's file, whose lock stands for the whole data folder.
  std::map<int, File> open_;
  std::map<int, Contents> contents_;
};

/// Repeats `read` if it fails because a writer replaced the files meanwhile. Each save and split
/// export names its files anew, so the same error twice in a row is no such case.
template <class Read>
auto despite_replacement(const Read& read) {
  constexpr int kMostAttempts = 100;
  std::string last;
  for (int attempt = 1;; ++attempt) {
    try {
      return read();
    } catch (const FileError& error) {
      if (std::exchange(last, error.what()) == error.what() || attempt == kMostAttempts) throw;
    }
  }
}

}  // namespace shardline

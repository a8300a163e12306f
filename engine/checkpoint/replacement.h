// How a checkpoint on the disk is replaced.
//
// A save makes a new data folder with an empty manifest.next in it. Each rank writes its file there.
// Rank 0 then fills manifest.next and renames it to the checkpoint's manifest.json.
//
// Saves take turns under a lock, but their safety does not need it. Whoever removes a data folder
// first removes its manifest.next, so that the rename can no longer succeed, and only then reads
// from manifest.json whether the folder is in use.
#pragma once

#include "engine/checkpoint/manifest.h"
#include "engine/checkpoint/safetensors.h"
#include "engine/util/file_lock.h"

namespace shardline {

/// Rank 0's part. Without commit(), the old checkpoint stays and the new data is removed.
class Replacement {
 public:
  /// Waits up to `patience` seconds for another job's save. Every error is a FileError.
  Replacement(std::filesystem::path checkpoint, double patience);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  [[nodiscard]] const std::filesystem::path& data_folder() const { return data_; }
  void commit(const Manifest& manifest);

 private:
  std::filesystem::path checkpoint_;
  std::filesystem::path data_;
  std::optional<WriterLock> lock_;
  std::optional<File> next_manifest_;
};

/// Any rank can make sure that a save is never committed, even on a full disk. Returns whether
/// this call was the one that did.
bool cancel_save(const std::filesystem::path& data_folder);
bool is_cancelled(const std::filesystem::path& data_folder);
/// The error for a save that was cancelled by no rank of this job.
FileError cancelled_by_another_job(const std::filesystem::path& data_folder);

/// What the manifest needs to know of a rank's file once it is on the disk.
struct Receipt {
  std::int64_t bytes = 0;
  std::uint32_t header_checksum = 0;
  std::uint32_t table_checksum = 0;

  [[nodiscard]] SavedFile saved_file() const {
    return {bytes, header_checksum, {{kChecksumsKey, table_checksum}}};
  }
  static void fields(auto& self, auto& visit) {
    visit(self.bytes, self.header_checksum, self.table_checksum);
  }
};

/// Adds the table of checksums, and returns once the file is on the disk.
Receipt write_rank_file(const std::filesystem::path& data_folder, int rank,
                        std::vector<OutgoingTensor> tensors);
/// Where a rank leaves its receipt during a background save.
std::filesystem::path receipt_path(const std::filesystem::path& data_folder, int rank);

}  // namespace shardline

#include "engine/checkpoint/replacement.h"

#include <ATen/ops/from_blob.h>

#include <charconv>

#include "engine/util/paths.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kNextManifest = "manifest.next";

/// Those that a save writes for its ranks, with rank 0's data first.
std::vector<fs::path> rank_files_in(const fs::path& data) {
  std::vector<fs::path> files;
  for (const std::string& name : names_in(data)) {
    int rank = 0;
    std::from_chars(name.data() + name.find('-') + 1, name.data() + name.size(), rank);
    if (name == rank_file_name(rank) || data / name == receipt_path(data, rank)) files.push_back(data / name);
  }
  std::ranges::partition(files, [](const fs::path& file) { return file.filename() == rank_file_name(0); });
  return files;
}

/// True also if the manifest cannot be read, since any folder may then be the last good one.
bool may_be_in_use(const fs::path& data) {
  const fs::path checkpoint = data.parent_path();
  try {
    return exists_now(checkpoint / kManifestName) && Manifest::read(checkpoint).folder == data.filename();
  } catch (const std::exception&) {
    return true;
  }
}

/// Files that are not ours stay, and so does a folder that holds any. Data that is being read, or
/// that cannot be removed, is left for the next save.
void remove_unused_data(const fs::path& checkpoint, const fs::path& known_in_use = {}) {
  for (const std::string& name : names_in(checkpoint)) {
    const fs::path data = checkpoint / name;
    std::error_code ignored;
    if (!is_data_folder(name) || data == known_in_use || fs::is_symlink(data, ignored)) continue;
    // Listed first: a save writes these after it has made its manifest.next, so if any is listed,
    // that save is either cancelled here or committed already.
    const std::vector<fs::path> files = rank_files_in(data);
    cancel_save(data);
    if (may_be_in_use(data)) continue;
    if (const auto no_readers = lock_for_removal(data / rank_file_name(0))) {
      for (const fs::path& file : files) ::unlink(file.c_str());
    }
    ::rmdir(data.c_str());
  }
}

}  // namespace

Replacement::Replacement(fs::path checkpoint, double patience)
    : checkpoint_(std::move(checkpoint)),
      data_(checkpoint_ / (std::string(kDataFolderPrefix) + random_token())) {
  make_folders(checkpoint_);
  if (exists_now(checkpoint_ / kManifestName) && !has_our_manifest(checkpoint_)) {
    throw FileError(checkpoint_ / kManifestName,
                    "is not shardline's, and a save would replace it. Move it, or save in another folder.");
  }
  lock_.emplace(checkpoint_ / kManifestName, patience);
  remove_unused_data(checkpoint_);
  make_folders(data_);
  next_manifest_ = File::create(data_ / kNextManifest);
}

Replacement::~Replacement() {
  if (!next_manifest_) return;
  next_manifest_.reset();
  remove_unused_data(checkpoint_);  // a full disk gets its room back
}

void Replacement::commit(const Manifest& manifest) {
  if (is_cancelled(data_)) throw cancelled_by_another_job(data_);
  next_manifest_->append(manifest.serialize());
  next_manifest_->commit();
  move_file(data_ / kNextManifest, checkpoint_ / kManifestName);
  next_manifest_.reset();
  remove_unused_data(checkpoint_, data_);
}

bool cancel_save(const fs::path& data_folder) { return ::unlink((data_folder / kNextManifest).c_str()) == 0; }

bool is_cancelled(const fs::path& data_folder) { return !exists_now(data_folder / kNextManifest); }

FileError cancelled_by_another_job(const fs::path& data_folder) {
  return {data_folder.parent_path(),
          "was changed during the save, probably by another job. Give each job a folder of its own."};
}

Receipt write_rank_file(const fs::path& data_folder, int rank, std::vector<OutgoingTensor> tensors) {
  // The table is bytes and comes last, so it is written when all other checksums are known.
  std::vector<std::uint32_t> table;
  const std::int64_t table_bytes = std::ssize(tensors) * 4;
  const auto fill_table = [&] {
    for (std::size_t i = 0; i + 1 < tensors.size(); ++i) table.push_back(tensors[i].checksum);
    return at::from_blob(table.data(), {table_bytes}, c10::kByte);
  };
  std::ranges::sort(tensors, {}, &OutgoingTensor::name);
  tensors.push_back({kChecksumsKey, c10::kByte, {table_bytes}, producer_of(fill_table, {0})});

  File file = File::create(data_folder / rank_file_name(rank));
  const std::uint32_t header_checksum = write_safetensors(file, tensors);
  file.commit();
  sync_folder(data_folder);
  return {file.size(), header_checksum, tensors.back().checksum};
}

fs::path receipt_path(const fs::path& data_folder, int rank) {
  return (data_folder / rank_file_name(rank)).replace_extension("receipt");
}

}  // namespace shardline

#include "engine/checkpoint/stored.h"

#include <ATen/ops/empty.h>

#include "engine/checkpoint/json.h"
#include "engine/device/view.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

const StoredTensor& find(const SafetensorsFile& file, const std::string& key, c10::ScalarType dtype) {
  const auto found = file.tensors().find(key);
  if (found == file.tensors().end() || found->second.dtype != dtype || found->second.shape.size() != 1) {
    throw FileError(file.path(), text("is damaged: it lacks {}.", key));
  }
  return found->second;
}

void check(const SafetensorsFile& file, const StoredTensor& stored, std::uint32_t checksum,
           const std::string& key) {
  if (file.checksum(stored) != checksum) {
    throw FileError(file.path(), text("is damaged: the checksum of {} does not match. Restore it from a "
                                      "copy, or use another checkpoint.",
                                      key));
  }
}

}  // namespace

StoredCheckpoint::StoredCheckpoint(std::filesystem::path folder)
    : folder_(std::move(folder)), manifest_(Manifest::read(folder_)) {
  if (std::error_code error; std::filesystem::is_symlink(folder_ / manifest_.folder, error)) {
    throw FileError(folder_ / manifest_.folder,
                    "is a symbolic link, which may lead out of the checkpoint. Copy the folder itself.");
  }
}

const SafetensorsFile& StoredCheckpoint::open(int index) {
  constexpr std::size_t kMostOpen = 256;
  if (const auto found = files_.find(index); found != files_.end()) return found->second;
  if (files_.size() >= kMostOpen) files_.clear();
  const SavedFile& saved = manifest_.files.at(index);
  File file = File::open(folder_ / manifest_.folder / rank_file_name(index), false);
  if (file.size() != saved.bytes) {
    throw FileError(file.path(),
                    text("is damaged{}: it has {} bytes, not {}.",
                         file.size() < saved.bytes ? ", cut short" : "", file.size(), saved.bytes));
  }
  return files_.try_emplace(index, std::move(file), saved.header_checksum).first->second;
}

void StoredCheckpoint::locate(
    const Range& range,
    c10::function_ref<void(const Piece&, const SafetensorsFile&, const StoredTensor&)> visit) {
  const SavedTensor& tensor = manifest_.tensors.at(range.tensor);
  auto piece = std::ranges::upper_bound(tensor.pieces, std::pair(range.field, range.begin), {},
                                        [](const Piece& p) { return std::pair(p.field, p.end); });
  for (; piece != tensor.pieces.end() && piece->field == range.field && piece->begin < range.end; ++piece) {
    const SafetensorsFile& file = open(piece->file);
    const StoredTensor& stored = find(file, piece->key(range.tensor), tensor.stored_dtype);
    if (stored.shape.front() != piece->end - piece->begin) {
      throw FileError(file.path(), text("is damaged: {} has another length than the manifest says.",
                                        piece->key(range.tensor)));
    }
    visit(*piece, file, stored);
  }
}

void StoredCheckpoint::verify(const Range& range) {
  locate(range, [&](const Piece& piece, const SafetensorsFile& file, const StoredTensor& stored) {
    if (verified_.insert(&piece).second) check(file, stored, piece.checksum, piece.key(range.tensor));
  });
}

void StoredCheckpoint::verify_all() {
  for (int file = 0; file < std::ssize(manifest_.files); ++file) random_states(file);
  for (const auto& [name, tensor] : manifest_.tensors) {
    for (const Piece& piece : tensor.pieces) verify({name, piece.field, piece.begin, piece.end});
  }
}

void StoredCheckpoint::read(const Range& range,
                            const std::function<void(std::int64_t, const at::Tensor&)>& take) {
  locate(range, [&](const Piece& piece, const SafetensorsFile& file, const StoredTensor& stored) {
    const std::int64_t chunk = kChunkBytes / static_cast<std::int64_t>(c10::elementSize(stored.dtype));
    const std::int64_t end = std::min(range.end, piece.end);
    for (std::int64_t at = std::max(range.begin, piece.begin); at < end; at += chunk) {
      take(at, file.read(stored, at - piece.begin, std::min(chunk, end - at)));
    }
  });
}

at::Tensor StoredCheckpoint::read_whole(const std::string& name, Field field) {
  const SavedTensor& tensor = manifest_.tensors.at(name);
  const Range all{name, field, 0, element_count(tensor.shape)};
  verify(all);  // which also shows that the files hold as much as is allocated next
  const at::Tensor flat = at::empty({all.end}, tensor.stored_dtype);
  read(all,
       [&](std::int64_t at, const at::Tensor& chunk) { flat.narrow(0, at, chunk.numel()).copy_(chunk); });
  return flat.as_strided(tensor.shape, strides_for(tensor.shape, tensor.order));
}

std::vector<at::Tensor> StoredCheckpoint::random_states(int index) {
  const SafetensorsFile& file = open(index);
  std::vector<at::Tensor> states;
  for (std::size_t k = 0; k < kRandomKeys.size(); ++k) {
    const StoredTensor& stored = find(file, kRandomKeys[k], c10::kByte);
    if (stored.shape.front() > kLargestJson) {
      throw FileError(file.path(), "is damaged: its random state is over the limit.");
    }
    check(file, stored, manifest_.files[index].random_checksums[k], kRandomKeys[k]);
    states.push_back(file.read(stored, 0, stored.shape.front()));
  }
  return states;
}

}  // namespace shardline

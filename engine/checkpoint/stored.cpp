#include "engine/checkpoint/stored.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "engine/checkpoint/json.h"
#include "engine/device/view.h"
#include "engine/util/file_lock.h"
#include "engine/util/text.h"
#include "engine/weights/packing.h"

namespace shardline {

StoredCheckpoint StoredCheckpoint::open(const std::filesystem::path& folder) {
  return despite_replacement([&] { return StoredCheckpoint(folder, Manifest::read(folder)); });
}

StoredCheckpoint::StoredCheckpoint(std::filesystem::path folder, Manifest manifest)
    : folder_(std::move(folder)), manifest_(std::move(manifest)), locked_(File::open(path_of(0))) {
  // If the lock is taken, the file is about to go, and the next attempt finds the new manifest.
  if (!lock_for_reading(locked_.descriptor())) throw FileError(locked_.path(), "is being replaced.");
}

std::filesystem::path StoredCheckpoint::path_of(int index) const {
  return folder_ / manifest_.folder / rank_file_name(index);
}

const File& StoredCheckpoint::file(int index) {
  constexpr std::size_t kMostOpen = 256;
  if (const auto found = open_.find(index); found != open_.end()) return found->second;
  if (open_.size() >= kMostOpen) open_.clear();
  File opened = File::open(path_of(index));
  if (const std::int64_t bytes = manifest_.files.at(index).bytes; opened.size() != bytes) {
    throw FileError(opened.path(), text("is damaged{}: it has {} bytes, not {}.",
                                        opened.size() < bytes ? ", cut short" : "", opened.size(), bytes));
  }
  return open_.emplace(index, std::move(opened)).first->second;
}

StoredCheckpoint::Contents& StoredCheckpoint::contents(int index) {
  if (const auto found = contents_.find(index); found != contents_.end()) return found->second;
  const SavedFile& saved = manifest_.files.at(index);
  Contents& listed = contents_[index] = {SafetensorsHeader::read(file(index), saved.header_checksum).tensors,
                                         saved.checksums};
  if (manifest_.version == 1) return listed;

  const StoredTensor& table = find(index, kChecksumsKey, c10::kByte);
  std::vector<std::uint32_t> checksums(listed.tensors.size() - 1);
  if (table.shape.front() != std::ssize(checksums) * 4) {
    throw FileError(path_of(index), "is damaged: it does not have a checksum for each tensor.");
  }
  check(index, kChecksumsKey, table);
  file(index).read(table.begin, checksums.data(), table.shape.front());
  auto checksum = checksums.begin();
  for (const auto& [key, tensor] : listed.tensors) {
    if (&tensor != &table) listed.checksums[key] = *checksum++;
  }
  return listed;
}

const StoredTensor& StoredCheckpoint::find(int index, const std::string& key, c10::ScalarType dtype) {
  const auto& tensors = contents(index).tensors;
  const auto found = tensors.find(key);
  if (found == tensors.end() || found->second.dtype != dtype || found->second.shape.size() != 1) {
    throw FileError(path_of(index), text("is damaged: it lacks {}.", shortened(key)));
  }
  return found->second;
}

const StoredTensor& StoredCheckpoint::find(const SavedArray& array, const Piece& piece) {
  const StoredTensor& stored = find(piece.file, array.key(piece.begin), array.stored_dtype());
  if (stored.shape.front() != array.stored_count(piece.end - piece.begin)) {
    throw FileError(path_of(piece.file), text("is damaged: {} has another length than the manifest says.",
                                              shortened(array.key(piece.begin))));
  }
  return stored;
}

void StoredCheckpoint::check(int index, const std::string& key, const StoredTensor& stored) {
  Contents& listed = contents(index);
  if (listed.verified.contains(&stored)) return;
  if (stored.checksum(file(index)) != listed.checksums[key]) {
    throw FileError(path_of(index), text("is damaged: the checksum of {} does not match. Restore it from a "
                                         "copy, or use another checkpoint.",
                                         shortened(key)));
  }
  listed.verified.insert(&stored);
}

void StoredCheckpoint::verify(const SavedArray& array, std::int64_t begin, std::int64_t end) {
  array.for_each_piece(
      begin, end, [&](const Piece& piece) { check(piece.file, array.key(piece.begin), find(array, piece)); });
}

void StoredCheckpoint::verify(const SavedArray& array) { verify(array, 0, element_count(array.shape)); }

void StoredCheckpoint::verify_all() {
  for (auto index = static_cast<int>(manifest_.files.size()); index-- > 0;) {
    random_states(index);
    take_local_from(index);
  }
  for (const SavedArray* array : manifest_.arrays()) verify(*array);
}

void StoredCheckpoint::take_local_from(int index) {
  const auto take = [&](SavedArray& array) {
    for (PieceSeries& series : array.series) series = {series.begin, series.length, series.count, index};
    verify(array);
  };
  for (auto& [name, tensor] : manifest_.tensors) {
    if (!tensor.local) continue;
    if (tensor.weight) take(*tensor.weight);
    for (auto& [slot, array] : tensor.slots) take(array);
    const View values = View::of(read_bytes(index, values_key(name)));
    as_json_file(path_of(index), [&, &json = tensor.values] {
      require_json_limits(json.assign(values.get<char>(), values.count));
    });
  }
}

void StoredCheckpoint::read(const SavedArray& array, std::int64_t begin, std::int64_t end,
                            const std::function<void(std::int64_t, const at::Tensor&)>& take) {
  for_each_chunk(array.dtype, begin, end, [&](std::int64_t at, std::int64_t count) {
    std::vector<at::Tensor> parts;
    array.for_each_piece(at, at + count, [&](const Piece& piece) {
      const std::int64_t first = std::max(at, piece.begin);
      const Run part{first - piece.begin, std::min(at + count, piece.end) - first};
      const Run stored = array.encoding == Encoding::none ? part : bytes_holding(array.encoding, part);
      const at::Tensor values = find(array, piece).read(file(piece.file), stored.begin, stored.count);
      parts.push_back(array.encoding == Encoding::none ? values : decoded(array.encoding, values, part));
    });
    take(at, parts.size() == 1 ? parts.front() : at::cat(parts));
  });
}

at::Tensor StoredCheckpoint::read_whole(const SavedArray& array) {
  verify(array);  // which also shows that the files hold as much as is allocated next
  const at::Tensor flat =
      at::empty({element_count(array.shape)}, at::TensorOptions(array.dtype).device(c10::kCPU));
  array.for_each_piece(0, flat.numel(), [&](const Piece& piece) {
    if (array.encoding != Encoding::none) {
      return read(array, piece.begin, piece.end, [&](std::int64_t at, const at::Tensor& values) {
        flat.narrow(0, at, values.numel()).copy_(values);
      });
    }
    const StoredTensor& stored = find(array, piece);
    file(piece.file).read(stored.begin, flat.narrow(0, piece.begin, 1).data_ptr(), stored.end - stored.begin);
  });
  return tensor_over(flat.storage(), array.dtype, array.shape, strides_for(array.shape, array.dim_order));
}

at::Tensor StoredCheckpoint::read_weight(const SavedTensor& tensor) {
  const at::Tensor stored = read_whole(tensor.weight.value());
  return tensor.packing ? unpacked(stored, tensor.packing, tensor.shape) : stored;
}

Payload StoredCheckpoint::read_payload(const SavedPayload& saved) {
  Payload payload{saved.json};
  for (const auto& [name, array] : saved.tensors) payload.tensors[name] = read_whole(array);
  return payload;
}

std::vector<at::Tensor> StoredCheckpoint::random_states(int index) {
  std::vector<at::Tensor> states;
  for (const char* key : kRandomKeys) states.push_back(read_bytes(index, key));
  return states;
}

at::Tensor StoredCheckpoint::read_bytes(int index, const std::string& key) {
  const StoredTensor& stored = find(index, key, c10::kByte);
  if (stored.shape.front() > kLargestJson) {
    throw FileError(path_of(index), text("is damaged: its {} is over the limit.", shortened(key)));
  }
  check(index, key, stored);
  return stored.read(file(index), 0, stored.shape.front());
}

}  // namespace shardline

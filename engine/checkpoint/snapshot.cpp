#include "engine/checkpoint/snapshot.h"

#include <ATen/ops/from_blob.h>
#include <sys/mman.h>

#include "engine/checkpoint/json.h"
#include "engine/util/host_memory.h"
#include "engine/util/text.h"

namespace shardline {

Snapshot::~Snapshot() {
  if (start_ != nullptr) ::munmap(start_, bytes_);
}

void Snapshot::reserve(std::int64_t bytes) {
  if (bytes <= bytes_) return;
  void* const start = start_ == nullptr
                          ? ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                          : ::mremap(start_, bytes_, bytes, MREMAP_MAYMOVE);
  if (start == MAP_FAILED) {
    throw Error(text("a background save needs {} of host memory, which is not free. Use a blocking save.",
                     bytes_text(static_cast<double>(bytes))));
  }
  start_ = static_cast<char*>(start);
  bytes_ = bytes;
  ::madvise(start_, bytes_, MADV_WIPEONFORK);  // a data loader's new workers must not keep the pages
}

void Snapshot::take(std::vector<OutgoingTensor>& tensors) {
  constexpr std::int64_t kAlignment = 64;
  std::vector<std::int64_t> offsets{0};
  for (const OutgoingTensor& tensor : tensors) {
    offsets.push_back(offsets.back() +
                      (byte_count(tensor.dtype, tensor.shape) / kAlignment + 1) * kAlignment);
  }
  reserve(offsets.back());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    OutgoingTensor& tensor = tensors[i];
    const Producer copy = [first = start_ + offsets[i], dtype = tensor.dtype](std::int64_t at,
                                                                              std::int64_t count) {
      return at::from_blob(first + byte_count(dtype, {at}), {count}, dtype);
    };
    for_each_chunk(tensor.dtype, 0, element_count(tensor.shape), [&](std::int64_t at, std::int64_t count) {
      fault_in(start_ + offsets[i] + byte_count(tensor.dtype, {at}), byte_count(tensor.dtype, {count}));
      copy(at, count).copy_(tensor.produce(at, count));
    });
    tensor.produce = copy;
  }
}

void Snapshot::release() const { ::madvise(start_, bytes_, MADV_FREE); }

}  // namespace shardline

#include "engine/model/file_tensor.h"

#include <ATen/ops/empty.h>

#include "engine/util/host_memory.h"

namespace shardline {

void FileTensor::read(std::int64_t first, const at::Tensor& to) const {
  const auto size = static_cast<std::int64_t>(c10::elementSize(dtype));
  // On the CPU a chunk stays in the processor's cache. A copy to a GPU makes the host wait, so it is larger.
  const std::int64_t chunk = (to.is_cpu() ? 1 << 20 : 16 << 20) / size;
  const bool in_place = to.is_cpu() && to.scalar_type() == dtype;
  const at::Tensor staging =
      in_place ? at::Tensor() : at::empty({std::min(chunk, to.numel())}, at::TensorOptions(dtype));
  for (std::int64_t at = 0; at < to.numel(); at += chunk) {
    const at::Tensor part = to.narrow(0, at, std::min(chunk, to.numel() - at));
    if (to.is_cpu()) fault_in(part.data_ptr(), static_cast<std::int64_t>(part.nbytes()));
    file->read(offset + (first + at) * size, (in_place ? part : staging).data_ptr(), part.numel() * size);
    if (!in_place) part.copy_(staging.narrow(0, 0, part.numel()));
  }
}

}  // namespace shardline

#include "engine/shard/sharded_tensor.h"

namespace shardline {

TensorLayout ShardedTensor::layout_of(const Parameter& parameter) {
  return {parameter.sizes, parameter.dim_order, parameter.dtype == c10::kDouble ? c10::kDouble : c10::kFloat};
}

ShardedTensor ShardedTensor::like(const Parameter& parameter) {
  ShardedTensor tensor;
  tensor.layout = layout_of(parameter);
  for (const OwnedSlice& slice : parameter.owned) tensor.runs.push_back({slice.begin, slice.count});
  return tensor;
}

ShardedTensor ShardedTensor::over(TensorLayout layout, std::vector<Run> runs, std::vector<at::Tensor> pieces,
                                  Encoding encoding) {
  const auto stored = [runs, pieces = std::move(pieces), encoding](Run part) {
    const auto index = std::ranges::upper_bound(runs, part.begin, {}, &Run::begin) - runs.begin() - 1;
    part.begin -= runs[index].begin;
    if (encoding != Encoding::none) part = bytes_holding(encoding, part);
    return pieces.at(index).narrow(0, part.begin, part.count);
  };
  const auto write = [stored, encoding](std::int64_t begin, const at::Tensor& values) {
    TORCH_INTERNAL_ASSERT(begin % record_size(encoding) == 0);
    stored({begin, values.numel()}).copy_(encoding == Encoding::none ? values : encoded(encoding, values));
  };
  if (encoding == Encoding::none) return {std::move(layout), std::move(runs), stored, write};
  const auto read = [stored, encoding](Run part) {
    const at::Tensor bytes = stored(part);
    return decoded(encoding, bytes, part).to(bytes.device());
  };
  return {std::move(layout), std::move(runs), read, write, encoding, stored};
}

ShardedTensor ShardedTensor::detached(bool copy) const {
  const auto& stored = encoding == Encoding::none ? read : read_encoded;
  std::vector<at::Tensor> pieces;
  for (const Run& run : runs) pieces.push_back(copy ? stored(run).clone() : stored(run));
  return over(layout, runs, std::move(pieces), encoding);
}

void ShardedTensor::assign(const at::Tensor& whole) const {
  if (runs.empty()) return;
  const at::Tensor flat = flattened(whole.to_dense(), layout.dim_order);
  for (const Run& run : runs) write(run.begin, flat.narrow(0, run.begin, run.count));
}

}  // namespace shardline

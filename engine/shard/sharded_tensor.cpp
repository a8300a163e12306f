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

ShardedTensor ShardedTensor::over(TensorLayout layout, std::vector<Run> runs,
                                  std::vector<at::Tensor> pieces) {
  const auto read = [runs, pieces = std::move(pieces)](Run part) {
    const auto index = std::ranges::upper_bound(runs, part.begin, {}, &Run::begin) - runs.begin() - 1;
    return pieces.at(index).narrow(0, part.begin - runs[index].begin, part.count);
  };
  return {std::move(layout), std::move(runs), read, [read](std::int64_t begin, const at::Tensor& values) {
            read({begin, values.numel()}).copy_(values);
          }};
}

ShardedTensor ShardedTensor::detached(bool copy) const {
  std::vector<at::Tensor> pieces;
  for (const Run& run : runs) pieces.push_back(copy ? read(run).clone() : read(run));
  return over(layout, runs, std::move(pieces));
}

void ShardedTensor::assign(const at::Tensor& whole) const {
  if (runs.empty()) return;
  const at::Tensor flat = flattened(whole.to_dense(), layout.dim_order);
  for (const Run& run : runs) write(run.begin, flat.narrow(0, run.begin, run.count));
}

}  // namespace shardline

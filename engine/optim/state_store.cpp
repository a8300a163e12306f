#include "engine/optim/state_store.h"

namespace shardline {
namespace {

constexpr const char* kResidual = "residual";

/// The elements `part` of a parameter, in one of its bucket's shards.
View part_of(const View& shard, const OwnedSlice& slice, Run part) {
  return shard.part(slice.offset + part.begin - slice.begin, part.count);
}

}  // namespace

void StateStore::allocate(int bucket, const std::string& slot, DType dtype, std::int64_t bytes) {
  if (slots_.contains({bucket, slot})) return;
  const std::int64_t count = bytes / kernels::size_of(dtype);
  slots_[{bucket, slot}] =
      offloader_.offloads().optimizer ? offloader_.allocate(dtype, count) : kernels_.zeros(dtype, count);
}

View StateStore::find(int bucket, const std::string& slot) const {
  const auto found = slots_.find({bucket, slot});
  return found == slots_.end() ? View() : found->second;
}

View StateStore::part(const OwnedSlice& slice, const std::string& slot, Encoding encoding) const {
  const View all = find(slice.bucket, slot);
  const Run elements{slice.offset, slice.padded};
  const Run stored = encoding == Encoding::none ? elements : bytes_holding(encoding, elements);
  return all.defined() ? all.part(stored.begin, stored.count) : all;
}

ShardedTensor StateStore::values(int parameter, const std::string& slot, Encoding encoding) const {
  const ShardedTensor like = ShardedTensor::like(table_[parameter]);
  std::vector<at::Tensor> pieces;
  for (const OwnedSlice& slice : table_[parameter].owned)
    pieces.push_back(part(slice, slot, encoding).tensor());
  return ShardedTensor::over(like.layout, like.runs, std::move(pieces), encoding);
}

void StateStore::count(Memory& memory) const {
  for (const auto& [key, slot] : slots_) count_view(slot, memory, memory.optimizer);
}

void MasterWeights::allocate(int bucket) {
  const Plan& plan = table_.plan();
  const DType of_bf16 = plan.format().small_state ? DType::byte : DType::bf16;
  // Zeros make the master equal to the working copy, in all formats.
  if (const std::int64_t bytes = plan.shard_bytes(bucket).residuals; bytes > 0)
    state_.allocate(bucket, kResidual, plan.bucket(bucket).dtype == DType::bf16 ? of_bf16 : DType::f32,
                    bytes);
}

View MasterWeights::residuals(int bucket) const { return state_.find(bucket, kResidual); }

void MasterWeights::set(int bucket, const View& master) {
  allocate(bucket);
  kernels_.split_master(master, parameters_.shard(bucket), residuals(bucket));
}

ShardedTensor MasterWeights::values(int p) {
  ShardedTensor values = ShardedTensor::like(table_[p]);
  values.read = [this, p, dtype = values.layout.dtype](Run part) {
    const Parameter& parameter = table_[p];
    if (!parameters_.is_bound(p)) {
      return flattened(parameter.tensor, parameter.dim_order).narrow(0, part.begin, part.count).to(dtype);
    }
    const OwnedSlice& slice = parameter.slice_at(part.begin);
    const View weights = part_of(parameters_.shard(slice.bucket), slice, part);
    if (!residuals(slice.bucket).defined()) return weights.tensor().to(dtype);
    const View master = View::allocate(kernels_.device(), DType::f32, part.count);
    kernels_.join_master(weights, part_of(residuals(slice.bucket), slice, part), master);
    return master.tensor();
  };
  values.write = [this, p](std::int64_t begin, const at::Tensor& written) {
    const OwnedSlice& slice = table_[p].slice_at(begin);
    const Run part{begin, written.numel()};
    const View weights = part_of(parameters_.shard(slice.bucket), slice, part);
    if (!residuals(slice.bucket).defined()) {
      weights.tensor().copy_(written);
      return;
    }
    kernels_.split_master(View::of(written.to(kernels_.device(), c10::kFloat).contiguous()), weights,
                          part_of(residuals(slice.bucket), slice, part));
  };
  if (table_.plan().format().small_state && table_[p].dtype == c10::kBFloat16) {
    values.encoding = Encoding::master;
    values.read_encoded = [read = values.read](Run part) { return encoded(Encoding::master, read(part)); };
  }
  return values;
}

}  // namespace shardline

#include "engine/shard/parameter_table.h"

#include "engine/internals/torch_internals.h"
#include "engine/util/text.h"

namespace shardline {

const OwnedSlice& Parameter::slice_at(std::int64_t index) const {
  const auto after = std::ranges::upper_bound(owned, index, {}, &OwnedSlice::begin);
  TORCH_INTERNAL_ASSERT(after != owned.begin());
  return *std::prev(after);
}

ParameterTable::ParameterTable(const Team& team, const Options& options, const std::vector<Item>& items)
    : rank_(team.rank()), plan_({}, team.size(), options.bucket_bytes, ShardFormat::of(options)) {
  add(items);
}

void ParameterTable::add(const std::vector<Item>& items) {
  std::vector<TensorSpec> specs;
  for (const Item& item : items) {
    indices_[item.tensor.unsafeGetTensorImpl()] = count();
    const std::vector<std::int64_t> dim_order = memory_order(item.tensor);
    parameters_.push_back(
        {item, item.tensor.sizes().vec(), dim_order, strides_for(item.tensor.sizes(), dim_order), {}});
    specs.push_back({item.tensor.numel(), kernel_dtype(item.dtype).value_or(DType::f32),
                     !item.tensor.requires_grad(), item.optimizer, item.local});
  }
  const int first = plan_.bucket_count();
  plan_.add(specs);
  for (int b = first; b < plan_.bucket_count(); ++b) {
    for (const Slice& slice : plan_.owned(b, rank_)) {
      if (slice.count > 0) parameters_[slice.parameter].owned.push_back({slice, b});
    }
  }
}

std::optional<int> ParameterTable::index_of(const at::Tensor& tensor) const {
  const auto found = indices_.find(tensor.unsafeGetTensorImpl());
  return found == indices_.end() ? std::nullopt : std::optional(found->second);
}

bool ParameterTable::trainable(int bucket) const {
  return std::ranges::any_of(plan_.bucket(bucket).slices, [&](const Slice& slice) {
    return parameters_[slice.parameter].tensor.requires_grad();
  });
}

bool ParameterTable::holds_any(int bucket, const std::vector<bool>& chosen) const {
  return std::ranges::any_of(plan_.bucket(bucket).slices,
                             [&](const Slice& slice) { return chosen[slice.parameter]; });
}

std::string ParameterTable::names_in(int bucket) const {
  const std::vector<Slice>& slices = plan_.bucket(bucket).slices;
  const std::string& first = parameters_[slices.front().parameter].name;
  if (slices.size() == 1) return first;
  return text("{} ... {} ({} tensors)", first, parameters_[slices.back().parameter].name, slices.size());
}

void ParameterTable::mark_changed(const std::vector<bool>& chosen) const {
  for (int p = 0; p < count(); ++p) {
    if (chosen[p]) internals::bump_version(parameters_[p].tensor);
  }
  internals::clear_autocast_cache();
}

}  // namespace shardline

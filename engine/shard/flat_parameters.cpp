#include "engine/shard/flat_parameters.h"

#include <torch/csrc/autograd/variable.h>

#include "engine/util/text.h"

namespace at::autocast {
TORCH_API void clear_cache();  // its header brings in every operator
}

namespace shardline {
namespace {

class UseWatcher final : public Watcher {
 public:
  UseWatcher(std::shared_ptr<UseSignal> signal, int parameter)
      : signal_(std::move(signal)), parameter_(parameter) {}

  bool before_use(const c10::OperatorHandle& /*op*/) override {
    if (signal_->armed) {
      const std::scoped_lock lock(signal_->mutex);
      if (signal_->on_use) signal_->on_use(parameter_);
    }
    return true;
  }

 private:
  std::shared_ptr<UseSignal> signal_;
  int parameter_;
};

}  // namespace

FlatParameters::FlatParameters(const Inventory& inventory, const Plan& plan, Communicator& comm)
    : plan_(plan), comm_(comm), blocks_(plan.blocks().size()) {
  for (const Item& item : inventory.sharded) {
    indices_[item.tensor.unsafeGetTensorImpl()] = count();
    const std::vector<std::int64_t> order = memory_order(item.tensor);
    parameters_.push_back(
        {item, item.tensor.sizes().vec(), order, strides_for(item.tensor.sizes(), order), {}, {}});
  }
  for (int b = 0; b < plan.bucket_count(); ++b) {
    for (const Slice& slice : plan.owned(b, comm.job().team.rank())) {
      if (slice.count > 0) parameters_[slice.parameter].owned.push_back({slice, b});
    }
  }
}

void FlatParameters::move_in(const std::function<void(int, const at::Tensor&)>& keep_master) {
  const auto settle = [&](int p, View home) {
    parameters_[p].home = std::move(home);
    parameters_[p].tensor.mutable_grad().reset();
    parameters_[p].tensor.set_data(home_tensor(p));
  };
  for (int b = 0; b < plan_.bucket_count(); ++b) {
    const Bucket& bucket = plan_.bucket(b);
    View& block = blocks_[bucket.block];
    if (!block.defined()) block = comm_.kernels().allocate(bucket.dtype, plan_.blocks()[bucket.block].size);
    fill_bucket(b, keep_master);
    for (const Slice& slice : bucket.slices) {
      const std::int64_t size = parameters_[slice.parameter].tensor.numel();
      // Repointing a parameter frees its old memory before the next block is allocated.
      if (slice.begin + slice.count == size) {
        settle(slice.parameter,
               block.part(plan_.slice(plan_.slices_of(slice.parameter).front()).offset, size));
      }
    }
    if (comm_.job().device.is_cpu() && b % 4 == 3) comm_.job().backend->trim_memory();
  }
  for (int p = 0; p < count(); ++p) {
    const DType dtype = kernel_dtype(parameters_[p].dtype).value_or(DType::f32);
    if (plan_.slices_of(p).empty()) settle(p, comm_.kernels().allocate(dtype, 0));
  }
}

void FlatParameters::fill_bucket(int b, const std::function<void(int, const at::Tensor&)>& keep_master) {
  const Bucket& layout = plan_.bucket(b);
  const Job& job = comm_.job();
  // Rank 0's weights travel in fp32 where the master needs more bits than the working copy has.
  const bool rounds = kernels::extra_size_of(layout.dtype) > 0 && trainable(b);
  const View values = rounds ? comm_.kernels().allocate(DType::f32, layout.size) : bucket(b);
  if (job.team.rank() == 0) {
    comm_.kernels().zero(values);
    for (const Slice& slice : layout.slices) {
      const Parameter& parameter = parameters_[slice.parameter];
      values.part(slice.offset, slice.count)
          .tensor()
          .copy_(flattened(parameter.tensor, parameter.order).narrow(0, slice.begin, slice.count));
    }
  }
  comm_.broadcast(values);
  if (!rounds) return;
  bucket(b).tensor().copy_(values.tensor());
  keep_master(b, values.shard(job.team.rank(), job.team.size()).tensor());
}

at::Tensor FlatParameters::home_tensor(int p) const {
  const Parameter& parameter = parameters_[p];
  return tensor_over(watched_storage(parameter.home, std::make_shared<UseWatcher>(signal_, p)),
                     parameter.dtype, parameter.sizes, parameter.strides);
}

bool FlatParameters::at_home(int p) const {
  const Parameter& parameter = parameters_[p];
  return parameter.home.count == 0 || (parameter.tensor.const_data_ptr() == parameter.home.data &&
                                       parameter.tensor.strides() == parameter.strides);
}

void FlatParameters::bring_home(int p) {
  const at::Tensor home = home_tensor(p);
  // The clone is for new data that overlaps the old, such as its transpose.
  home.copy_(parameters_[p].tensor.detach().clone());
  parameters_[p].tensor.set_data(home);
}

std::optional<int> FlatParameters::index_of(const at::Tensor& tensor) const {
  const auto found = indices_.find(tensor.unsafeGetTensorImpl());
  return found == indices_.end() ? std::nullopt : std::optional(found->second);
}

View FlatParameters::bucket(int b) const {
  const Bucket& bucket = plan_.bucket(b);
  return blocks_[bucket.block].part(bucket.offset, bucket.size);
}

View FlatParameters::shard(int b) const {
  return bucket(b).shard(comm_.job().team.rank(), comm_.job().team.size());
}

bool FlatParameters::trainable(int b) const {
  return std::ranges::any_of(plan_.bucket(b).slices, [&](const Slice& slice) {
    return parameters_[slice.parameter].tensor.requires_grad();
  });
}

std::string FlatParameters::names_in(int b) const {
  const std::vector<Slice>& slices = plan_.bucket(b).slices;
  const std::string& first = parameters_[slices.front().parameter].name;
  if (slices.size() == 1) return first;
  return text("{} ... {} ({} tensors)", first, parameters_[slices.back().parameter].name, slices.size());
}

std::int64_t FlatParameters::held_bytes() const {
  std::int64_t bytes = 0;
  for (const View& block : blocks_) bytes += block.held_bytes();
  return bytes;
}

void FlatParameters::mark_changed(const std::vector<bool>& parameters) const {
  for (int p = 0; p < count(); ++p) {
    if (parameters[p]) torch::autograd::impl::bump_version(parameters_[p].tensor);
  }
  at::autocast::clear_cache();
}

}  // namespace shardline

#include "engine/backward/unmanaged_gradients.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros_like.h>

#include "engine/backward/leaf_hooks.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {

void average(const View& values, Kernels& kernels, Communicator& comm) {
  const Team& team = comm.team();
  const std::unique_ptr<Event> done = comm.make_event();
  const std::int64_t unit = team.size() * kernels::kPack;
  const std::int64_t most = comm.largest_bytes() / kernels::size_of(values.dtype) / unit * unit;
  for (std::int64_t at = 0; at < values.count; at += most) {
    const View part = values.part(at, std::min(most, values.count - at));
    const View whole = kernels.allocate(values.dtype, (part.count + unit - 1) / unit * unit);
    const Sum sum{kernels.allocate(kernels::wide_of(values.dtype), whole.count / team.size()), 0};
    kernels.pack(whole, part, false);
    comm.reduce_scatter(-1, whole, sum, *done);
    // The division reads the sum.
    comm.wait(*done);
    whole.shard(comm.position(), team.size()).tensor().copy_(sum.shard.tensor().div_(team.size()));
    comm.all_gather(-1, whole, *done);
    // The copy reads the other ranks' shards.
    comm.wait(*done);
    kernels.pack(part, whole.part(0, part.count), false);
  }
}

UnmanagedGradients::UnmanagedGradients(std::vector<Item> parameters, Kernels& kernels, Communicator& comm,
                                       std::shared_ptr<ShardGatherer> gatherer)
    : parameters_(std::move(parameters)), kernels_(kernels), comm_(comm), gatherer_(std::move(gatherer)) {}

void UnmanagedGradients::withdraw() {
  for (const auto& [index, refusal] : refusals_) {
    at::Tensor& gradient = parameters_[index].tensor.mutable_grad();
    if (refusal.is(gradient)) gradient.reset();
  }
  refusals_.clear();
}

void UnmanagedGradients::finish_pass(bool scaled) {
  const PlainModes plain;
  std::vector<bool> have(parameters_.size());
  bool any_trainable = false;
  for (int i = 0; i < std::ssize(parameters_); ++i) {
    const at::Tensor& tensor = parameters_[i].tensor;
    if (!tensor.requires_grad() || owner_of(tensor)) continue;
    any_trainable = true;
    have[i] = tensor.grad().defined();
    if (!scaled) continue;
    const TensorLayout layout{tensor.sizes().vec(), memory_order(tensor), tensor.scalar_type()};
    tensor.mutable_grad() =
        refusals_.try_emplace(i, parameters_[i].name + ".grad", i, "", layout, *this, gatherer_)
            .first->second.tensor();
  }
  if (scaled || !any_trainable) return;
  have = comm_.team().reduce(comm_.call(), {have}).flags;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    if (!have[i]) continue;
    if (!first_averaged_) first_averaged_ = parameters_[i].name;
    if (comm_.team().size() == 1 || parameters_[i].local) continue;
    const at::Tensor& tensor = parameters_[i].tensor;
    at::Tensor& gradient = tensor.mutable_grad();
    gradient =
        gradient.defined() ? at::empty_like(tensor).copy_(gradient.to_dense()) : at::zeros_like(tensor);
    average(View::of(gradient.is_complex() ? at::view_as_real(gradient) : gradient), kernels_, comm_);
  }
}

void UnmanagedGradients::drop() {
  for (const Item& item : parameters_) {
    if (!owner_of(item.tensor)) item.tensor.mutable_grad().reset();
  }
}

void UnmanagedGradients::count(Memory& memory) const {
  for (const Item& item : parameters_) {
    // One that has a watcher is in some engine's store. While wrapping, one may not have reached the device.
    if (watcher_of(item.tensor) == nullptr && item.tensor.device() == kernels_.device())
      memory.parameters += item.tensor.numel() * item.tensor.element_size();
  }
}

ShardedTensor UnmanagedGradients::values_of(const StandIn& stand_in) {
  throw Error(
      text("{}.grad on rank {} was dropped: the parameter is in no optimizer of the engine, and the loss was "
           "scaled by weight or by precision=\"fp16\".\nPass all optimizers to the engine, as a list.",
           parameters_[stand_in.parameter()].name, comm_.team().rank()));
}

}  // namespace shardline

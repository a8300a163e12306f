#include "engine/shard/replicas.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros_like.h>

#include "engine/shard/ownership.h"

namespace shardline {
namespace {

/// Smaller tensors travel together, since a collective for each would be all latency.
constexpr std::int64_t kTravelsAlone = 256 << 10;

bool is_plain(const at::Tensor& tensor) {
  return tensor.layout() == c10::kStrided && !tensor.is_quantized() &&
         !tensor.key_set().has(c10::DispatchKey::Python);
}

std::int64_t version_of(const at::Tensor& tensor) { return tensor.is_inference() ? 0 : tensor._version(); }

}  // namespace

Replicas::Replicas(const Inventory& inventory, Communicator& comm)
    : comm_(comm), outsiders_(inventory.outsiders), done_(comm.make_event()) {
  std::vector<at::Tensor> tensors;
  for (const auto* items : {&inventory.outsiders, &inventory.buffers}) {
    for (const Item& item : *items) {
      if (owner_of(item.tensor)) continue;
      at::Tensor moved = item.tensor.detach().to(comm.job().device, item.dtype);
      if (is_plain(moved) && !moved.is_non_overlapping_and_dense()) moved = moved.contiguous();
      if (items == &inventory.outsiders) item.tensor.mutable_grad().reset();
      if (!is_plain(moved) || !moved.is_alias_of(item.tensor)) item.tensor.set_data(moved);
      if (!is_plain(moved)) continue;
      tensors.push_back(item.tensor);
      if (items != &inventory.buffers || !item.persistent) continue;
      // Batch norm's kernel writes its statistics without telling the version counter.
      const bool is_statistic = item.name.ends_with("running_mean") || item.name.ends_with("running_var");
      buffers_.push_back(
          {item, moved.sizes().vec(), moved.strides().vec(), version_of(item.tensor), is_statistic});
    }
  }
  broadcast(tensors);
  staging_ = {};
}

void Replicas::broadcast(const std::vector<at::Tensor>& tensors) {
  if (comm_.job().team.size() == 1) return;
  std::vector<at::Tensor> small;
  std::vector<std::int64_t> sizes;
  std::int64_t total = 0;
  for (const at::Tensor& tensor : tensors) {
    const View bytes = View::of(tensor).as(DType::byte);
    if (bytes.count >= kTravelsAlone) {
      comm_.broadcast(bytes);
    } else if (bytes.count > 0) {
      small.push_back(bytes.tensor());
      total += sizes.emplace_back(bytes.count);
    }
  }
  if (small.empty()) return;
  if (staging_.count < total) staging_ = comm_.kernels().allocate(DType::byte, total);
  at::Tensor packed = staging_.part(0, total).tensor();
  if (comm_.job().team.rank() == 0) at::cat_out(packed, small);
  comm_.broadcast(staging_.part(0, total));
  if (comm_.job().team.rank() != 0) at::_foreach_copy_(small, packed.split_with_sizes(sizes));
}

Replicas::Changes Replicas::changes(const Registry& registry) {
  Changes changes;
  auto cursor = registry.buffers.begin();
  for (Buffer& buffer : buffers_) {
    // Both lists are in the model's order, so the search usually ends where it starts.
    auto now = std::ranges::find(cursor, registry.buffers.end(), buffer.name, &NamedTensor::name);
    if (now == registry.buffers.end()) {
      now = std::ranges::find(registry.buffers, buffer.name, &NamedTensor::name);
    }
    const bool fits = now != registry.buffers.end() && is_plain(now->tensor) &&
                      now->tensor.scalar_type() == buffer.dtype && now->tensor.sizes() == buffer.sizes &&
                      now->tensor.strides() == buffer.strides;
    changes.reshaped.push_back(!fits);
    changes.changed.push_back(fits && (buffer.is_statistic || !now->tensor.is_same(buffer.tensor) ||
                                       version_of(now->tensor) != buffer.version));
    if (!fits) continue;
    cursor = now;
    buffer.tensor = now->tensor;
    buffer.version = version_of(now->tensor);
  }
  return changes;
}

void Replicas::synchronize(const Changes& on_any_rank) {
  std::vector<at::Tensor> tensors;
  for (std::size_t i = 0; i < buffers_.size(); ++i) {
    if (on_any_rank.changed[i] && !on_any_rank.reshaped[i]) tensors.push_back(buffers_[i].tensor);
  }
  broadcast(tensors);
}

void Replicas::average_gradients(const std::vector<const Item*>& outsiders) {
  if (comm_.job().team.size() == 1) return;
  std::vector<bool> have(outsiders_.size());
  for (const Item* item : outsiders) have[item - outsiders_.data()] = item->tensor.grad().defined();
  const auto everyone = comm_.exchange(have);
  const at::NoGradGuard plain;
  for (std::size_t i = 0; i < outsiders_.size(); ++i) {
    if (std::ranges::none_of(everyone, [&](const auto& theirs) { return theirs[i]; })) continue;
    const at::Tensor& tensor = outsiders_[i].tensor;
    at::Tensor& gradient = tensor.mutable_grad();
    gradient =
        gradient.defined() ? at::empty_like(tensor).copy_(gradient.to_dense()) : at::zeros_like(tensor);
    average(View::of(gradient.is_complex() ? at::view_as_real(gradient) : gradient));
  }
}

void Replicas::average(const View& values) {
  const Job& job = comm_.job();
  Kernels& kernels = comm_.kernels();
  const std::int64_t unit = job.team.size() * kernels::kPack;
  const std::int64_t most = comm_.largest_bytes() / kernels::size_of(values.dtype) / unit * unit;
  for (std::int64_t at = 0; at < values.count; at += most) {
    const View part = values.part(at, std::min(most, values.count - at));
    const View whole = kernels.allocate(values.dtype, (part.count + unit - 1) / unit * unit);
    const Sum sum{kernels.allocate(kernels::wide_of(values.dtype), whole.count / job.team.size()), false,
                  kernels.allocate(DType::f64, kernels.partials())};
    kernels.pack(whole, part, false);
    comm_.reduce_scatter(-1, whole, sum, *done_);
    // The division reads the sum.
    comm_.wait(*done_);
    whole.shard(job.team.rank(), job.team.size()).tensor().copy_(sum.shard.tensor().div_(job.team.size()));
    comm_.all_gather(-1, whole, *done_);
    // The copy reads the other ranks' shards.
    comm_.wait(*done_);
    kernels.pack(part, whole.part(0, part.count), false);
  }
}

std::int64_t Replicas::parameter_bytes() const {
  std::int64_t bytes = 0;
  for (const Item& item : outsiders_) {
    if (!owner_of(item.tensor)) bytes += item.tensor.numel() * item.tensor.element_size();
  }
  return bytes;
}

}  // namespace shardline

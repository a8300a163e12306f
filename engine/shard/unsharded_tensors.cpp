#include "engine/shard/unsharded_tensors.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>

#include "engine/util/text.h"

namespace shardline {
namespace {

/// Smaller tensors travel together, since a collective for each would be all latency.
constexpr std::int64_t kTravelsAlone = 256 << 10;

bool is_plain(const at::Tensor& tensor) {
  return tensor.layout() == c10::kStrided && !tensor.is_quantized() &&
         !tensor.key_set().has(c10::DispatchKey::Python);
}

/// is_alias_of() would ask for an address, which a packed weight lacks.
const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

}  // namespace

void UnshardedTensors::place(const std::vector<Item>& parameters, const std::vector<Item>& buffers,
                             InitialValues& initial) {
  std::vector<at::Tensor> tensors;
  for (const auto* items : {&parameters, &buffers}) {
    for (const Item& item : *items) {
      const at::TensorOptions target = item.tensor.options().device(kernels_.device()).dtype(item.dtype);
      // Memory that has a watcher is an earlier engine's, and may be shared with other ranks.
      at::Tensor moved = item.tensor.is_meta()
                             ? at::empty_like(item.tensor, target)
                             : item.tensor.detach().to(target, false, watcher_of(item.tensor) != nullptr);
      if (initial.is_shared(item) && is_plain(moved) && moved.is_contiguous()) {
        initial.fill(moved.view(-1), item, memory_order(moved));
      } else if (initial.replaces(item)) {
        moved.copy_(initial.of(item));
      }
      if (is_plain(moved) && !moved.is_non_overlapping_and_dense()) moved = moved.contiguous();
      if (items == &parameters) item.tensor.mutable_grad().reset();
      if (!is_plain(moved) || storage_of(moved) != storage_of(item.tensor)) set_data(item.tensor, moved);
      if (!is_plain(moved) || item.local) continue;
      if (!initial.is_shared(item)) tensors.push_back(item.tensor);
      if (items != &buffers || !item.persistent) continue;
      // Batch norm's kernel writes its statistics without telling the version counter.
      const bool is_statistic = item.name.ends_with("running_mean") || item.name.ends_with("running_var");
      buffers_.push_back({item, moved.sizes().vec(), moved.strides().vec(), is_statistic});
    }
  }
  broadcast(tensors);
  staging_ = {};
  for (Buffer& buffer : buffers_) buffer.watch.start(buffer.tensor);
}

void UnshardedTensors::broadcast(const std::vector<at::Tensor>& tensors) {
  if (comm_.team().size() == 1) return;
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
  if (staging_.count < total) staging_ = kernels_.allocate(DType::byte, total);
  at::Tensor packed = staging_.part(0, total).tensor();
  if (comm_.team().rank() == 0) at::cat_out(packed, small);
  comm_.broadcast(staging_.part(0, total));
  if (comm_.team().rank() != 0) at::_foreach_copy_(small, packed.split_with_sizes(sizes));
}

UnshardedTensors::Changes UnshardedTensors::changes(const Registry& registry) {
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
    if (fits) {
      cursor = now;
      buffer.tensor = now->tensor;
    }
    // Where torch cannot report a write through `.data`, any floating buffer may have had one.
    changes.changed.push_back(fits && (buffer.is_statistic ||
                                       buffer.watch.sign(buffer.tensor) != WriteWatch::Sign::none ||
                                       (!internals::sees_pointers() && c10::isFloatingType(buffer.dtype))));
  }
  return changes;
}

void UnshardedTensors::synchronize(const Changes& on_any_rank) {
  std::vector<Buffer*> changed;
  std::vector<at::Tensor> tensors;
  for (std::size_t i = 0; i < buffers_.size(); ++i) {
    Buffer& buffer = buffers_[i];
    if (on_any_rank.changed[i] && !on_any_rank.reshaped[i])
      tensors.push_back(changed.emplace_back(&buffer)->tensor);
    if (on_any_rank.reshaped[i] && comm_.team().size() > 1 && !std::exchange(buffer.warned, true)) {
      TORCH_WARN(
          text("The buffer {0} has another shape or dtype than at wrapping, so each rank keeps its own. Pass "
               "ignore=[\"{0}\"] if this is intended.",
               buffer.name));
    }
  }
  broadcast(tensors);
  for (Buffer* buffer : changed) buffer->watch.start(buffer->tensor);
}

}  // namespace shardline

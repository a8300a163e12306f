#include "engine/weights/packed_weights.h"

#include <ATen/ops/aminmax.h>
#include <ATen/ops/empty.h>

#include "engine/model/weak_tensor_set.h"
#include "engine/util/text.h"
#include "engine/weights/packing.h"

namespace shardline {
namespace {

/// The tensors that any engine of this process has packed.
WeakTensorSet& ever_packed() {
  static auto* const tensors = new WeakTensorSet;
  return *tensors;
}

std::invalid_argument not_finite(const std::string& name) {
  return std::invalid_argument(
      text("{0} has a value that is not finite, so it cannot be quantised. Mend the weights, or pass "
           "unquantized=[\"{0}\"].",
           name));
}

/// An earlier engine's bytes for the item, if they still serve.
at::Tensor earlier_bytes(const Item& item) {
  const PackedWeight* weight = PackedWeight::of(item.tensor);
  return weight && weight->form().packing == item.packing && weight->is_intact() ? weight->form().bytes
                                                                                 : at::Tensor();
}

}  // namespace

void PackedWeights::require_finite(const std::vector<Item>& unmanaged, const InitialValues& initial) {
  for (const Item& item : unmanaged) {
    if (!item.packing || initial.replaces(item) || ever_packed().contains(item.tensor)) continue;
    const auto [least, most] = at::aminmax(item.tensor.detach());
    if (!std::isfinite(most.item<double>() - least.item<double>())) throw not_finite(item.name);
  }
}

void PackedWeights::spare_rounded_ones(std::vector<Item>& unmanaged, const InitialValues& initial) const {
  std::vector<bool> flags;
  for (const Item& item : unmanaged) {
    if (PackedWeight* earlier = PackedWeight::of(item.tensor)) earlier->tidy();
    flags.push_back(item.packing && ever_packed().contains(item.tensor) && !earlier_bytes(item).defined());
    flags.push_back(initial.replaces(item));
  }
  flags = partition_.team.reduce(partition_.comm.call(), {flags}).flags;
  for (std::size_t i = 0; i < unmanaged.size(); ++i) {
    if (!flags[2 * i] || flags[2 * i + 1]) continue;
    unmanaged[i].packing = {};
    services_->warn(unmanaged[i].name,
                    "it has changed since an earlier wrapping rounded it, or had another format, and is not "
                    "rounded again.");
  }
}

std::vector<Item> PackedWeights::take(std::vector<Item>& unmanaged, InitialValues& initial) {
  if (partition_.options.quantize == Quantize::none) return {};
  services_ = std::make_shared<PackingServices>(partition_.job);
  spare_rounded_ones(unmanaged, initial);
  std::vector<Item> taken;
  for (Item& item : unmanaged) {
    if (!item.packing) continue;
    const Item& model = taken.emplace_back(item);
    item = {model.name, at::empty({model.bytes()}, at::TensorOptions(c10::kByte).device(c10::kMeta)),
            c10::kByte};
    const auto weight = std::make_shared<PackedWeight>(
        services_,
        PackedWeight::Form{model.name, model.packing, model.tensor.sizes().vec(), model.dtype, item.tensor});
    held_.push_back({model.tensor, weight});
    ever_packed().insert(model.tensor);
    model.tensor.mutable_grad().reset();
    // Binding frees the tensor's own values, which rank 0 may still have to pack.
    const bool binds_later = partition_.team.rank() == 0 && !initial.is_shared(model);
    if (binds_later || initial.is_shared(model))
      initial.derive(item, model,
                     [model, weight, binds_later, dtype = model.tensor.scalar_type(),
                      &kernels = partition_.kernels](const at::Tensor& values) {
                       at::Tensor bytes = values.is_same(model.tensor) ? earlier_bytes(model) : at::Tensor();
                       if (!bytes.defined()) {
                         // From the model's own dtype and not the precision's, so that every way to an engine
                         // gives the same bytes.
                         bytes = packed(kernels, values.to(dtype), model.packing);
                         if (!has_finite_scales(bytes, model.packing.format, values.numel()))
                           throw not_finite(model.name);
                       }
                       if (binds_later) weight->bind(model.tensor);
                       return bytes;
                     });
    if (!binds_later) weight->bind(model.tensor);
  }
  return taken;
}

void PackedWeights::take_back(Held& held) {
  const at::Tensor& tensor = held.tensor;
  const PackedWeight::Form& form = held.weight->form();
  // Another tensor on the same memory would stop following the weight.
  if (internals::holders_of(tensor.storage()) > 1 || tensor.scalar_type() != form.dtype ||
      tensor.sizes() != form.sizes || tensor.device() != partition_.job.device ||
      !held.weight->gives(View::of(flattened(tensor, form.packing.dim_order)))) {
    held.astray = tensor.storage().unsafeGetStorageImpl();
    return services_->warn(form.name, "it was given other memory.");
  }
  held.astray = nullptr;
  held.weight = std::make_shared<PackedWeight>(services_, form);
  held.weight->bind(tensor);
}

void PackedWeights::tidy() {
  std::erase_if(held_, [&](const Held& held) { return partition_.table.index_of(held.tensor).has_value(); });
  for (Held& held : held_) {
    held.weight->tidy();
    if (watcher_of(held.tensor) == held.weight.get()) {
      held.astray = nullptr;
    } else if (watcher_of(held.tensor) == nullptr &&
               held.astray != held.tensor.storage().unsafeGetStorageImpl()) {
      take_back(held);
    }
  }
}

void PackedWeights::forget_writes() {
  for (const Held& held : held_) held.weight->forget_write();
}

std::vector<std::string> PackedWeights::names() const {
  std::vector<std::string> names;
  for (const auto& [tensor, weight, astray] : held_) {
    if (watcher_of(tensor) == weight.get() && !weight->is_unpacked_for_good())
      names.push_back(weight->form().name);
  }
  return names;
}

void PackedWeights::count(Memory& memory) const {
  std::int64_t largest = 0;
  for (const auto& [tensor, weight, astray] : held_) {
    const PackedWeight::Form& form = weight->form();
    // Bytes that have a watcher are in the store. While wrapping, some have not reached the device.
    if (watcher_of(form.bytes) == nullptr && !form.bytes.is_meta()) memory.parameters += form.bytes.numel();
    count_view(weight->whole_copy(), memory, memory.parameters);
    largest = std::max(largest, c10::multiply_integers(form.sizes) *
                                    static_cast<std::int64_t>(c10::elementSize(form.dtype)));
  }
  memory.scratch += largest;
}

}  // namespace shardline

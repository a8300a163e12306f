#include "engine/optim/local_rule.h"

#include <ATen/ops/empty_strided.h>

namespace shardline {

void LocalRule::grow() {
  layouts_.resize(parts_.table.count());
  local_.resize(parts_.table.count());
}

void LocalRule::count(Memory& memory) const {
  for (const ParameterState& state : local_) {
    for (const auto& [name, slot] : state.slots)
      (parts_.offloader.offloads().optimizer ? memory.host : memory.optimizer) +=
          slot.numel() * slot.element_size();
  }
}

std::vector<double> LocalRule::gradient_scales(const Step& step) {
  const kernels::Control& control = step.outcome->get();
  if (control.applied == 0) return {};
  const View scales = View::of(step.factors.tensor().cpu().mul(control.grad_scale));
  return {scales.get<double>(), scales.get<double>() + scales.count};
}

std::map<int, at::Tensor> LocalRule::step_local(const std::vector<LocalParameter>& parameters) {
  std::map<int, at::Tensor> weights;
  parts_.comm.team().together(parts_.comm.call(), [&] {
    const Timeline::Scope span(parts_.timeline, SpanKind::update);
    for (auto& [weight, state] : parts_.source.step_local(parameters)) {
      const int p = parts_.table.index_of(state.parameter).value();
      weights[p] = std::move(weight);
      state.steps = std::max<std::int64_t>(state.steps, 0);
      local_[p] = std::move(state);
    }
  });
  return weights;
}

void LocalRule::allocate_local(int parameter, const StateLayout& layout,
                               const std::function<TensorLayout(const TensorLayout&)>& local_layout) {
  ParameterState& state = local_[parameter] = {parts_.table[parameter].tensor, layout.steps, layout.values};
  for (const auto& [name, whole] : layout.slots) {
    const TensorLayout local = local_layout(whole);
    state.slots[name] = at::empty_strided(local.sizes, strides_for(local.sizes, local.dim_order),
                                          at::TensorOptions(local_device()).dtype(local.dtype))
                            .zero_();
  }
  parts_.source.set_local_state(state);
}

c10::Device LocalRule::local_device() const {
  return parts_.offloader.offloads().optimizer ? c10::Device(c10::kCPU) : parts_.kernels.device();
}

ShardedTensor LocalRule::read_on_device(ShardedTensor slot) const {
  slot.read = [read = slot.read, device = parts_.kernels.device()](Run part) {
    return read(part).to(device);
  };
  return slot;
}

StateLayout LocalRule::widened(int parameter, StateLayout layout) const {
  const Parameter& owner = parts_.table[parameter];
  for (auto& [name, slot] : layout.slots) {
    if (slot.dtype == owner.dtype) slot.dtype = ShardedTensor::layout_of(owner).dtype;
  }
  return layout;
}

}  // namespace shardline

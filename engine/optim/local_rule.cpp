#include "engine/optim/local_rule.h"

#include <ATen/ops/empty_strided.h>

#include "engine/optim/loan.h"
#include "engine/util/text.h"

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

std::string LocalRule::step_local(std::map<int, Local>& own) {
  const ParameterTable& table = parts_.table;
  OptimizerSource::LocalStep step;
  parts_.comm.team().together(parts_.comm.call(), [&] {
    const Timeline::Scope span(parts_.timeline, SpanKind::update);
    std::map<int, Loan> loans;
    std::vector<at::Tensor> parameters;
    for (const auto& [p, local] : own) {
      parameters.push_back(table[p].tensor);
      if (local.weight.defined()) loans.try_emplace(p, table[p].tensor, local.weight, local.gradient);
    }
    for (int p = 0; p < table.count(); ++p) {
      if (table[p].optimizer != parts_.optimizer || loans.contains(p)) continue;
      loans.try_emplace(p, table[p].tensor,
                        at::TensorOptions(local_device()).dtype(ShardedTensor::layout_of(table[p]).dtype));
    }
    step = parts_.source.step_local(parameters);
    for (auto& [p, local] : own) {
      if (local.weight.defined())
        local = {internals::alias_of(table[p].tensor)};  // the class may assign to p.data
      if (!loans.at(p).written() || std::exchange(warned_of_writes_, true)) continue;
      TORCH_WARN(text("{} changed {}, which has no gradient, and the change is lost. Make it after step().",
                      parts_.source.name(), table[p].name));
    }
  });
  for (ParameterState& state : step.states) {
    state.count_steps();
    const int p = table.index_of(state.parameter).value();
    local_[p] = std::move(state);
  }
  return step.note;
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

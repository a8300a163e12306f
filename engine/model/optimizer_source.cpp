#include "engine/model/optimizer_source.h"

#include "engine/util/text.h"

namespace shardline {

StateLayout ParameterState::layout() const {
  StateLayout layout{steps, values};
  for (const auto& [name, tensor] : slots) {
    const at::Tensor strided = tensor.layout() == c10::kStrided ? tensor : tensor.to_dense();
    layout.slots[name] = {tensor.sizes().vec(), memory_order(strided), tensor.scalar_type()};
  }
  return layout;
}

std::vector<std::string> fused_slots(const kernels::Hyper& hyper) {
  if (hyper.algorithm == kernels::Algorithm::sgd) return {"momentum_buffer"};
  return {"exp_avg", "exp_avg_sq"};
}

void require_state_fits(Rule rule, const kernels::Hyper& hyper, const std::string& name,
                        c10::IntArrayRef sizes, const StateLayout& state) {
  if (rule == Rule::by_tensor || state.empty()) return;
  for (const auto& [slot, layout] : state.slots) {
    if (layout.sizes == sizes) continue;
    throw std::invalid_argument(
        text("the optimizer's {} for {} has shape {}, not {}. Load the state of this model.", slot, name,
             shape_text(layout.sizes), shape_text(sizes)));
  }
  if (rule != Rule::fused) return;
  const std::vector<std::string> needed = fused_slots(hyper);
  std::vector<std::string> given;
  for (const auto& [slot, layout] : state.slots) given.push_back(slot);
  if (given != needed) {
    throw std::invalid_argument(
        text("the optimizer's state for {} has [{}], and needs [{}]. Give it all of them, or none.", name,
             joined(given), joined(needed)));
  }
}

}  // namespace shardline

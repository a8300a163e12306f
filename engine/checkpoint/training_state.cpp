#include <ATen/Context.h>
#include <ATen/core/Generator.h>

#include "engine/checkpoint/checkpoint.h"
#include "engine/checkpoint/weights.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

/// Undefined for a device that has no generator of its own.
at::Generator generator_of(c10::Device device) {
  return device.is_cpu() || device.is_cuda() ? at::globalContext().defaultGenerator(device) : at::Generator();
}

at::Tensor bytes_tensor(const std::string& bytes) {
  const View view = View::allocate(c10::kCPU, DType::byte, std::ssize(bytes));
  std::ranges::copy(bytes, view.get<char>());
  return view.tensor();
}

}  // namespace

std::vector<TrainingState::Entry> TrainingState::entries() const {
  std::vector<Entry> entries;
  std::unordered_map<const void*, std::size_t> indices;
  const auto add = [&](const std::string& name, const at::Tensor& tensor,
                       std::optional<int> p) -> SavedTensor& {
    const auto [at, fresh] = indices.emplace(tensor.unsafeGetTensorImpl(), entries.size());
    if (!fresh) return entries[at->second].description;
    require_storable(name, tensor);
    SavedTensor& saved = entries.emplace_back(Entry{name, tensor, p, {}}).description;
    saved.shape = tensor.sizes().vec();
    saved.order = p ? parameters[*p].dim_order : memory_order(tensor);
    saved.dtype = tensor.scalar_type();
    saved.stored_dtype = p && saved.dtype != c10::kDouble ? c10::kFloat : saved.dtype;
    saved.group = p ? optimizer_of(*p).settings().group_of[*p] : -1;
    return saved;
  };
  for (const auto* list : {&registry.parameters, &registry.buffers}) {
    for (const auto& [name, tensor, persistent] : *list) {
      if (!persistent || tensor.is_meta()) continue;
      SavedTensor& saved = add(name, tensor, parameters.index_of(tensor));
      saved.names.push_back(name);
      saved.is_buffer = list == &registry.buffers;
    }
  }
  for (int p = 0; p < parameters.count(); ++p) add(parameters[p].name, parameters[p].tensor, p);
  return entries;
}

std::string TrainingState::slot_for(Field field) const {
  OptimizerSource& source = optimizers.front().source();
  if (optimizers.size() > 1 || source.rule() != Rule::fused)
    throw Error("a checkpoint holds one Adam, AdamW or SGD alone.");
  const std::vector<std::string> slots = fused_slots(optimizers.front().settings().groups.front());
  const auto index = static_cast<std::size_t>(field) - 1;
  return index < slots.size() ? slots[index] : "";
}

std::vector<at::Tensor> TrainingState::random_states() const {
  const c10::Device device = job.device;
  std::vector<at::Tensor> states;
  for (at::Generator generator :
       {generator_of(c10::kCPU), device.is_cpu() ? at::Generator() : generator_of(device)}) {
    if (!generator.defined()) {
      states.push_back(bytes_tensor(""));
      continue;
    }
    const std::scoped_lock lock(generator.mutex());
    states.push_back(generator.get_state());
  }
  states.push_back(bytes_tensor(model.random_state()));
  return states;
}

void TrainingState::set_random_states(const std::vector<at::Tensor>& states) const {
  for (int k = 0; k < 2; ++k) {
    at::Generator generator = generator_of(k == 0 ? c10::kCPU : job.device);
    if (states[k].numel() == 0 || !generator.defined()) continue;
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(states[k]);
  }
  if (states[2].numel() > 0) model.set_random_state({View::of(states[2]).get<char>(), states[2].nbytes()});
}

void TrainingState::together(const std::function<void()>& work) const {
  comm.team().together(comm.call(), [&] { as_checkpoint_error(text(" on rank {}", job.team.rank()), work); });
}

}  // namespace shardline

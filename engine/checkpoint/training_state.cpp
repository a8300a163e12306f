#include <ATen/Context.h>
#include <ATen/core/Generator.h>

#include "engine/checkpoint/background.h"
#include "engine/checkpoint/checkpoint.h"
#include "engine/checkpoint/weights.h"
#include "engine/util/paths.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

/// Undefined for a device that has no generator of its own.
at::Generator generator_of(c10::Device device) {
  return device.is_cpu() || device.is_cuda() ? at::globalContext().defaultGenerator(device) : at::Generator();
}

}  // namespace

at::Tensor bytes_tensor(const std::string& bytes) {
  const View view = View::allocate(c10::kCPU, DType::byte, std::ssize(bytes));
  std::ranges::copy(bytes, view.get<char>());
  return view.tensor();
}

std::vector<TrainingState::Entry> TrainingState::entries() const {
  std::vector<Entry> entries;
  std::unordered_map<const void*, std::size_t> indices;
  const auto add = [&](const std::string& name, const at::Tensor& tensor,
                       std::optional<int> p) -> SavedTensor& {
    const auto [at, fresh] = indices.emplace(tensor.unsafeGetTensorImpl(), entries.size());
    if (!fresh) return entries[at->second].saved;
    require_storable(name, tensor);
    SavedTensor& saved = entries.emplace_back(Entry{name, tensor, p, {}}).saved;
    saved.shape = tensor.sizes().vec();
    saved.dtype = tensor.scalar_type();
    saved.local = is_ignored(name, options.rank_local);
    saved.trained = trained.contains(tensor);
    saved.group = p ? optimizer_of(*p).settings().group_of[*p] : -1;
    saved.optimizer = saved.group < 0 ? -1 : parameters[*p].optimizer;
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
  int turn = 0;
  for (Entry& entry : entries) {
    if (entry.saved.local) {
      entry.owner = team().rank();
    } else if (!entry.saved.is_buffer && !is_ignored(entry.name, options.ignore)) {
      entry.owner = turn++ % team().size();
    }
  }
  return entries;
}

std::vector<SavedOptimizer> TrainingState::saved_optimizers() const {
  std::vector<SavedOptimizer> saved;
  for (const ShardedOptimizer& optimizer : optimizers)
    saved.push_back({optimizer.source().name(), optimizer.source().saved_settings()});
  return saved;
}

std::filesystem::path TrainingState::find_shared(const std::filesystem::path& checkpoint,
                                                 const std::filesystem::path& leaders) const {
  std::filesystem::path data = std::filesystem::absolute(checkpoint) / leaders.filename();
  // Under rank 0's own path, a network file system may just be slow to show it.
  if (poll_until(data == leaders ? patience() : 0, [&] { return exists_now(data); })) return data;
  throw FileError(
      checkpoint,
      "is not the folder that rank 0 sees. All ranks must pass the same path, on a shared file system.");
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

void TrainingState::finish_background_save() const {
  if (background_save) background_save->settle(comm.call().name);
}

void TrainingState::together(const std::function<void()>& work) const {
  team().together(comm.call(), [&] { as_checkpoint_error(text(" on rank {}", job.team.rank()), work); });
}

}  // namespace shardline

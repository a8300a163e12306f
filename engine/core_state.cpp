// Hands the engine's state out between steps: to checkpoints, and to the user.
#include "engine/checkpoint/checkpoint.h"
#include "engine/core.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {

void Core::at_rest(const char* call, const std::function<void(TrainingState&)>& work,
                   const std::string& advice) {
  const Settled settled = settle(call, Purpose::read, {}, advice);
  const PlainModes plain;
  TrainingState state = training_state();
  work(state);
}

void Core::to_load(const char* call, const std::function<void(TrainingState&)>& work) {
  const Settled settled = settle(call, Purpose::load);
  const PlainModes plain;
  TrainingState state = training_state();
  work(state);
}

TrainingState Core::training_state() {
  // Partitioned weights that are written stay whole until they are stored, so that happens often.
  const auto wrote_frozen = [this, waiting = std::int64_t{0}](std::int64_t bytes) mutable {
    waiting += bytes;
    if (waiting < partition_.table.plan().bucket_bytes()) return;
    waiting = 0;
    weights_.store().begin_update();
  };
  return {*model_,
          optimizers_.each(),
          guard_.placement.registry(),
          partition_.table,
          optimizers_.masters(),
          ModelWeights::trained(),
          control_,
          partition_.comm,
          *job_,
          options_,
          {.steps = earlier_steps_ + optimizers_.steps(), .weight_unit = control_.weight_unit()},
          background_save_,
          wrote_frozen,
          [this](const at::Tensor& tensor) { return is_optimized(tensor); }};
}

void Core::require_whole_step() {
  partition_.team.together(partition_.comm.call(), [&] {
    if (!optimizers_.half_stepped) return;
    throw CheckpointError(text(
        "CheckpointError on rank {}: an exception or an interrupt ended step() in the middle of its update, "
        "so nothing was saved.\nResume from the last checkpoint. To save when a signal arrives, call "
        "engine.save_if_preempted(folder) after each step.",
        partition_.team.rank()));
  });
}

void Core::begin_load() {
  backward_.attributes.take_edits();
  backward_.attributes.clear();
  weights_.rebind();
  weights_.store().begin_update();
}

void Core::end_load(const TrainingState& state) {
  weights_.update(false, [&] {
    for (int b = 0; b < partition_.table.plan().bucket_count(); ++b) weights_.store().publish(b);
    partition_.table.mark_changed(std::vector<bool>(partition_.table.count(), true));
  });
  for (ShardedOptimizer& optimizer : optimizers_.each()) optimizer.attributes().show(true);
  optimizers_.half_stepped = false;
  earlier_steps_ = state.progress.steps - optimizers_.steps();
  control_.set_weight_unit(state.progress.weight_unit);
}

std::vector<ParameterState> Core::whole_state(int optimizer, const char* call) {
  std::vector<ParameterState> states;
  const auto gather = [&](TrainingState& /*state*/) {
    sources_.at(optimizer)->require_portable_state();
    const UpdateRule& rule = optimizers_.each()[optimizer].rule();
    for (int p = 0; p < partition_.table.count(); ++p) {
      const StateLayout layout = rule.layout(p);
      if (layout.empty()) continue;
      if (partition_.table[p].local && partition_.team.size() > 1) {
        TORCH_WARN_ONCE(text(
            "{} has this rank's own state for {}, which is rank_local. To resume with each rank's, write a "
            "file on each rank, or use the engine's save(), as the frameworks do without "
            "gather_optimizer_state.",
            call, partition_.table[p].name));
      }
      ParameterState& state =
          states.emplace_back(ParameterState{partition_.table[p].tensor, layout.steps, layout.values});
      for (const auto& [name, slot] : layout.slots) {
        state.slots[name] =
            partition_.gatherer->gather(rule.slot(p, name), slot.dtype, partition_.table[p].name).cpu();
      }
    }
  };
  at_rest(call, gather,
          "The optimizer's state is partitioned, so every rank must take part in gathering it. Make this "
          "call on all "
          "ranks, and keep only the writing of the file on rank 0.");
  return states;
}

std::vector<NamedTensor> Core::master_weights() {
  std::vector<NamedTensor> weights;
  const auto gather = [&](TrainingState& state) {
    std::unordered_map<const void*, at::Tensor> tied;
    for (const auto* list : {&state.registry.parameters, &state.registry.buffers}) {
      for (const auto& [name, tensor, persistent] : *list) {
        if (!persistent) continue;
        at::Tensor& values = tied[tensor.unsafeGetTensorImpl()];
        const std::optional<int> p = partition_.table.index_of(tensor);
        const bool narrow =
            list == &state.registry.parameters && tensor.is_floating_point() && tensor.element_size() == 2;
        if (!values.defined() && p && narrow)
          values = partition_.gatherer->gather(optimizers_.masters().values(*p), c10::kFloat, name).cpu();
        if (!values.defined())
          values = tensor.detach().to(c10::kCPU, narrow ? c10::kFloat : tensor.scalar_type(), false, true);
        weights.push_back({name, values});
      }
    }
  };
  at_rest("master_weights()", gather,
          "The master weights are partitioned, so call master_weights() on all ranks.");
  return weights;
}

Memory Core::memory() const {
  Memory memory{.scratch = partition_.comm.scratch_bytes() + control_.on_device().held_bytes() +
                           partition_.gatherer->held_bytes()};
  weights_.count(memory);
  backward_.unmanaged.count(memory);
  backward_.gradients.count(memory);
  optimizers_.count(memory);
  partition_.offloader.count(memory);
  memory.total = memory.parameters + memory.gradients + memory.optimizer + memory.scratch;
  return memory;
}

}  // namespace shardline

// Hands the engine's state out between steps: to checkpoints, and to the user.
#include "engine/checkpoint/checkpoint.h"
#include "engine/core.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {

void Core::at_rest(const char* call, const std::function<void(TrainingState&)>& work,
                   const std::string& advice) {
  const auto entered = enter(call);
  const PlainModes plain;
  come_to_rest({call, options_.timeout, advice});
  edit_check_.verify_now(EditCheck::Among::all);
  edit_check_.watch();
  // With nothing between them, these two only bring the user's edits into the shards.
  parameters_->begin_update();
  parameters_->end_update();
  TrainingState state = training_state();
  work(state);
}

void Core::to_load(const char* call, const std::function<void(TrainingState&)>& work) {
  const auto entered = enter(call);
  const PlainModes plain;
  come_to_rest({call, options_.timeout});
  edit_check_.verify_now(EditCheck::Among::frozen);  // a checkpoint may lack them
  TrainingState state = training_state();
  work(state);
}

void Core::come_to_rest(const Call& call) {
  parameters_->wait_for_all();
  team_.together(call, [&] { check_placement(); });
  take_in_new_parameters();
  take_state_edits(call);
  for (ShardedOptimizer& optimizer : optimizers_) {
    optimizer.rule().synchronize();
    optimizer.attributes().show();
  }
}

TrainingState Core::training_state() {
  // Partitioned weights that are written stay whole until they are stored, so that happens often.
  const auto wrote_frozen = [this, waiting = std::int64_t{0}](std::int64_t bytes) mutable {
    waiting += bytes;
    if (waiting < table_.plan().bucket_bytes()) return;
    waiting = 0;
    parameters_->begin_update();
  };
  return {*model_,
          optimizers_,
          guard_.registry(),
          table_,
          masters_,
          control_,
          comm_,
          *job_,
          options_,
          {.steps = earlier_steps_ + steps_, .weight_unit = control_.weight_unit()},
          background_save_,
          wrote_frozen};
}

void Core::require_whole_step() {
  team_.together(comm_.call(), [&] {
    if (!half_stepped_) return;
    throw CheckpointError(text(
        "CheckpointError on rank {}: an exception or an interrupt ended step() in the middle of its update, "
        "so nothing was saved.\nResume from the last checkpoint. To save when a signal arrives, call "
        "engine.save_if_preempted(folder) after each step.",
        team_.rank()));
  });
}

void Core::begin_load() {
  grad_attributes_.take_edits();
  grad_attributes_.clear();
  rebind_parameters();
  parameters_->begin_update();
}

void Core::end_load(const TrainingState& state) {
  parameters_->begin_update();
  for (int b = 0; b < table_.plan().bucket_count(); ++b) parameters_->publish(b);
  parameters_->end_update();
  parameters_->wait_for_all();
  table_.mark_changed(std::vector<bool>(table_.count(), true));
  edit_check_.watch();
  for (ShardedOptimizer& optimizer : optimizers_) optimizer.attributes().show(true);
  half_stepped_ = false;
  earlier_steps_ = state.progress.steps - steps_;
  control_.set_weight_unit(state.progress.weight_unit);
}

std::vector<ParameterState> Core::whole_state(int optimizer, const char* call) {
  std::vector<ParameterState> states;
  const auto gather = [&](TrainingState& /*state*/) {
    sources_.at(optimizer)->require_portable_state();
    const UpdateRule& rule = optimizers_[optimizer].rule();
    for (int p = 0; p < table_.count(); ++p) {
      const StateLayout layout = rule.layout(p);
      if (layout.empty()) continue;
      ParameterState& state =
          states.emplace_back(ParameterState{table_[p].tensor, layout.steps, layout.values});
      for (const auto& [name, slot] : layout.slots) {
        state.slots[name] = gatherer_->gather(rule.slot(p, name), slot.dtype, table_[p].name).cpu();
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
        const std::optional<int> p = table_.index_of(tensor);
        const bool narrow =
            list == &state.registry.parameters && tensor.is_floating_point() && tensor.element_size() == 2;
        if (!values.defined() && p && narrow)
          values = gatherer_->gather(masters_.values(*p), c10::kFloat, name).cpu();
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
  Memory memory{.scratch =
                    comm_.scratch_bytes() + control_.on_device().held_bytes() + gatherer_->held_bytes()};
  parameters_->count(memory);
  unmanaged_.count(memory);
  gradients_.count(memory);
  state_.count(memory);
  offloader_.count(memory);
  for (const ShardedOptimizer& optimizer : optimizers_) optimizer.rule().count(memory);
  memory.total = memory.parameters + memory.gradients + memory.optimizer + memory.scratch;
  return memory;
}

}  // namespace shardline

#pragma once

#include "engine/guard/guard.h"
#include "engine/optim/optimizers.h"
#include "engine/util/failure.h"

namespace shardline {

class BackgroundSave;
struct TrainingState;

/// The engine, behind both the C++ and the Python interface. core.cpp is a step, core_wrapping.cpp
/// takes parameters in, and core_state.cpp hands state out.
class Core {
 public:
  /// Collective. If the model, optimizers or options are refused, nothing has been changed.
  Core(std::unique_ptr<ModelSource> model, OptimizerSources optimizers, const std::shared_ptr<Job>& job,
       Options options);
  ~Core();

  /// A forward pass under the guard and the profiler. It ends on the thread that it began on.
  class Forward {
   public:
    explicit Forward(Core& core);

   private:
    Timeline::Scope span_;
    std::optional<Intercept> intercept_;
  };

  at::Tensor place(const at::Tensor& tensor, std::string_view field);
  /// `differentiate` runs autograd from the loss, with the gradient that it is given if defined.
  void backward(const at::Tensor& loss, const BackwardOptions& options,
                const std::function<void(const at::Tensor&)>& differentiate);
  StepResult step(const StepOptions& options);

  /// Tells the other ranks of an error that leaves one of the calls above, in case this rank stops.
  void note(const Failure& failure) const;

  /// Collective. Runs `work` on the engine at rest, with the user's edits of the state taken in.
  /// `call` is the user's, as a literal, and `advice` is for when only some ranks make it.
  void at_rest(const char* call, const std::function<void(TrainingState&)>& work,
               const std::string& advice = {});
  /// Collective, within at_rest(). Throws on all ranks if an exception ended the last update half way on any.
  void require_whole_step();
  /// The same for `work` that replaces the weights, which may therefore differ between the ranks.
  void to_load(const char* call, const std::function<void(TrainingState&)>& work);
  /// Collective, within to_load(), before `work` writes master weights and state.
  void begin_load();
  /// Collective, after it has: shows the model and the optimizers the new values, and clears the gradients.
  void end_load(const TrainingState& state);

  /// Collective. One optimizer's state, whole and in host memory.
  std::vector<ParameterState> whole_state(int optimizer, const char* call);
  /// Collective. The model's state dict in host memory, with master weights for the parameters.
  std::vector<NamedTensor> master_weights();
  [[nodiscard]] Rule rule(int optimizer) const { return sources_.at(optimizer)->rule(); }

  [[nodiscard]] Memory memory() const;
  [[nodiscard]] std::vector<std::string> quantized() { return weights_.quantized(); }
  void start_profile();
  /// Waits a few seconds at most for the other ranks' spans.
  Profile finish_profile();
  void abandon_profile() { partition_.device.timeline.abandon(); }

  void wait_for_parameters();
  /// Waits on the host until nothing of this engine runs any more.
  void drain() { partition_.comm.drain(); }
  void ignore(const at::Tensor& tensor) { guard_.placement.ignore(tensor); }
  void set_max_grad_norm(std::optional<double> norm);
  /// The `last` hint of a plain `loss.backward()`.
  void set_last(bool last) { backward_.tracker->set_last(last); }
  [[nodiscard]] bool last() const { return backward_.tracker->last(); }
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] Job& job() const { return *job_; }

 private:
  /// What a collective call goes on to do.
  enum class Purpose : std::uint8_t { backward, step, read, load };
  struct Settled {
    Communicator::Entered entered;
    StepReport agreed;  ///< For a step.
  };

  // core_wrapping.cpp
  [[nodiscard]] Inventory take_inventory(const std::string& call);
  /// Collective. Throws unless every tensor will get values, and the host has room for what is offloaded.
  [[nodiscard]] InitialValues check_before_wrapping();
  void wrap(InitialValues& initial);
  /// Tells a rank that runs out of device memory what this engine holds, and what to try.
  [[nodiscard]] std::shared_ptr<MemoryAdvisor> advise_on_memory(std::function<Memory()> held) const;
  /// Collective. Gives the parameters that the table has gained their places in all the parts.
  void grow(InitialValues& initial);
  [[nodiscard]] std::uint64_t membership() const;
  /// Collective if the optimizers have gained parameters.
  void take_in_new_parameters();
  /// Whether the optimizers hold any such tensor by now.
  [[nodiscard]] bool any_optimized(const std::function<bool(const at::Tensor&)>& is_wanted) const;
  [[nodiscard]] bool is_optimized(const at::Tensor& tensor) const {
    return any_optimized([&](const at::Tensor& held) { return held.is_same(tensor); });
  }

  // core_state.cpp
  [[nodiscard]] TrainingState training_state();

  // core.cpp
  /// Throws if the engine cannot be used any more.
  void require_usable(const char* call);
  /// Begins every collective call: takes in what the user has done since the last one, as far as the purpose
  /// needs it. If it throws, no weight or state has changed. The call lasts as long as the result.
  [[nodiscard]] Settled settle(const char* call, Purpose purpose, const StepOptions& options = {},
                               const std::string& advice = {});
  void check_placement();
  [[nodiscard]] Inspector* auditor();
  StepReport report(const StepOptions& options);
  void follow_up_unmanaged();
  /// The error for a step that was skipped once too often.
  std::optional<std::string> divergence_error();

  std::shared_ptr<Job> job_;
  std::unique_ptr<ModelSource> model_;
  OptimizerSources sources_;
  Options options_;
  bool loss_scaled_;
  std::optional<Inventory> inventory_;  ///< Needed only while wrapping.
  std::shared_ptr<MemoryAdvisor> memory_advisor_;

  // The parts. Each knows only those above it.
  Partition partition_;
  ModelWeights weights_;
  StepControl control_;
  Backward backward_;
  Optimizers optimizers_;
  Guard guard_;

  std::vector<at::Tensor> dormant_;  ///< See Inventory::dormant.
  std::uint64_t membership_ = 0;     ///< Of the optimizers, when their parameters were last looked at.
  std::int64_t earlier_steps_ = 0;   ///< Added to this engine's, gives the run's, across checkpoints.
  std::size_t optimizer_steps_ = 0;  ///< Calls of an optimizer's own step().
  bool warned_of_unmanaged_ = false;
  std::string profile_key_;
  std::shared_ptr<BackgroundSave> background_save_;
};

}  // namespace shardline

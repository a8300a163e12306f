#pragma once

#include "engine/backward/tracker.h"
#include "engine/guard/audit.h"
#include "engine/guard/batch_placer.h"
#include "engine/guard/leaf_check.h"
#include "engine/optim/agreement.h"
#include "engine/optim/sharded_optimizer.h"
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

  struct StepOptions {
    /// Steps this optimizer alone, and leaves the gradients in place. Otherwise steps all, and clears them.
    std::optional<int> optimizer{};
    /// The user's own loss scaler is at work, so a skipped step is no cause for a warning.
    bool expects_overflow = false;
  };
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
  void start_profile();
  /// Waits a few seconds at most for the other ranks' spans.
  Profile finish_profile();
  void abandon_profile() { device_.timeline.abandon(); }

  void wait_for_parameters();
  /// Waits on the host until nothing of this engine runs any more.
  void drain() { comm_.drain(); }
  void ignore(const at::Tensor& tensor) { guard_.ignore(tensor); }
  void set_max_grad_norm(std::optional<double> norm);
  /// The `last` hint of a plain `loss.backward()`.
  void set_last(bool last) { tracker_->set_last(last); }
  [[nodiscard]] bool last() const { return tracker_->last(); }
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] Job& job() const { return *job_; }

 private:
  /// The decision on the present gradients. Optimizers that step one after another share it.
  struct Decision {
    std::shared_ptr<Outcome> outcome;
    std::int64_t generation = -1;
    std::vector<bool> stepped;  ///< For each optimizer.
  };

  // core_wrapping.cpp
  [[nodiscard]] Inventory take_inventory(const std::string& call);
  /// Collective. Throws unless every tensor will get values, and the host has room for what is offloaded.
  [[nodiscard]] InitialValues check_before_wrapping();
  void require_offload_room() const;
  void wrap(InitialValues& initial);
  /// Collective. Gives the parameters that the table has gained their places in all the stores.
  void grow(InitialValues& initial);
  [[nodiscard]] std::uint64_t membership() const;
  /// Collective if the optimizers have gained parameters.
  void take_in_new_parameters();
  /// Whether the optimizers hold any such tensor by now.
  [[nodiscard]] bool any_optimized(const std::function<bool(const at::Tensor&)>& is_wanted) const;
  /// Collective. Takes in what the user has done to the optimizers' state.
  void take_state_edits(const Call& call);

  // core_state.cpp
  void come_to_rest(const Call& call);
  [[nodiscard]] TrainingState training_state();

  // core.cpp
  /// Throws if the engine cannot be used any more.
  void require_usable(const char* call);
  /// Begins a collective call. Throws if another is in progress.
  [[nodiscard]] Communicator::Entered enter(const char* call);
  void check_placement();
  [[nodiscard]] Inspector* auditor();
  [[nodiscard]] std::vector<int> chosen(const StepOptions& options) const;
  [[nodiscard]] bool has_decided(const StepOptions& options) const;
  StepReport report(const StepOptions& options);
  void rebind_parameters();
  void decide(const StepOptions& options, const StepReport& agreed, const std::vector<bool>& stepping);
  void update(const StepOptions& options);
  void follow_up_unmanaged();
  /// The error for a step that was skipped once too often.
  std::optional<std::string> divergence_error();

  std::shared_ptr<Job> job_;
  std::unique_ptr<ModelSource> model_;
  OptimizerSources sources_;
  Options options_;
  bool loss_scaled_;
  std::optional<Inventory> inventory_;  ///< Needed only while wrapping.
  std::int64_t id_;
  /// The ranks that the state is partitioned over.
  Team team_;
  Topology topology_;
  ParameterTable table_;
  DeviceContext device_;
  Communicator comm_;
  Offloader offloader_;
  std::shared_ptr<ShardGatherer> gatherer_;
  std::unique_ptr<ParameterStore> parameters_;
  std::unique_ptr<GradientStore> gradient_store_;
  StateStore state_;
  MasterWeights masters_;
  StepControl control_;
  Reducer reducer_;
  Gradients gradients_;
  GradAttributes grad_attributes_;
  UnmanagedGradients unmanaged_;
  UnshardedTensors unsharded_;
  EditCheck edit_check_;
  std::deque<ShardedOptimizer> optimizers_;
  PlacementGuard guard_;
  LeafCheck leaf_check_;
  BatchPlacer placer_;
  Audit audit_;
  std::shared_ptr<BackwardTracker> tracker_;

  std::uint64_t membership_ = 0;  ///< Of the optimizers, when their parameters were last looked at.
  Decision decision_;
  std::int64_t steps_ = 0;           ///< That this object has decided on.
  std::int64_t earlier_steps_ = 0;   ///< Added to those, gives the run's, across checkpoints.
  std::size_t optimizer_steps_ = 0;  ///< Calls of an optimizer's own step().
  bool half_stepped_ = false;        ///< The last update has begun and not ended.
  bool warned_of_unmanaged_ = false;
  std::string profile_key_;
  std::shared_ptr<BackgroundSave> background_save_;
};

}  // namespace shardline

#pragma once

#include <filesystem>

#include "engine/guard/audit.h"
#include "engine/optim/agreement.h"
#include "engine/util/failure.h"

namespace shardline {

struct TrainingState;

/// The engine, behind both the C++ and the Python interface.
class Core {
 public:
  /// Collective. If the model, optimizer or options are refused, nothing has been changed.
  Core(std::unique_ptr<ModelSource> model, std::unique_ptr<OptimizerSource> optimizer,
       const std::shared_ptr<Job>& job, Options options);
  ~Core();

  /// A forward pass under the guard and the profiler. It ends on the thread that it began on.
  class Forward {
   public:
    explicit Forward(Core& core);

   private:
    Timeline::Scope span_;
    std::optional<Intercept> intercept_;
  };

  at::Tensor place(const at::Tensor& tensor, std::string_view field) { return guard_.place(tensor, field); }
  /// `differentiate` runs autograd from the loss, with the gradient that it is given if defined.
  void backward(const at::Tensor& loss, const BackwardOptions& options,
                const std::function<void(const at::Tensor&)>& differentiate);
  StepResult step();

  /// Tells the other ranks of an error that leaves one of the calls above, in case this rank stops.
  void note(const Failure& failure) const;

  /// A `refusal` on any rank, which says why it has no `extra`, fails the call on all.
  void save(const std::filesystem::path& folder, const std::string& extra, const std::string& refusal = {});
  std::string load(const std::filesystem::path& folder);
  void export_weights(const std::filesystem::path& file);

  [[nodiscard]] Memory memory() const;
  void start_profile();
  /// Waits a few seconds at most for the other ranks' spans.
  Profile finish_profile();
  void abandon_profile() { comm_.timeline().abandon(); }

  void wait_for_parameters();
  /// Waits on the host until nothing of this engine runs any more.
  void drain() { comm_.streams().drain(); }
  void ignore(const at::Tensor& tensor) { guard_.ignore(tensor); }
  void set_max_grad_norm(std::optional<double> norm);
  /// The `last` hint of a plain `loss.backward()`.
  void set_last(bool last) { passes_->set_last(last); }
  [[nodiscard]] const Options& options() const { return options_; }

 private:
  static Inventory take_inventory(ModelSource& model, OptimizerSource& optimizer, const Options& options,
                                  const Job& job);
  void move_in();
  /// Takes what the user's optimizer held when it was wrapped, or has loaded since.
  std::vector<PriorState> adopt_loaded_state();
  void enter(const char* call);
  void check_placement();
  [[nodiscard]] Inspector* auditor();
  StepReport report(Settings& settings);
  StepResult apply(const StepReport& agreed, const Settings& settings);
  /// Collective. The error for a step that was skipped once too often.
  std::optional<std::string> diagnose(const StepResult& result, const StepReport& agreed);
  [[nodiscard]] TrainingState settled_state(const char* call);

  std::unique_ptr<ModelSource> model_;
  std::unique_ptr<OptimizerSource> user_optimizer_;
  Options options_;
  bool loss_scaled_;
  std::optional<Inventory> inventory_;  ///< Needed only while wrapping.
  std::int64_t id_;
  Plan plan_;
  Communicator comm_;
  FlatParameters parameters_;
  ShardOptimizer optimizer_;
  std::unique_ptr<GradientStore> gradients_;
  Reducer reducer_;
  Gatherer gatherer_;
  PlacementGuard guard_;
  Audit audit_;
  std::optional<Replicas> replicas_;
  std::optional<Passes> passes_;

  std::int64_t steps_ = 0;          ///< Calls of step() on this object.
  std::int64_t earlier_steps_ = 0;  ///< Added to those, gives the run's, across checkpoints.
  /// In fp16, weights are divided by this power of two, so that the loss scale need not absorb them.
  double weight_unit_ = 1;
  std::string profile_key_;
};

}  // namespace shardline

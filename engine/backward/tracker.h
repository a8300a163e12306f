#pragma once

#include "engine/backward/grad_attributes.h"
#include "engine/backward/leaf_hooks.h"
#include "engine/backward/running_backward.h"
#include "engine/backward/unmanaged_gradients.h"
#include "engine/weights/parameter_store.h"

namespace shardline {

/// Turns what autograd does into passes. A pass is one backward, whether this engine's backward()
/// runs it, or a plain `loss.backward()`, or another engine. docs/architecture.md follows one.
class BackwardTracker final : public RunningBackward::Member,
                              public std::enable_shared_from_this<BackwardTracker> {
 public:
  struct Parts {
    const Job& job;
    const ParameterTable& table;
    ParameterStore& parameters;
    Reducer& reducer;
    Gradients& gradients;
    GradAttributes& attributes;
    UnmanagedGradients& unmanaged;
    Communicator& comm;
    Timeline& timeline;
    /// Called with the leaves of each graph that reaches the parameters.
    std::function<void(const std::vector<at::Tensor>&)> on_graph;
    /// Called at the end of each pass, before its gradients are finished.
    std::function<void()> before_finish;
    bool uneven;
  };

  BackwardTracker(std::int64_t engine, bool loss_scaled, Parts parts);
  ~BackwardTracker() override { retire(); }

  /// Hooks the parameters that the table has gained.
  void grow();
  /// After a conversion has dropped the parameter's autograd node.
  void rehook(int parameter);
  /// Lets go of the parameters, for a newer engine.
  void hand_over();
  [[nodiscard]] bool retired() const { return retired_; }

  /// Runs `backward` as one pass, which is finished also if it throws.
  void run(const BackwardOptions& options, const std::function<void()>& backward);
  /// Collective, with `uneven`. Takes part in the other ranks' passes until none has any left.
  void catch_up(bool to_step);
  /// The hint of passes that a plain `loss.backward()` starts.
  void set_last(bool last) { plain_last_ = last; }
  [[nodiscard]] bool last() const { return plain_last_; }
  /// Rethrows, once, an error that a hook stored because autograd would have changed its type.
  void rethrow();

  /// Whether this process has another engine that a plain backward could reach.
  [[nodiscard]] static bool has_rivals();
  /// No rank has. Until the next engine is made, a plain backward then needs no election.
  void note_no_rivals() { alone_among_ = parts_.job.engines_made; }

  // From autograd's thread.
  void before_gradient();
  void after_gradient(int parameter);
  /// False if the caller must hand autograd the gradient instead.
  bool add_product(int parameter, const at::Tensor& grad_output, const at::Tensor& input);
  void finish_pass(bool threw) override;
  [[nodiscard]] bool is_uneven() const override { return parts_.uneven; }

 private:
  void retire();
  void begin(BackwardCall call);
  void open_pass(const BackwardCall& call);
  void begin_from_hook();
  template <class Work>
  void in_hook(const Work& work);

  std::int64_t engine_;
  bool loss_scaled_;
  Parts parts_;
  std::vector<std::unique_ptr<internals::AccumulatorHooks>> hooks_;
  std::vector<std::unique_ptr<internals::AccumulatorHooks>> unmanaged_hooks_;
  bool plain_last_ = true;
  bool retired_ = false;
  int alone_among_ = 1;  ///< The number of engines that had been made when this one had no rivals.
  bool warned_of_hook_ = false;
  bool more_may_come_ = false;  ///< From other ranks, into the gradients that p.grad shows.
  bool silenced_ = false;
  std::exception_ptr stored_;

  std::optional<BackwardCall> pass_;  ///< While one is under way.
  int graph_ = -1;
  std::optional<Timeline::Scope> span_;
};

}  // namespace shardline

#pragma once

#include <deque>

#include "engine/shard/gatherer.h"
#include "engine/shard/ownership.h"
#include "engine/shard/placeholder.h"
#include "engine/shard/reducer.h"
#include "engine/shard/replicas.h"

namespace shardline {

struct RunningBackward;

/// The backward passes since the gradients were last cleared.
struct Tally {
  int passes = 0;
  int weighted = 0;
  double weight = 0;
  bool threw = false;
  bool assigned = false;   ///< The user put a gradient of their own into `p.grad`.
  bool misscaled = false;  ///< A pass had another loss scale than this engine's.

  static void fields(auto& self, auto& visit) {
    visit(self.passes, self.weighted, self.weight, self.threw, self.assigned, self.misscaled);
  }
};

/// Turns what autograd does into passes of the reducer. A pass is one backward, whether this
/// engine's backward() runs it, or a plain `loss.backward()`, or another engine.
class Passes {
 public:
  /// `on_graph` is called inside each graph that reaches the parameters.
  Passes(std::int64_t engine, const FlatParameters& parameters, Replicas& replicas, Reducer& reducer,
         Gatherer& gatherer, Communicator& comm, bool loss_scaled, std::function<void()> on_graph);

  /// Runs `backward` as one pass, which is finished also if it throws.
  void run(const BackwardOptions& options, const std::function<void()>& backward);
  /// The hint of passes that a plain `loss.backward()` starts.
  void set_last(bool last) { plain_last_ = last; }

  /// Before a step: ends a pass that threw, and takes in what the user did to `p.grad`.
  void settle();
  /// Shows the placeholders again, if the gradients outlive a settle().
  void show_placeholders();
  [[nodiscard]] const Tally& tally() const { return tally_; }
  void clear();

  /// Throws what a hook had to keep to itself.
  void rethrow() const;
  /// After a conversion has dropped the parameter's autograd node.
  void rehook(int parameter);
  [[nodiscard]] bool retired() const { return retired_; }
  /// Lets go of the parameters, for a newer engine.
  void retire();

  // From autograd's thread.
  void before_gradient();
  void after_gradient(int parameter);
  /// False if the caller must hand autograd the gradient instead.
  bool add_product(int parameter, const at::Tensor& grad_output, const at::Tensor& input);

 private:
  void begin(const BackwardCall& call);
  void begin_from_hook();
  void finish(bool threw);
  void join(const std::shared_ptr<RunningBackward>& backward, bool leads);
  static void finish_all(RunningBackward& backward, bool threw);
  static void finish_with_graph(const std::shared_ptr<RunningBackward>& backward);
  void take_user_edits();
  void take_real_gradients();
  void finish_outsiders();
  template <class Work>
  void in_hook(const Work& work);

  std::int64_t engine_;
  const FlatParameters& parameters_;
  Replicas& replicas_;
  Reducer& reducer_;
  Gatherer& gatherer_;
  Communicator& comm_;
  bool loss_scaled_;
  std::function<void()> on_graph_;
  /// Those of the parameters, then those of the outsiders.
  std::deque<Placeholder> placeholders_;
  std::vector<std::unique_ptr<LeafHooks>> hooks_;

  Tally tally_;
  bool plain_last_ = true;
  bool retired_ = false;
  std::exception_ptr deferred_;

  std::optional<BackwardCall> open_;
  std::weak_ptr<RunningBackward> backward_;  ///< Expires unfinished if a plain backward throws.
  int graph_ = -1;
  std::optional<Timeline::Scope> span_;
  /// What callbacks left in autograd's hands use to see whether this object still exists.
  std::shared_ptr<Passes*> self_ = std::make_shared<Passes*>(this);
};

}  // namespace shardline

#pragma once

#include "engine/backward/reducer.h"
#include "engine/dispatch/dispatch.h"
#include "engine/shard/sharded_tensor.h"

namespace shardline {

/// The backward passes that the present gradients come from.
struct BackwardCounts {
  int passes = 0;
  int weighted = 0;        ///< Those that had a loss weight.
  double loss_weight = 0;  ///< This rank's sum of them.
  bool threw = false;
  bool assigned = false;   ///< The user put a gradient into `p.grad` where there was none.
  bool carried = false;    ///< A step left some gradients to a later one.
  bool misscaled = false;  ///< A pass had another loss scale than this engine's.

  static void flags(auto& self, auto& visit) {
    visit(self.threw, self.assigned, self.carried, self.misscaled);
  }
};

/// What the ranks tell each other in order to finish the gradients. Its flags are combined by "or".
struct GradientReport {
  BackwardCounts counts;
  bool unfinished = false;
  std::vector<bool> present;    ///< For each parameter.
  std::vector<bool> open;       ///< For each bucket.
  std::vector<bool> trainable;  ///< For each bucket.

  static void flags(auto& self, auto& visit) {
    visit(self.counts, self.unfinished, self.present, self.open, self.trainable);
  }
};

/// The gradients as the user means them: the mean over all ranks and passes.
///
/// The shards hold a sum. A parameter's gradient is that sum, times the factor that the user has
/// multiplied it by, over the divisor and the loss scale. The gradients are *finished* once every
/// rank's part is in the shards, and all ranks know the divisor, the norms, and which parameters have
/// a gradient. They are so after each backward that communicates.
class Gradients {
 public:
  /// `loss_scale` is a double on the device, or undefined where the loss is not scaled.
  Gradients(const ParameterTable& table, GradientStore& store, Reducer& reducer, Kernels& kernels,
            Communicator& comm, View loss_scale);
  void grow();

  /// Counts a pass, and readies the shards to take more.
  void begin_pass(const BackwardCall& call);
  /// A parameter gets a gradient from this rank.
  void note_gradient(int parameter);
  /// Adds this rank's part of the mean, outside of a pass.
  void add(int parameter, const at::Tensor& gradient);
  [[nodiscard]] BackwardCounts& counts() { return counts_; }
  /// Whether the sums carry a loss weight or a loss scale.
  [[nodiscard]] bool is_scaled() const { return current_loss_scale_.defined() || counts_.weighted > 0; }

  [[nodiscard]] bool finished() const { return finished_; }
  [[nodiscard]] GradientReport report() const;
  /// Collective. Finishes the gradients, given all ranks' reports, with the sum of their loss weights.
  void finish(const GradientReport& agreed, std::vector<int> bucket_order = {});
  /// The same, with an exchange of its own. Throws RankError unless all ranks pass the same `engine`.
  void finish(const Call& call, std::uint64_t engine);
  /// The same after writes. If all ranks had finished gradients and then wrote `only` one, the cost does not
  /// grow with the model, so that a loop over the parameters stays linear.
  void finish_edit(const Call& call, std::uint64_t engine, std::optional<int> only);

  /// Of all ranks if the gradients are finished, and else of this rank.
  [[nodiscard]] const std::vector<bool>& present() const { return present_; }
  /// Grows whenever the gradients are new, and not merely edited.
  [[nodiscard]] std::int64_t generation() const { return generation_; }

  // These need finished gradients.

  /// Multiplies the shards by the factors, which are then one. All ranks must do so together, since the
  /// norms are summed without the factors. It leaves the gradients unfinished if there were any.
  void fold_factors();
  /// A write needs folded factors. It leaves the gradients unfinished, since their norms change.
  ShardedTensor values(int parameter);
  /// Doubles on the device, one for each parameter. `order` is 1, 2 or infinity.
  at::Tensor norms(double order);
  /// Runs `edit` on the factors of these parameters.
  void scale(const std::vector<bool>& parameters, const std::function<void(const at::Tensor&)>& edit);

  /// Makes these gradients zero, or with `drop` absent.
  void discard(const std::vector<bool>& parameters, bool drop);
  /// After a step that left `carried` for a later one: starts the counts anew.
  void start_over(const std::vector<bool>& carried);

  /// What the update multiplies the shards by. See kernels::DecideArgs.
  struct Scaling {
    View squares, factors, loss_scale;
    double divisor;
  };
  [[nodiscard]] Scaling scaling();
  void count(Memory& memory) const;

 private:
  /// Turns a sum in the shards into the mean, but for its factor.
  [[nodiscard]] at::Tensor unscale() const;
  /// Multiplies the shards by a parameter's factor, which is then one.
  void fold_factor(int parameter);

  const ParameterTable& table_;
  GradientStore& store_;
  Reducer& reducer_;
  Kernels& kernels_;
  Communicator& comm_;
  View current_loss_scale_;
  View loss_scale_;  ///< That the present gradients were made with.
  View factors_;
  std::vector<bool> has_factor_;
  bool any_factor_ = false;  ///< False only if none of those is set.
  std::vector<bool> present_;
  std::vector<bool> unmeasured_;  ///< Written since their norms were taken.
  BackwardCounts counts_;
  double divisor_;
  bool finished_ = true;
  std::int64_t generation_ = 0;
};

}  // namespace shardline

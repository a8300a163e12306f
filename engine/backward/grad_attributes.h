#pragma once

#include "engine/backward/gradients.h"
#include "engine/shard/stand_in.h"

namespace shardline {

/// Collective. Replaces `values` by their mean over the ranks.
using Average = std::function<void(const View& values)>;

/// Keeps a stand-in for each gradient in `p.grad`, and follows what the user does to it. That is
/// also how the engine hears of zero_grad(), whoever calls it.
class GradAttributes final : public StandInOwner {
 public:
  GradAttributes(std::uint64_t engine, const ParameterTable& table, Gradients& gradients,
                 std::shared_ptr<ShardGatherer> gatherer, Average average);
  ~GradAttributes() override { retire(); }

  /// After a pass: puts the stand-ins in place.
  void show();
  /// Takes in what the user dropped, zeroed, edited or assigned. Collective if the user did so on all ranks.
  void take_edits();
  /// Before a pass: also empties `p.grad` for autograd, and drops the gradients that a step has used.
  void withdraw();
  /// Warns once if a `p.grad` is a view: the user expects the next pass to write into its base.
  void warn_of_views();

  /// An optimizer's own step() leaves its gradients in place, as in PyTorch.
  void mark_stepped(const std::vector<bool>& parameters);
  /// Drops all gradients.
  void clear();
  /// Lets go of the parameters.
  void retire();

  /// Whether the user has scaled any of these gradients since the last step.
  [[nodiscard]] bool rescaled_since_step(const std::vector<bool>& parameters) const;

  /// Runs before the user reads or edits a gradient.
  std::function<void()> before_use = [] {};
  /// Whether other ranks may make further passes after this rank's last.
  bool uneven = false;

  ShardedTensor values_of(const StandIn& stand_in) override;
  [[nodiscard]] bool computes(Operation::Kind kind, const StandIn& stand_in) const override;
  std::vector<at::Tensor> compute(const Operation& operation,
                                  const std::vector<StandIn*>& stand_ins) override;

 private:
  enum class State : std::uint8_t {
    absent,
    live,
    zeroing,  ///< Zeroed by the user, which the shards have yet to follow.
    zero,
    stepped,  ///< Used by a step, and not cleared since.
  };

  struct Attribute {
    std::unique_ptr<StandInHandle> handle;
    State state = State::absent;
    bool rescaled = false;     ///< Since the last step.
    bool not_cleared = false;  ///< A backward found the gradient of the step before.
  };

  void require_finished(const std::string& call);
  void apply_zeros();
  /// Parks the stand-ins of these gradients, and discards them.
  void drop(const std::vector<bool>& parameters);
  void assign(int parameter, const at::Tensor& gradient, bool into_scaled_sum);
  [[nodiscard]] std::vector<bool> in_state(State state) const;

  std::uint64_t engine_;
  const ParameterTable& table_;
  Gradients& gradients_;
  std::shared_ptr<ShardGatherer> gatherer_;
  Average average_;
  std::vector<Attribute> attributes_;
  bool in_pass_ = false;
  bool zeros_due_ = false;    ///< False only if no attribute is `zeroing`.
  bool has_stepped_ = false;  ///< Since the counts last started over.
  bool warned_of_clearing_ = false;
  bool warned_of_views_ = false;
};

}  // namespace shardline

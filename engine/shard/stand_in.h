// A stand-in is the tensor that the user finds in `p.grad` or `optimizer.state`. It has the shape and
// strides of the whole tensor, but no memory: its values are partitioned across the ranks.
//
// The dispatcher hook sees every operator on it. A few need only the shards (see Operation). Any
// other gathers the values into the stand-in's storage, where its views and aliases find them too.
// It is then an ordinary tensor, until the engine takes this rank's part back.
#pragma once

#include "engine/dispatch/dispatch.h"
#include "engine/shard/fingerprints.h"
#include "engine/shard/shard_gatherer.h"

namespace shardline {

class StandIn;

/// An operator on whole stand-ins that can be computed from their shards.
struct Operation {
  enum class Kind : std::uint8_t {
    norm,  ///< Over all elements.
    zero,
    scale,        ///< Multiplies or divides by one number.
    unscale,      ///< GradScaler's: scales, and reports elements that are not finite.
    elementwise,  ///< In place, with no other operand but single numbers.
  };
  Kind kind;
  double order = 2;                        ///< Of a norm: 1, 2 or infinity.
  std::optional<c10::ScalarType> dtype{};  ///< Of a norm's result.
  std::uint64_t digest = 0;                ///< Of an edit and the numbers that the host knows of it.
  std::vector<at::Tensor> on_device{};     ///< Its other numbers.
  /// Runs an edit on a flat tensor.
  std::function<void(const at::Tensor&)> apply{};
};

/// Runs an edit on each of this rank's runs.
void edit_runs(const ShardedTensor& values, const Operation& edit);

/// Knows where the values of some stand-ins are.
class StandInOwner {
 public:
  virtual ~StandInOwner() = default;

  /// May be collective.
  virtual ShardedTensor values_of(const StandIn& stand_in) = 0;
  [[nodiscard]] virtual bool computes(Operation::Kind kind, const StandIn& stand_in) const;
  /// Returns the result for each stand-in, if the operation has one. By default it edits each run.
  virtual std::vector<at::Tensor> compute(const Operation& operation, const std::vector<StandIn*>& stand_ins);

  /// Of what the user did to the stand-ins, which must be alike on all ranks.
  Fingerprints edits;

 protected:
  void note_edit(const Operation& operation, const std::vector<StandIn*>& stand_ins);
};

class StandIn final : public Watcher {
 public:
  /// Null for any other tensor. Views of a stand-in lead to it.
  static StandIn* of(const at::Tensor& tensor);
  /// Collective for a stand-in, which stays one. Any other tensor is returned as it is.
  static at::Tensor whole(const at::Tensor& tensor, ShardGatherer& gatherer);

  StandIn(std::string name, int parameter, std::string slot, TensorLayout layout, StandInOwner* owner,
          const std::shared_ptr<ShardGatherer>& gatherer);
  ~StandIn() override;

  [[nodiscard]] bool has_values() const override { return gathered_; }
  bool answer(const c10::OperatorHandle& op, torch::jit::Stack& stack) override;
  std::shared_ptr<void> before_use(const Use& use) override;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] int parameter() const { return parameter_; }
  [[nodiscard]] const std::string& slot() const { return slot_; }
  /// Where the values are, unless they have been gathered. Throws Error if they are gone.
  [[nodiscard]] ShardedTensor values() const;
  /// Whether `tensor` has all of the stand-in's elements, once each.
  [[nodiscard]] bool is_covered_by(const at::Tensor& tensor) const;

 private:
  friend class StandInHandle;

  void gather();
  void point_to(const View& memory);

  std::string name_;
  int parameter_;
  std::string slot_;
  TensorLayout layout_;
  StandInOwner* owner_;                  ///< Null once its owner has let go of it.
  std::optional<ShardedTensor> parked_;  ///< The values that it had then.
  std::weak_ptr<ShardGatherer> gatherer_;
  c10::StorageImpl* storage_ = nullptr;  ///< Which holds this object.
  std::weak_ptr<StandIn> self_;
  View memory_;
  bool gathered_ = false;
  bool written_ = false;
};

/// An owner's hold on one stand-in.
class StandInHandle {
 public:
  StandInHandle(std::string name, int parameter, std::string slot, const TensorLayout& layout,
                StandInOwner& owner, const std::shared_ptr<ShardGatherer>& gatherer);
  StandInHandle(const StandInHandle&) = delete;
  StandInHandle& operator=(const StandInHandle&) = delete;
  ~StandInHandle() { stand_in_->owner_ = nullptr; }

  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }
  [[nodiscard]] const TensorLayout& layout() const { return stand_in_->layout_; }
  /// Whether `other` is the stand-in or an alias of it, and not a new tensor in its place.
  [[nodiscard]] bool is(const at::Tensor& other) const;
  /// Whether nobody else has ever seen it or still holds it, so that it can stand for new values.
  [[nodiscard]] bool reusable() const;

  /// Adds the values to `edits` if they are gathered, where the user can write anything.
  void add_gathered(Fingerprints& edits) const;
  /// Writes to the shards what the user changed since it was gathered. True if anything may have.
  bool take_edits();
  /// Frees the gathered memory. The tensor follows the shards again.
  void release_values();
  /// Lets go of the tensor. If the user still holds it, it keeps `values()`.
  void park(const std::function<std::optional<ShardedTensor>()>& values);

 private:
  std::shared_ptr<StandIn> stand_in_;
  c10::Storage storage_;
  std::vector<std::int64_t> strides_;
  at::Tensor tensor_;
};

/// While alive, operators on this thread are free of the user's autograd, inference and autocast modes.
class PlainModes {
  c10::InferenceMode ordinary_{false};
  at::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

}  // namespace shardline

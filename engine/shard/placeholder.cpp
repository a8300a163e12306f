#include "engine/shard/placeholder.h"

#include "shardline/errors.h"

namespace shardline {

struct Placeholder::Trap final : Watcher {
  explicit Trap(std::string refusal) : refusal(std::move(refusal)) {}

  bool before_use(const c10::OperatorHandle& op) override {
    const std::string& name = op.operator_name().name;
    if (name == "aten::zero_" || name == "aten::_foreach_zero_") {
      zeroed = true;
      return false;
    }
    if (name == "aten::detach_" || name == "aten::requires_grad_") return false;
    if (name == "aten::detach") return true;  // its result is a placeholder too
    throw Error(name + " was given " + refusal);
  }

  std::string refusal;
  bool zeroed = false;
};

Placeholder::Placeholder(at::Tensor parameter, const View& cell, std::string refusal)
    : parameter_(std::move(parameter)),
      trap_(std::make_shared<Trap>(std::move(refusal))),
      storage_(watched_storage(cell, trap_)) {}

void Placeholder::show() {
  // Assigning to `p.grad.data` gives the tensor other memory, and it is then the user's gradient.
  if (!tensor_.defined() || !tensor_.storage().is_alias_of(storage_)) {
    tensor_ = tensor_over(storage_, parameter_.scalar_type(), parameter_.sizes(),
                          std::vector<std::int64_t>(parameter_.dim(), 0));
    set_watched(tensor_, true);
  }
  parameter_.mutable_grad() = tensor_;
  trap_->zeroed = false;
  shown_ = true;
}

Placeholder::Fate Placeholder::take_back() {
  if (!std::exchange(shown_, false)) return Fate::untouched;
  at::Tensor& gradient = parameter_.mutable_grad();
  if (!gradient.defined() || !gradient.has_storage() || !gradient.storage().is_alias_of(storage_)) {
    return Fate::dropped;
  }
  gradient.reset();
  return trap_->zeroed ? Fate::zeroed : Fate::untouched;
}

}  // namespace shardline

#include "engine/optim/step_control.h"

#include "engine/util/text.h"
#include "kernels/math.h"

namespace shardline {

using kernels::Control;

StepControl::StepControl(Kernels& kernels, Communicator& comm, bool loss_scaled)
    : kernels_(kernels),
      comm_(comm),
      loss_scaled_(loss_scaled),
      control_(kernels.allocate(DType::byte, sizeof(Control))) {
  set({.loss_scale = loss_scaled ? kernels::kInitialLossScale : 1});
}

std::shared_ptr<Outcome> StepControl::decide(const Gradients::Scaling& gradients,
                                             std::optional<double> max_norm, bool expects_overflow) {
  constexpr std::size_t kMostSpare = 8;
  // The user may still hold a result, and then it is theirs.
  const auto free =
      std::ranges::find_if(spare_, [](const auto& outcome) { return outcome.use_count() == 1; });
  const std::shared_ptr<Outcome> outcome =
      free != spare_.end() ? *free : std::make_shared<Outcome>(kernels_, comm_);
  if (free != spare_.end()) spare_.erase(free);
  while (spare_.size() > kMostSpare) spare_.pop_front();
  kernels_.decide({.control = control_,
                   .squares = gradients.squares,
                   .factors = gradients.factors,
                   .loss_scale = gradients.loss_scale,
                   .divisor = gradients.divisor,
                   .max_norm = max_norm.value_or(HUGE_VAL),
                   .dynamic_scale = loss_scaled_});
  outcome->fetch(control_);
  under_way_.push_back({outcome, expects_overflow || loss_scaled_});
  return outcome;
}

std::shared_ptr<Outcome> StepControl::skip(double grad_norm) {
  return std::make_shared<Outcome>(
      Control{.grad_norm = grad_norm, .loss_scale = loss_scaled_ ? get().loss_scale : 1});
}

View StepControl::loss_scale() const {
  return loss_scaled_ ? control_.part(offsetof(Control, loss_scale), sizeof(double)).as(DType::f64) : View();
}

void StepControl::catch_up() {
  for (; !under_way_.empty() && under_way_.front().outcome->ready(); under_way_.pop_front()) {
    const auto& [outcome, expects_overflow] = under_way_.front();
    latest_ = outcome->get();
    spare_.push_back(outcome);
    if (latest_.skipped_in_a_row == 1 && !expects_overflow && comm_.team().rank() == 0) {
      TORCH_WARN("shardline skipped a step on all ranks, because its gradients were not finite.");
    }
  }
}

bool StepControl::near_skip_limit() const {
  return latest_.skipped_in_a_row + 1 >= kMostSkipped ||
         (loss_scaled_ && latest_.loss_scale <= kernels::kSmallestLossScale);
}

std::string StepControl::divergence_error(const std::string& culprit) const {
  const Control control = get();
  return text(
      "step() on rank {}: {}, first in {}.\nThe weights are those of the last good step. Look at the data "
      "and the learning rate{}.",
      comm_.team().rank(),
      loss_scaled_ && control.loss_scale <= kernels::kSmallestLossScale
          ? text("the loss scale has collapsed to {}, and gradients are still not finite", control.loss_scale)
          : text("{} steps in a row were skipped, because gradients were not finite",
                 control.skipped_in_a_row),
      culprit, loss_scaled_ ? ", or use bf16" : "");
}

Control StepControl::get() const { return *View::of(control_.tensor().cpu()).get<Control>(); }

void StepControl::set(const Control& control) {
  for (const UnderWay& earlier : under_way_) earlier.outcome->get();
  catch_up();
  kernels_.upload(control_, std::vector{control});
  latest_ = control;
}

}  // namespace shardline

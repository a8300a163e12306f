#include "engine/optim/outcome.h"

#include "kernels/math.h"

namespace shardline {

using kernels::Control;

Outcome::Outcome(const Control& control) : control_(View::allocate(c10::kCPU, DType::byte, sizeof(Control))) {
  *control_.get<Control>() = control;
}

Outcome::Outcome(Communicator& comm, std::int64_t upload_bytes)
    : watchdog_(&comm.job().team.watchdog()),
      upload_(comm.kernels().allocate_pinned(upload_bytes)),
      control_(comm.kernels().allocate_pinned(sizeof(Control))),
      arrived_(comm.make_event()) {}

void Outcome::fetch(const View& control) {
  control_.tensor().copy_(control.as(DType::byte).tensor(), true);
  arrived_->record(Lane::compute);
  unread_ = true;
}

const Control& Outcome::get() {
  if (unread_) {
    // The copy from the device may not have run yet.
    arrived_->synchronize();
    watchdog_->check();  // an abort ends the wait too, and leaves nonsense
    unread_ = false;
  }
  return *control_.get<Control>();
}

bool StepResult::applied() const { return outcome_->get().applied != 0; }
double StepResult::grad_norm() const { return outcome_->get().grad_norm; }
double StepResult::loss_scale() const { return outcome_->get().loss_scale; }

std::shared_ptr<Outcome> OutcomeLog::next(std::int64_t upload_bytes) {
  constexpr std::size_t kMostSpare = 8;
  // The user may still hold a result, and then it is theirs.
  const auto free = std::ranges::find_if(spare_, [&](const auto& outcome) {
    return outcome.use_count() == 1 && outcome->upload().count == upload_bytes;
  });
  if (free == spare_.end()) {
    if (spare_.size() > kMostSpare) spare_.pop_front();
    return under_way_.emplace_back(std::make_shared<Outcome>(comm_, upload_bytes));
  }
  under_way_.push_back(std::move(*free));
  spare_.erase(free);
  return under_way_.back();
}

void OutcomeLog::catch_up() {
  for (; !under_way_.empty() && under_way_.front()->ready(); under_way_.pop_front()) {
    latest_ = under_way_.front()->get();
    spare_.push_back(under_way_.front());
    // In fp16 a skipped step is how the loss scale finds its level.
    if (latest_.skipped_in_a_row == 1 && !loss_scaled_ && comm_.job().team.rank() == 0) {
      TORCH_WARN("shardline skipped a step on all ranks, because its gradients were not finite.");
    }
  }
}

bool OutcomeLog::on_the_brink() const {
  return latest_.skipped_in_a_row + 1 >= kMostSkipped ||
         (loss_scaled_ && latest_.loss_scale <= kernels::kSmallestLossScale);
}

void OutcomeLog::reset(const Control& control) {
  catch_up();
  latest_ = control;
}

}  // namespace shardline

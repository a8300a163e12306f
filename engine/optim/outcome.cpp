#include "engine/optim/outcome.h"

namespace shardline {

using kernels::Control;

Outcome::Outcome(const Control& control) : control_(View::allocate(c10::kCPU, DType::byte, sizeof(Control))) {
  *control_.get<Control>() = control;
}

Outcome::Outcome(Kernels& kernels, Communicator& comm)
    : watchdog_(&comm.team().watchdog()),
      control_(kernels.allocate_pinned(sizeof(Control))),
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

}  // namespace shardline

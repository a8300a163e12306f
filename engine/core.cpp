// One step: forward, backward, agreement, decision, update.
#include "engine/core.h"

#include <ATen/ops/full_like.h>

#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {

void Core::require_usable(const char* call) {
  if (backward_.tracker->retired()) {
    throw Error(text("{} on rank {}: a newer engine has taken over this engine's parameters. Use that one.",
                     call, partition_.team.rank()));
  }
  backward_.tracker->rethrow();
}

Core::Settled Core::settle(const char* call, Purpose purpose, const StepOptions& options,
                           const std::string& advice) {
  const Team& team = partition_.team;
  if (const char* outer = partition_.comm.entered()) {
    throw Error(text(
        "{} on rank {} came in the middle of {}, as from a signal handler, a hook or another thread, and "
        "did nothing.\nTo save when a signal arrives, call engine.save_if_preempted(folder) after each step.",
        call, team.rank(), outer));
  }
  RunningBackward::finish_abandoned();
  require_usable(call);
  Settled settled{{partition_.comm, call}, {}};
  // A pass takes in the edits of the gradients as it begins, since a plain backward does not come through
  // here.
  if (purpose == Purpose::backward) return settled;

  const PlainModes plain;
  if (purpose == Purpose::step) backward_.tracker->catch_up(true);
  const Call meeting{call, options_.timeout, advice};
  weights_.store().wait_for_all();
  if (purpose != Purpose::step) {
    team.together(meeting, [&] {
      check_placement();
      partition_.late.check(true);
    });
    take_in_new_parameters();
    optimizers_.take_state_edits(meeting);
    for (ShardedOptimizer& optimizer : optimizers_.each()) {
      optimizer.rule().synchronize();
      optimizer.attributes().show();
    }
    weights_.take_edits_at_rest(purpose == Purpose::load);
    return settled;
  }

  // A step makes the same checks in one exchange, and does not wait for the device.
  take_in_new_parameters();
  backward_.attributes.take_edits();
  std::optional<Timeline::Scope> wait_span;
  const StepReport& agreed = settled.agreed = agree(team, meeting, loss_scaled_, [&] {
    check_placement();
    partition_.late.check(false);
    StepReport own = report(options);
    wait_span.emplace(partition_.device.timeline, SpanKind::agree);
    return own;
  });
  wait_span.reset();
  job_->stop_agreed = job_->stop_agreed || agreed.stop_requested;
  if (!agreed.has_rivals) backward_.tracker->note_no_rivals();
  backward_.gradients.finish(agreed.gradients);
  weights_.take_edits(agreed.weights, optimizers_.steps());
  partition_.late.start(agreed.identity.gradient_edits);
  partition_.late.start(agreed.identity.state_edits);
  return settled;
}

void Core::note(const Failure& failure) const {
  partition_.team.watchdog().note_error(failure.message, failure.kind == Failure::Kind::placement);
}

void Core::check_placement() {
  guard_.placement.check();
  for (int p = 0; p < partition_.table.count(); ++p) {
    if (!weights_.store().is_bound(p) && !owner_of(partition_.table[p].tensor)) backward_.tracker->rehook(p);
  }
}

Inspector* Core::auditor() {
  return options_.audit_steps < 0 || optimizers_.steps() < options_.audit_steps ? &guard_.audit : nullptr;
}

at::Tensor Core::place(const at::Tensor& tensor, std::string_view field) {
  if (!tensor.defined()) return tensor;
  guard_.leaves.note_input(tensor);
  return guard_.batches.place(tensor, field, auditor() != nullptr);
}

Core::Forward::Forward(Core& core) : span_(core.partition_.device.timeline, SpanKind::forward) {
  core.require_usable("forward()");
  core.partition_.device.streams->follow();
  core.check_placement();
  core.guard_.leaves.note_forward();
  if (core.auditor() != nullptr) intercept_.emplace(true, core.auditor());
}

void Core::backward(const at::Tensor& loss, const BackwardOptions& options,
                    const std::function<void(const at::Tensor&)>& differentiate) {
  const Settled settled = settle("backward()", Purpose::backward);
  partition_.team.watchdog().check();
  if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad()) {
    throw std::invalid_argument(
        text("backward() on rank {} needs a loss of one element that requires a gradient, and got {}.",
             partition_.team.rank(),
             !loss.defined()     ? "none"
             : loss.numel() != 1 ? "shape " + shape_text(loss.sizes())
                                 : "one that does not"));
  }
  if (options.weight && !(*options.weight >= 0 && std::isfinite(*options.weight))) {
    throw std::invalid_argument(text("backward() on rank {} needs a finite weight of 0 or more, not {}.",
                                     partition_.team.rank(), *options.weight));
  }
  BackwardOptions pass = options;
  if (pass.weight) *pass.weight /= control_.weight_unit();
  at::Tensor seed;
  if (loss_scaled_) {
    seed = control_.loss_scale()
               .tensor()
               .mul(pass.weight.value_or(1))
               .to(loss.device(), loss.scalar_type())
               .view(loss.sizes());
  } else if (pass.weight) {
    seed = at::full_like(loss.detach(), *pass.weight);
  }
  backward_.tracker->run(pass, [&] {
    const Intercept intercept(auditor() != nullptr, auditor(), BackwardCall{pass, loss_scaled_});
    differentiate(seed);
  });
}

StepResult Core::step(const StepOptions& options) {
  // If this throws, the gradients stay, until zero_grad() or the next step.
  const Settled settled = settle("step()", Purpose::step, options);
  const PlainModes plain;
  const std::vector<bool> stepped = optimizers_.step(options, settled.agreed.gradients.counts);
  follow_up_unmanaged();
  const std::optional<std::string> error = settled.agreed.near_skip_limit ? divergence_error() : std::nullopt;
  const StepResult result(optimizers_.outcome());
  options.optimizer ? backward_.attributes.mark_stepped(stepped) : backward_.attributes.clear();
  backward_.store->trim();
  control_.catch_up();
  // The profile's step ends with the last of the optimizers.
  if (!options.optimizer || ++optimizer_steps_ % sources_.size() == 0) partition_.device.timeline.end_step();
  if (error) throw Error(*error);
  return result;
}

StepReport Core::report(const StepOptions& options) {
  if (!optimizers_.has_decided(options)) guard_.leaves.check();
  control_.catch_up();
  const BackwardCounts& counts = backward_.gradients.counts();
  StepReport report{.identity = {partition_.id, options.optimizer.value_or(-1), partition_.table.count(),
                                 counts.passes, counts.weighted, backward_.attributes.edits},
                    .gradients = backward_.gradients.report(),
                    .weights = weights_.report(guard_.placement.registry()),
                    .near_skip_limit = control_.near_skip_limit(),
                    .has_rivals = BackwardTracker::has_rivals(),
                    .stop_requested = job_->stop_requested};
  optimizers_.describe(options, report.identity);
  return report;
}

void Core::follow_up_unmanaged() {
  for (const Item& item : backward_.unmanaged.parameters()) {
    if (item.tensor.requires_grad()) ModelWeights::trained().insert(item.tensor);
  }
  const std::optional<std::string> name = backward_.unmanaged.take_first_averaged();
  if (!name) return;
  const bool narrow = options_.precision != Precision::fp32;
  if ((narrow || options_.max_grad_norm) && !std::exchange(warned_of_unmanaged_, true)) {
    TORCH_WARN(text(
        "{} is trainable, but in no optimizer of the engine, so {}. Pass all optimizers to the engine, as a "
        "list, or freeze it.",
        *name,
        narrow ? "it has no fp32 master weights" : "max_grad_norm neither counts nor clips its gradient"));
  }
  const kernels::Control& control = optimizers_.outcome()->get();
  if (control.applied == 0 && control.grad_norm != 0) backward_.unmanaged.drop();
}

std::optional<std::string> Core::divergence_error() {
  const kernels::Control& control = optimizers_.outcome()->get();
  if (control.applied != 0 || backward_.gradients.counts().threw || control.grad_norm == 0)
    return std::nullopt;
  const at::Tensor non_finite = backward_.gradients.norms(2).cpu().isfinite().logical_not().nonzero();
  return control_.divergence_error(non_finite.numel() > 0 ? partition_.table[non_finite[0].item<int>()].name
                                                          : "their norm");
}

void Core::wait_for_parameters() {
  require_usable("wait_for_parameters()");
  partition_.device.streams->follow();
  weights_.store().wait_for_all();
}

void Core::set_max_grad_norm(std::optional<double> norm) {
  validate_max_grad_norm(norm);
  options_.max_grad_norm = norm;
}

}  // namespace shardline

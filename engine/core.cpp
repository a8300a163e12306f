// One step: forward, backward, agreement, decision, update.
#include "engine/core.h"

#include <ATen/ops/full_like.h>
#include <c10/util/ScopeExit.h>

#include <ranges>

#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {

void Core::require_usable(const char* call) {
  if (tracker_->retired()) {
    throw Error(text("{} on rank {}: a newer engine has taken over this engine's parameters. Use that one.",
                     call, team_.rank()));
  }
  tracker_->rethrow();
}

Communicator::Entered Core::enter(const char* call) {
  if (const char* outer = comm_.entered()) {
    throw Error(text(
        "{} on rank {} came in the middle of {}, as from a signal handler, a hook or another thread, and "
        "did nothing.\nTo save when a signal arrives, call engine.save_if_preempted(folder) after each step.",
        call, team_.rank(), outer));
  }
  RunningBackward::finish_abandoned();
  require_usable(call);
  return {comm_, call};
}

void Core::note(const Failure& failure) const {
  team_.watchdog().note_error(failure.message, failure.kind == Failure::Kind::placement);
}

void Core::check_placement() {
  guard_.check();
  for (int p = 0; p < table_.count(); ++p) {
    if (!parameters_->is_bound(p) && !owner_of(table_[p].tensor)) tracker_->rehook(p);
  }
}

Inspector* Core::auditor() {
  return options_.audit_steps < 0 || steps_ < options_.audit_steps ? &audit_ : nullptr;
}

at::Tensor Core::place(const at::Tensor& tensor, std::string_view field) {
  if (!tensor.defined()) return tensor;
  leaf_check_.note_input(tensor);
  return placer_.place(tensor, field, auditor() != nullptr);
}

Core::Forward::Forward(Core& core) : span_(core.device_.timeline, SpanKind::forward) {
  core.require_usable("forward()");
  core.device_.streams->follow();
  core.check_placement();
  core.leaf_check_.note_forward();
  if (core.auditor() != nullptr) intercept_.emplace(true, core.auditor());
}

void Core::backward(const at::Tensor& loss, const BackwardOptions& options,
                    const std::function<void(const at::Tensor&)>& differentiate) {
  const auto entered = enter("backward()");
  team_.watchdog().check();
  if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad()) {
    throw std::invalid_argument(
        text("backward() on rank {} needs a loss of one element that requires a gradient, and got {}.",
             team_.rank(),
             !loss.defined()     ? "none"
             : loss.numel() != 1 ? "shape " + shape_text(loss.sizes())
                                 : "one that does not"));
  }
  if (options.weight && !(*options.weight >= 0 && std::isfinite(*options.weight))) {
    throw std::invalid_argument(text("backward() on rank {} needs a finite weight of 0 or more, not {}.",
                                     team_.rank(), *options.weight));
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
  tracker_->run(pass, [&] {
    const Intercept intercept(auditor() != nullptr, auditor(), BackwardCall{pass, loss_scaled_});
    differentiate(seed);
  });
}

StepResult Core::step(const StepOptions& options) {
  const auto entered = enter("step()");
  const PlainModes plain;
  parameters_->wait_for_all();
  take_in_new_parameters();
  grad_attributes_.take_edits();

  // Until the ranks have agreed, nothing changes. The gradients then stay, until zero_grad() or the next
  // step.
  std::optional<Timeline::Scope> wait_span;
  const StepReport agreed = agree(team_, comm_.call(), loss_scaled_, [&] {
    StepReport own = report(options);
    wait_span.emplace(device_.timeline, SpanKind::agree);
    return own;
  });
  wait_span.reset();
  job_->stop_agreed = job_->stop_agreed || agreed.stop_requested;
  if (!agreed.has_rivals) tracker_->note_no_rivals();
  gradients_.finish(agreed.gradients);
  edit_check_.verify(agreed.weights);
  // Before the gathers are launched, since compute waits for all that is ahead of a broadcast.
  unsharded_.synchronize(agreed.buffers);

  std::vector<bool> stepping(table_.count());
  for (const int o : chosen(options)) {
    optimizers_[o].attributes().take_edits();
    const std::vector<bool> own = optimizers_[o].own(gradients_.present());
    optimizers_[o].rule().prepare(optimizers_[o].settings(), own);
    for (int p = 0; p < table_.count(); ++p) stepping[p] = stepping[p] || own[p];
  }
  decide(options, agreed, stepping);
  if (!gradients_.counts().threw) {
    half_stepped_ = true;
    update(options);
    half_stepped_ = false;
  }

  follow_up_unmanaged();
  const std::optional<std::string> error = agreed.near_skip_limit ? divergence_error() : std::nullopt;
  const StepResult result(decision_.outcome);
  options.optimizer ? grad_attributes_.mark_stepped(stepping) : grad_attributes_.clear();
  gradient_store_->trim();
  control_.catch_up();
  // The profile's step ends with the last of the optimizers.
  if (!options.optimizer || ++optimizer_steps_ % optimizers_.size() == 0) device_.timeline.end_step();
  if (error) throw Error(*error);
  return result;
}

std::vector<int> Core::chosen(const StepOptions& options) const {
  if (options.optimizer) return {*options.optimizer};
  const auto all = std::views::iota(0, static_cast<int>(optimizers_.size()));
  return {all.begin(), all.end()};
}

bool Core::has_decided(const StepOptions& options) const {
  return decision_.generation == gradients_.generation() &&
         std::ranges::none_of(chosen(options), [&](int o) { return decision_.stepped[o]; });
}

StepReport Core::report(const StepOptions& options) {
  check_placement();
  if (!has_decided(options)) leaf_check_.check();
  control_.catch_up();

  StepReport report{.identity = {},
                    .gradients = gradients_.report(),
                    .buffers = unsharded_.changes(guard_.registry()),
                    .weights = edit_check_.report(),
                    .near_skip_limit = control_.near_skip_limit(),
                    .has_rivals = BackwardTracker::has_rivals(),
                    .stop_requested = job_->stop_requested};
  rebind_parameters();
  Digest settings;
  settings.add(options_.max_grad_norm, has_decided(options));
  std::vector<std::string> rates;
  for (const int o : chosen(options)) {
    ShardedOptimizer& optimizer = optimizers_[o];
    const ShardedOptimizer::Digests digests = optimizer.read();
    settings.add(digests.settings, digests.state);
    // If memory runs out here, the step fails on all ranks with nothing changed.
    optimizer.rule().prepare(optimizer.settings(), optimizer.own(gradients_.present()));
    for (const kernels::Hyper& group : optimizer.settings().groups | std::views::take(1))
      rates.push_back(text("{}", group.lr));
  }
  const BackwardCounts& counts = gradients_.counts();
  report.identity = {id_,
                     options.optimizer.value_or(-1),
                     table_.count(),
                     counts.passes,
                     counts.weighted,
                     grad_attributes_.edits.value(),
                     settings.value(),
                     joined(rates)};
  return report;
}

void Core::decide(const StepOptions& options, const StepReport& agreed, const std::vector<bool>& stepping) {
  if (has_decided(options)) {
    if (options_.max_grad_norm && grad_attributes_.rescaled_since_step(stepping)) {
      TORCH_WARN_ONCE(
          "Gradients were scaled between the steps of two optimizers, after max_grad_norm had taken their "
          "norm. Scale or unscale all of them before the first step.");
    }
  } else {
    const BackwardCounts& counts = agreed.gradients.counts;
    decision_ = {nullptr, gradients_.generation(), std::vector<bool>(optimizers_.size())};
    ++steps_;
    if (counts.threw) {
      if (team_.rank() == 0) {
        TORCH_WARN("shardline skipped a step on all ranks, because a backward threw.");
      }
      decision_.outcome = control_.skip(NAN);
    } else if (std::ranges::find(gradients_.present(), true) == gradients_.present().end()) {
      decision_.outcome = control_.skip(0);
    } else {
      decision_.outcome =
          control_.decide(gradients_.scaling(), options_.max_grad_norm, options.expects_overflow);
      if (counts.weighted > 0 && counts.loss_weight > 0) {
        const double mean = counts.loss_weight * control_.weight_unit() / counts.weighted / team_.size();
        control_.set_weight_unit(std::exp2(std::round(std::log2(mean))));
      }
    }
  }
  for (const int o : chosen(options)) decision_.stepped[o] = true;
}

void Core::update(const StepOptions& options) {
  const auto watch_weights = c10::make_scope_exit([&] { edit_check_.watch(); });
  const std::function<void(int)> publish = [&](int bucket) { parameters_->publish(bucket); };
  parameters_->begin_update();
  try {
    for (const int o : chosen(options)) {
      ShardedOptimizer& optimizer = optimizers_[o];
      const std::vector<bool> own = optimizer.own(gradients_.present());
      std::vector<int> buckets;
      for (const int b : std::views::reverse(reducer_.order())) {
        if (table_.holds_any(b, own)) buckets.push_back(b);
      }
      if (std::ranges::find(own, true) == own.end()) continue;
      optimizer.rule().update(
          {optimizer.settings(), own, buckets, gradients_.scaling().factors, decision_.outcome, publish});
      table_.mark_changed(own);
      optimizer.attributes().show();
    }
  } catch (...) {
    if (team_.watchdog().failed()) throw;
    parameters_->end_update();
    parameters_->wait_for_all();  // an earlier optimizer's gathers are under way
    throw;
  }
  parameters_->end_update();
  options_.overlap == Overlap::full ? parameters_->wait_at_use() : parameters_->wait_for_all();
}

void Core::follow_up_unmanaged() {
  const std::optional<std::string> name = unmanaged_.take_first_averaged();
  if (!name) return;
  const bool narrow = options_.precision != Precision::fp32;
  if ((narrow || options_.max_grad_norm) && !std::exchange(warned_of_unmanaged_, true)) {
    TORCH_WARN(text(
        "{} is trainable, but in no optimizer of the engine, so {}. Pass all optimizers to the engine, as a "
        "list, or freeze it.",
        *name,
        narrow ? "it has no fp32 master weights" : "max_grad_norm neither counts nor clips its gradient"));
  }
  const kernels::Control& control = decision_.outcome->get();
  if (control.applied == 0 && control.grad_norm != 0) unmanaged_.drop();
}

std::optional<std::string> Core::divergence_error() {
  const kernels::Control& control = decision_.outcome->get();
  if (control.applied != 0 || gradients_.counts().threw || control.grad_norm == 0) return std::nullopt;
  const at::Tensor non_finite = gradients_.norms(2).cpu().isfinite().logical_not().nonzero();
  return control_.divergence_error(non_finite.numel() > 0 ? table_[non_finite[0].item<int>()].name
                                                          : "their norm");
}

void Core::wait_for_parameters() {
  require_usable("wait_for_parameters()");
  device_.streams->follow();
  parameters_->wait_for_all();
}

void Core::set_max_grad_norm(std::optional<double> norm) {
  validate_max_grad_norm(norm);
  options_.max_grad_norm = norm;
}

}  // namespace shardline

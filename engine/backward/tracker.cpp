#include "engine/backward/tracker.h"

#include <c10/util/ScopeExit.h>

#include "engine/backward/rounds.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

std::atomic<int> trackers_in_use = 0;

/// Without a `parameter`, they only tell the engine that a backward is running.
struct LeafHooks final : internals::AccumulatorHooks {
  LeafHooks(const at::Tensor& leaf, BackwardTracker& tracker, std::optional<int> parameter)
      : AccumulatorHooks(leaf, parameter.has_value()), leaf(leaf), owner{&tracker, parameter.value_or(-1)} {}

  void before() override {
    if (owner.parameter >= 0 || owner_of(leaf) == nullptr) owner.tracker->before_gradient();
  }
  void after() override { owner.tracker->after_gradient(owner.parameter); }

  at::Tensor leaf;
  Owner owner;
};

}  // namespace

std::optional<Owner> owner_of(const at::Tensor& tensor) {
  const auto* hooks = dynamic_cast<const LeafHooks*>(internals::AccumulatorHooks::owner_of(tensor));
  return hooks != nullptr ? std::optional(hooks->owner) : std::nullopt;
}

BackwardTracker::BackwardTracker(std::int64_t engine, bool loss_scaled, Parts parts)
    : engine_(engine), loss_scaled_(loss_scaled), parts_(std::move(parts)) {
  for (const Item& item : parts_.unmanaged.parameters()) {
    if (!c10::isFloatingType(item.dtype) && !c10::isComplexType(item.dtype)) continue;
    unmanaged_hooks_.push_back(std::make_unique<LeafHooks>(item.tensor, *this, std::nullopt));
  }
  ++trackers_in_use;
}

void BackwardTracker::grow() {
  for (auto p = static_cast<int>(hooks_.size()); p < parts_.table.count(); ++p) {
    hooks_.push_back(std::make_unique<LeafHooks>(parts_.table[p].tensor, *this, p));
  }
}

void BackwardTracker::rehook(int parameter) {
  hooks_[parameter] = nullptr;
  hooks_[parameter] = std::make_unique<LeafHooks>(parts_.table[parameter].tensor, *this, parameter);
}

void BackwardTracker::retire() {
  if (std::exchange(retired_, true)) return;
  --trackers_in_use;
  hooks_.clear();
  unmanaged_hooks_.clear();
  parts_.attributes.retire();
  parts_.unmanaged.withdraw();
}

void BackwardTracker::hand_over() {
  parts_.parameters.wait_for_all();
  parts_.comm.drain();
  retire();
}

bool BackwardTracker::has_rivals() { return trackers_in_use > 1; }

/// Python would see a RankError or KeyboardInterrupt from inside autograd as a RuntimeError. So once
/// the job has failed, the hooks do nothing more, and the engine's next call throws.
template <class Work>
void BackwardTracker::in_hook(const Work& work) {
  if (silenced_) return;
  try {
    const Communicator::Entered entered(parts_.comm, "backward()");
    work();
  } catch (...) {
    if (!parts_.comm.team().watchdog().failed()) throw;
    silenced_ = true;
    stored_ = std::current_exception();
  }
}

void BackwardTracker::rethrow() {
  // Python aborts if one of its exceptions is raised twice. Later calls get the job's own error.
  if (stored_) std::rethrow_exception(std::exchange(stored_, nullptr));
  if (silenced_) parts_.comm.team().watchdog().check();
}

void BackwardTracker::run(const BackwardOptions& options, const std::function<void()>& backward) {
  const Timeline::Scope span(parts_.timeline, SpanKind::backward);
  begin({options, loss_scaled_});
  const auto running = RunningBackward::start();
  running->join(RunningBackward::kLeader, shared_from_this());
  try {
    backward();
  } catch (...) {
    running->finish(true);  // the other ranks are waiting for every bucket
    throw;
  }
  running->finish(false);
  rethrow();
}

void BackwardTracker::begin(BackwardCall call) {
  if (parts_.uneven) {
    const Round own{.passes = true, .weighted = call.options.weight.has_value(), .last = call.options.last};
    call.options.last = own.agreed(parts_.comm, engine_).last;
  }
  open_pass(call);
}

void BackwardTracker::catch_up(bool to_step) {
  if (!parts_.uneven || pass_ || !(to_step || more_may_come_)) return;
  for (;;) {
    const Round round =
        Round{.reads = !to_step, .unfinished = !to_step && !parts_.gradients.finished()}.agreed(parts_.comm,
                                                                                                engine_);
    if (round.passes) {
      open_pass(
          {{.last = round.last, .weight = round.weighted ? std::optional(0.0) : std::nullopt}, loss_scaled_});
      finish_pass(false);
      rethrow();
      continue;
    }
    if (round.unfinished) in_hook([&] { parts_.gradients.finish(Round::call(parts_.comm), engine_); });
    if (!to_step || !round.reads) break;
  }
  more_may_come_ = !to_step;
}

void BackwardTracker::open_pass(const BackwardCall& call) {
  more_may_come_ = false;  // withdrawing may read a gradient
  parts_.parameters.wait_for_all();
  parts_.unmanaged.withdraw();
  parts_.attributes.withdraw();
  more_may_come_ = parts_.uneven;
  // The same edit before a pass on one rank, and after it on another, is not the same.
  if (parts_.uneven && !parts_.attributes.edits.empty())
    parts_.attributes.edits.add("between two backward calls");
  const PlainModes plain;
  parts_.gradients.begin_pass(call);
  pass_ = call;
}

void BackwardTracker::begin_from_hook() {
  const CallContext* context = CallContext::current();
  const BackwardCall call =
      context && context->backward ? *context->backward : BackwardCall{{.last = plain_last_}};
  std::shared_ptr<RunningBackward> running = RunningBackward::current();
  if (running && (parts_.uneven || running->has_uneven_member())) {
    throw Error(
        text("backward() on rank {} reached two engines, and uneven=True allows only one. Give one engine "
             "both models and their optimizers, "
             "or freeze the other model for this backward.",
             parts_.comm.team().rank()));
  }
  begin(call);
  BackwardCounts& counts = parts_.gradients.counts();
  counts.misscaled = counts.misscaled || loss_scaled_ || call.loss_scaled;
  span_.emplace(parts_.timeline, SpanKind::backward, Timeline::Unnested());
  bool leads = false;
  if (!running) {
    // A plain backward is led by the engine that it reaches first, if that is the same on all ranks.
    const auto id = static_cast<std::uint64_t>(engine_);
    leads = parts_.uneven || alone_among_ == parts_.job.engines_made ||
            parts_.comm.team().reduce(parts_.comm.call(), {.digest = id}).dissenter < 0;
    running = RunningBackward::start();
    running->finish_with_graph();
  }
  running->join(leads ? RunningBackward::kLeader : engine_, shared_from_this());
  if (!leads) parts_.reducer.hold();
}

void BackwardTracker::before_gradient() {
  in_hook([&] {
    if (!pass_) begin_from_hook();
    const int graph = internals::current_graph();
    if (std::exchange(graph_, graph) == graph) return;
    const std::vector<at::Tensor> leaves = internals::leaves_of_current_graph();
    parts_.reducer.see_graph(leaves);
    parts_.on_graph(leaves);
  });
}

void BackwardTracker::after_gradient(int parameter) {
  at::Tensor gradient = std::exchange(parts_.table[parameter].tensor.mutable_grad(), {});
  // The mean of no tokens is NaN, and its weight of zero would not remove that.
  if (pass_ && pass_->options.weight == 0) gradient.reset();
  in_hook([&] {
    if (parts_.gradients.counts().passes > 1 && hooks_[parameter]->observed_after_accumulation() &&
        !std::exchange(warned_of_hook_, true)) {
      TORCH_WARN(text(
          "{} has a post-accumulate hook, which sees this backward's gradient alone, and not the sum of the "
          "step's backwards. To read or edit the sum, use p.grad after the last backward.",
          parts_.table[parameter].name));
    }
    if (gradient.defined()) {
      parts_.gradients.note_gradient(parameter);
      parts_.parameters.note_gradient(parameter);
    }
    parts_.reducer.receive(parameter, gradient);
  });
}

bool BackwardTracker::add_product(int parameter, const at::Tensor& grad_output, const at::Tensor& input) {
  if (hooks_[parameter]->observed()) return false;
  before_gradient();
  bool added = true;
  in_hook([&] {
    if (pass_->options.weight == 0) return;
    added = parts_.reducer.add_product(parameter, grad_output, input);
    if (added) parts_.gradients.note_gradient(parameter);
  });
  return added;
}

void BackwardTracker::finish_pass(bool threw) {
  const BackwardCall call = *std::exchange(pass_, std::nullopt);
  const auto show = c10::make_scope_exit([&] {
    span_.reset();
    if (!retired_) parts_.attributes.show();
  });
  in_hook([&] {
    const PlainModes plain;
    BackwardCounts& counts = parts_.gradients.counts();
    counts.threw = counts.threw || threw;
    const bool communicated = parts_.reducer.finish_pass();
    parts_.before_finish();
    parts_.unmanaged.finish_pass(call.loss_scaled || call.options.weight);
    if (!communicated) return;
    const Timeline::Scope wait_span(parts_.timeline, SpanKind::agree);
    parts_.gradients.finish(parts_.comm.call(), engine_);
  });
}

}  // namespace shardline

#include "engine/shard/passes.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include "engine/util/text.h"

namespace shardline {

namespace autograd = torch::autograd;

/// The engines that one backward has reached, in the order in which they finish.
///
/// Ranks that skip different layers would send the buckets of two engines in different orders, and
/// wait for each other. So only the leader sends while the backward runs, and the others after it.
struct RunningBackward {
  static constexpr std::int64_t kLeader = -1;
  std::map<std::int64_t, std::weak_ptr<Passes*>> engines;
};

std::weak_ptr<RunningBackward> running_backward;

Passes::Passes(std::int64_t engine, const FlatParameters& parameters, Replicas& replicas, Reducer& reducer,
               Gatherer& gatherer, Communicator& comm, bool loss_scaled, std::function<void()> on_graph)
    : engine_(engine),
      parameters_(parameters),
      replicas_(replicas),
      reducer_(reducer),
      gatherer_(gatherer),
      comm_(comm),
      loss_scaled_(loss_scaled),
      on_graph_(std::move(on_graph)) {
  const View cell = comm.kernels().zeros(DType::f64, 2);
  const int rank = comm.job().team.rank();
  for (int p = 0; p < parameters.count(); ++p) {
    placeholders_.emplace_back(
        parameters[p].tensor, cell,
        text("{}.grad on rank {}, which is a placeholder: the gradient is in the engine's buckets.\n"
             "For clip_grad_norm_, pass max_grad_norm to ShardedEngine and read step().grad_norm. "
             "For GradScaler, pass precision=\"fp16\".",
             parameters[p].name, rank));
    hooks_.push_back(std::make_unique<LeafHooks>(parameters[p].tensor, *this, p));
  }
  for (const Item& item : replicas.outsiders()) {
    placeholders_.emplace_back(
        item.tensor, cell,
        text("{}.grad on rank {}, which was dropped: the parameter is not in the engine's optimizer, and "
             "the loss was scaled by weight or by precision=\"fp16\".\nPut it in that optimizer.",
             item.name, rank));
    if (c10::isFloatingType(item.dtype) || c10::isComplexType(item.dtype)) {
      hooks_.push_back(std::make_unique<LeafHooks>(item.tensor, *this, std::nullopt));
    }
  }
}

void Passes::retire() {
  gatherer_.wait_for_all();
  hooks_.clear();
  placeholders_.clear();
  retired_ = true;
}

void Passes::rehook(int parameter) {
  hooks_[parameter] = nullptr;
  hooks_[parameter] = std::make_unique<LeafHooks>(parameters_[parameter].tensor, *this, parameter);
}

/// Python would see a RankError or KeyboardInterrupt from inside autograd as a RuntimeError. So
/// once the job has failed, hooks fall silent, and the engine's next call throws.
template <class Work>
void Passes::in_hook(const Work& work) {
  if (deferred_) return;
  try {
    comm_.enter("backward()");
    work();
  } catch (...) {
    if (!comm_.job().team.watchdog().failed()) throw;
    deferred_ = std::current_exception();
  }
}

void Passes::rethrow() const {
  if (deferred_) std::rethrow_exception(deferred_);
}

void Passes::run(const BackwardOptions& options, const std::function<void()>& backward) {
  const Timeline::Scope span(comm_.timeline(), SpanKind::backward);
  begin({options, loss_scaled_});
  const auto running = std::make_shared<RunningBackward>();
  join(running, true);
  try {
    backward();
  } catch (...) {
    // The other ranks are waiting for every bucket.
    finish_all(*running, true);
    throw;
  }
  finish_all(*running, false);
  rethrow();
}

void Passes::begin(const BackwardCall& call) {
  if (open_) finish(true);
  gatherer_.wait_for_all();
  take_user_edits();
  take_real_gradients();
  reducer_.begin_pass(call.options.last);
  open_ = call;
  ++tally_.passes;
  tally_.weighted += call.options.weight ? 1 : 0;
  tally_.weight += call.options.weight.value_or(0);
}

void Passes::join(const std::shared_ptr<RunningBackward>& backward, bool leads) {
  backward->engines[leads ? RunningBackward::kLeader : engine_] = self_;
  running_backward = backward_ = backward;
  if (!leads) reducer_.hold();
}

void Passes::finish_all(RunningBackward& backward, bool threw) {
  for (const auto& [place, engine] : std::exchange(backward.engines, {})) {
    const auto alive = engine.lock();
    if (!alive || (*alive)->backward_.lock().get() != &backward) continue;
    (*alive)->in_hook([&] { (*alive)->finish(threw); });
  }
}

void Passes::finish(bool threw) {
  tally_.threw = tally_.threw || threw;
  if (const auto running = std::exchange(backward_, {}).lock()) {
    std::erase_if(running->engines, [&](const auto& engine) { return engine.second.lock() == self_; });
  }
  reducer_.finish_pass();
  finish_outsiders();
  open_.reset();
  span_.reset();
  show_placeholders();
}

void Passes::before_gradient() {
  in_hook([&] {
    if (backward_.expired()) begin_from_hook();
    const int graph = autograd::get_current_graph_task_id();
    if (std::exchange(graph_, graph) != graph) on_graph_();
  });
}

void Passes::begin_from_hook() {
  const CallContext* context = CallContext::current();
  const BackwardCall call =
      context && context->backward ? *context->backward : BackwardCall{{.last = plain_last_}};
  begin(call);
  tally_.misscaled = tally_.misscaled || loss_scaled_ || call.loss_scaled;
  span_.emplace(comm_.timeline(), SpanKind::backward, Timeline::Unnested());
  if (const auto running = running_backward.lock(); running && !running->engines.empty()) {
    return join(running, false);
  }
  // A plain backward is led by the engine that it reaches first, if that is the same on all ranks.
  const Job& job = comm_.job();
  const bool leads =
      job.engines_made == 1 || std::ranges::count(comm_.exchange(engine_), engine_) == job.team.size();
  const auto running = std::make_shared<RunningBackward>();
  join(running, leads);
  finish_with_graph(running);
}

void Passes::finish_with_graph(const std::shared_ptr<RunningBackward>& backward) {
  autograd::Engine::get_default_engine().queue_callback([backward] {
    const auto outer = autograd::get_current_node();
    if (!outer || backward->engines.empty()) return finish_all(*backward, false);
    // Reentrant checkpointing runs a graph inside a node of the outer one, which is yet to end.
    outer->add_post_hook(std::make_unique<autograd::utils::LambdaPostHook>(
        [backward](const autograd::variable_list& outputs, const autograd::variable_list& /*inputs*/) {
          finish_with_graph(backward);
          return outputs;
        }));
  });
}

void Passes::after_gradient(int parameter) {
  at::Tensor gradient = std::exchange(parameters_[parameter].tensor.mutable_grad(), {});
  // The mean of no tokens is NaN, and its weight of zero would not remove that.
  if (open_ && open_->options.weight == 0) gradient.reset();
  in_hook([&] { reducer_.receive(parameter, gradient); });
}

bool Passes::add_product(int parameter, const at::Tensor& grad_output, const at::Tensor& input) {
  if (hooks_[parameter]->observed()) return false;
  before_gradient();
  bool added = true;
  in_hook([&] { added = open_->options.weight == 0 || reducer_.add_product(parameter, grad_output, input); });
  return added;
}

void Passes::finish_outsiders() {
  const bool scaled = open_->loss_scaled || open_->options.weight;
  std::vector<const Item*> trainable;
  auto placeholder = placeholders_.begin() + parameters_.count();
  for (const Item& item : replicas_.outsiders()) {
    if (item.tensor.requires_grad() && !owner_of(item.tensor)) {
      trainable.push_back(&item);
      if (scaled) placeholder->show();
    }
    ++placeholder;
  }
  if (!scaled && !trainable.empty()) replicas_.average_gradients(trainable);
}

void Passes::show_placeholders() {
  if (tally_.passes == 0 && !tally_.assigned) return;
  // Also where this rank had no gradient: its shard holds the other ranks'.
  for (int p = 0; p < parameters_.count(); ++p) {
    if (parameters_[p].tensor.requires_grad() || reducer_.used()[p]) placeholders_[p].show();
  }
}

void Passes::take_user_edits() {
  std::vector<std::pair<int, Placeholder::Fate>> edits;
  std::size_t shown = 0;
  for (int p = 0; p < std::ssize(placeholders_); ++p) {
    const bool ours = p < parameters_.count() && placeholders_[p].shown();
    const Placeholder::Fate fate = placeholders_[p].take_back();
    shown += ours ? 1 : 0;
    if (ours && fate != Placeholder::Fate::untouched) edits.emplace_back(p, fate);
  }
  if (shown > 0 && edits.size() == shown) return clear();
  for (const auto& [parameter, fate] : edits) reducer_.discard(parameter, fate == Placeholder::Fate::zeroed);
}

void Passes::take_real_gradients() {
  for (int p = 0; p < parameters_.count(); ++p) {
    if (!parameters_[p].tensor.grad().defined()) continue;
    reducer_.add(p, std::exchange(parameters_[p].tensor.mutable_grad(), {}));
    tally_.assigned = true;
  }
}

void Passes::settle() {
  if (open_) finish(true);
  take_user_edits();
  take_real_gradients();
}

void Passes::clear() {
  reducer_.clear();
  tally_ = {};
}

}  // namespace shardline

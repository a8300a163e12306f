#include "engine/core.h"

#include <ATen/ops/full_like.h>
#include <ATen/ops/isfinite.h>

#include <ranges>

#include "engine/checkpoint/checkpoint.h"
#include "engine/util/failure.h"
#include "engine/util/text.h"
#include "kernels/math.h"
#include "shardline/errors.h"

namespace shardline {

Inventory Core::take_inventory(ModelSource& model, OptimizerSource& optimizer, const Options& options,
                               const Job& job) {
  std::optional<Inventory> inventory;
  job.team.together({"ShardedEngine()", options.timeout > 0 ? options.timeout : Options().timeout}, [&] {
    validate(options);
    inventory.emplace(model, optimizer, options, job);
    PlacementGuard::check_loose(model, options, job);
  });
  inventory->compare(job, options.timeout);
  return std::move(*inventory);
}

Core::Core(std::unique_ptr<ModelSource> model, std::unique_ptr<OptimizerSource> optimizer,
           const std::shared_ptr<Job>& job, Options options)
    : model_(std::move(model)),
      user_optimizer_(std::move(optimizer)),
      options_(std::move(options)),
      loss_scaled_(options_.precision == Precision::fp16),
      inventory_(take_inventory(*model_, *user_optimizer_, options_, *job)),
      id_(job->engines_made++),
      plan_(inventory_->specs(), job->team.size(), options_.bucket_bytes),
      comm_(job, options_, plan_.largest_bucket_bytes()),
      parameters_(*inventory_, plan_, comm_),
      optimizer_(parameters_, comm_, loss_scaled_),
      gradients_(GradientStore::for_stage(options_.stage, plan_, comm_)),
      reducer_(parameters_, *gradients_, comm_),
      gatherer_(parameters_, comm_),
      guard_(*model_, *inventory_, parameters_, options_, *job),
      audit_(guard_) {
  try {
    move_in();
  } catch (...) {
    job->team.watchdog().fail("failed while wrapping the model: " + Failure::current().message);
    throw;
  }
}

void Core::move_in() {
  const at::NoGradGuard plain;
  for (const Parameter& parameter : parameters_) {
    if (const auto earlier = owner_of(parameter.tensor)) earlier->passes->retire();
  }
  parameters_.move_in([&](int bucket, const at::Tensor& master) {
    optimizer_.activate(bucket, 0);
    optimizer_.write(bucket, Field::weight, 0, master);
  });
  replicas_.emplace(*inventory_, comm_);
  inventory_.reset();
  adopt_loaded_state();
  comm_.job().backend->trim_memory();
  const int moments = Settings::read(*user_optimizer_, parameters_).moments();
  for (int b = 0; b < plan_.bucket_count(); ++b) {
    if (parameters_.trainable(b)) optimizer_.activate(b, moments);
  }
  passes_.emplace(id_, parameters_, *replicas_, reducer_, gatherer_, comm_, loss_scaled_,
                  [this] { guard_.note_graph(); });
}

std::vector<PriorState> Core::adopt_loaded_state() {
  std::vector<PriorState> state = user_optimizer_->state();
  if (!state.empty()) {
    optimizer_.adopt(state);
    user_optimizer_->clear_state();
  }
  return state;
}

Core::~Core() { drain(); }

void Core::enter(const char* call) {
  if (passes_->retired()) {
    throw Error(text("{} on rank {}: a newer engine has taken over this engine's parameters. Use that one.",
                     call, comm_.job().team.rank()));
  }
  passes_->rethrow();
  comm_.enter(call);
}

void Core::note(const Failure& failure) const {
  comm_.job().team.watchdog().note_error(failure.message, failure.kind == Failure::Kind::placement);
}

void Core::check_placement() {
  for (const int p : guard_.check()) {
    gatherer_.wait_for_all();
    parameters_.bring_home(p);
    if (!owner_of(parameters_[p].tensor)) passes_->rehook(p);
  }
}

Inspector* Core::auditor() {
  return options_.audit_steps < 0 || steps_ < options_.audit_steps ? &audit_ : nullptr;
}

Core::Forward::Forward(Core& core) : span_(core.comm_.timeline(), SpanKind::forward) {
  core.enter("forward()");
  core.check_placement();
  core.guard_.note_forward();
  // While gathers are pending, this also catches views of parameters that were made earlier.
  if (core.auditor() != nullptr || core.gatherer_.pending()) intercept_.emplace(true, core.auditor());
}

void Core::backward(const at::Tensor& loss, const BackwardOptions& options,
                    const std::function<void(const at::Tensor&)>& differentiate) {
  enter("backward()");
  comm_.job().team.watchdog().check();
  const int rank = comm_.job().team.rank();
  if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad()) {
    throw std::invalid_argument(
        text("backward() on rank {} needs a loss of one element that requires a gradient, and got {}.", rank,
             !loss.defined()     ? "none"
             : loss.numel() != 1 ? "shape " + shape_text(loss.sizes())
                                 : "one that does not"));
  }
  if (options.weight && !(*options.weight >= 0 && std::isfinite(*options.weight))) {
    throw std::invalid_argument(
        text("backward() on rank {} needs a finite weight of 0 or more, not {}.", rank, *options.weight));
  }
  at::Tensor seed;
  if (const double weight = options.weight ? *options.weight / weight_unit_ : 1; loss_scaled_) {
    seed = optimizer_.loss_scale().mul(weight).to(loss.device(), loss.scalar_type()).view(loss.sizes());
  } else if (options.weight) {
    seed = at::full_like(loss.detach(), weight);
  }
  passes_->run(options, [&] {
    const Intercept intercept(auditor() != nullptr, auditor(), BackwardCall{options, loss_scaled_});
    differentiate(seed);
  });
}

StepResult Core::step() {
  enter("step()");
  const at::NoGradGuard plain;
  gatherer_.wait_for_all();
  passes_->settle();

  Settings settings;
  StepReport agreed;
  std::exception_ptr own_failure;
  try {
    agreed = report(settings);
  } catch (...) {
    own_failure = std::current_exception();
    agreed.failure = Failure::current();
  }
  try {
    const Timeline::Scope standing(comm_.timeline(), SpanKind::agree);
    const std::vector<StepReport> reports = comm_.exchange(agreed);
    if (own_failure) std::rethrow_exception(own_failure);
    agreed = agree(reports, comm_.job().team.rank(), loss_scaled_);
  } catch (...) {
    passes_->show_placeholders();  // the gradients stay, until zero_grad() or the next step
    throw;
  }

  // Before the gathers are launched, since compute waits for all that is ahead of a broadcast.
  replicas_->synchronize(agreed.buffers);
  const StepResult result = apply(agreed, settings);
  options_.overlap == Overlap::full ? gatherer_.wait_at_use() : gatherer_.wait_for_all();
  std::optional<std::string> hopeless = agreed.on_the_brink ? diagnose(result, agreed) : std::nullopt;
  passes_->clear();
  gradients_->trim();
  optimizer_.log().catch_up();
  ++steps_;
  comm_.timeline().end_step();
  if (hopeless) throw Error(*hopeless);
  return result;
}

StepReport Core::report(Settings& settings) {
  check_placement();
  guard_.check_leaves();
  settings = Settings::read(*user_optimizer_, parameters_);
  const std::vector<PriorState> loaded = adopt_loaded_state();
  optimizer_.log().catch_up();

  StepReport report;
  report.engine = id_;
  report.tally = passes_->tally();
  report.used = reducer_.used();
  for (int b = 0; b < plan_.bucket_count(); ++b) {
    report.open.push_back(gradients_->is_open(b));
    report.trainable.push_back(parameters_.trainable(b));
  }
  report.buffers = replicas_->changes(guard_.registry());
  if (comm_.job().team.rank() == 0) report.order = reducer_.better_order();
  report.set_settings(settings, options_.max_grad_norm, loaded);
  report.on_the_brink = optimizer_.log().on_the_brink();
  return report;
}

StepResult Core::apply(const StepReport& agreed, const Settings& settings) {
  reducer_.reschedule(agreed.trainable, agreed.order);
  const Tally& tally = agreed.tally;
  if (tally.threw) {
    if (comm_.job().team.rank() == 0) {
      TORCH_WARN("shardline skipped a step on all ranks, because a backward threw.");
    }
    return optimizer_.skip(NAN);
  }
  if (std::ranges::find(agreed.used, true) == agreed.used.end()) return optimizer_.skip(0);

  for (const int b : reducer_.order()) {
    if (agreed.open[b]) gradients_->reduce(b);
  }
  const double divisor = tally.weighted > 0 ? tally.weight / weight_unit_ : comm_.job().team.size();
  const StepResult result =
      optimizer_.decide({settings, agreed.used, gradients_->gather_norms(), divisor, options_.max_grad_norm});
  if (loss_scaled_ && tally.weighted > 0) {
    weight_unit_ = std::exp2(std::round(std::log2(tally.weight / tally.weighted / comm_.job().team.size())));
  }

  // In the order of the next forward. Each bucket is gathered while the next is updated.
  for (const int b : std::views::reverse(reducer_.order())) {
    if (std::ranges::none_of(plan_.bucket(b).slices,
                             [&](const Slice& slice) { return agreed.used[slice.parameter]; }))
      continue;
    optimizer_.activate(b, settings.moments());
    optimizer_.update(b, gradients_->shard(b));
    gatherer_.launch(b);
  }
  parameters_.mark_changed(agreed.used);
  return result;
}

std::optional<std::string> Core::diagnose(const StepResult& result, const StepReport& agreed) {
  if (result.applied() || agreed.tally.threw || result.grad_norm() == 0) return std::nullopt;
  const auto spoiled = [&](const OwnedSlice& slice) {
    return gradients_->is_summed(slice.bucket) &&
           !at::isfinite(gradients_->shard(slice.bucket).part(slice.offset, slice.count).tensor().square())
                .all()
                .item<bool>();
  };
  int first = 0;
  while (first < parameters_.count() && std::ranges::none_of(parameters_[first].owned, spoiled)) ++first;
  first = std::ranges::min(comm_.exchange(first));
  const kernels::Control control = optimizer_.control();
  return text(
      "step() on rank {}: {}, first in {}.\nThe weights are those of the last good step. Look at the data "
      "and the learning rate{}.",
      comm_.job().team.rank(),
      loss_scaled_ && control.loss_scale <= kernels::kSmallestLossScale
          ? text("the loss scale has collapsed to {}, and gradients are still not finite", control.loss_scale)
          : text("{} steps in a row were skipped, because gradients were not finite",
                 control.skipped_in_a_row),
      first < parameters_.count() ? parameters_[first].name : "their norm",
      loss_scaled_ ? ", or use bf16" : "");
}

void Core::wait_for_parameters() {
  enter("wait_for_parameters()");
  gatherer_.wait_for_all();
}

void Core::set_max_grad_norm(std::optional<double> norm) {
  validate_max_grad_norm(norm);
  options_.max_grad_norm = norm;
}

TrainingState Core::settled_state(const char* call) {
  enter(call);
  gatherer_.wait_for_all();
  comm_.together([&] {
    check_placement();
    adopt_loaded_state();
  });
  return {*model_,           *user_optimizer_,
          guard_.registry(), parameters_,
          optimizer_,        comm_,
          options_,          {.steps = earlier_steps_ + steps_, .weight_unit = weight_unit_}};
}

void Core::save(const std::filesystem::path& folder, const std::string& extra, const std::string& refusal) {
  save_checkpoint(settled_state("save()"), folder, extra, refusal);
}

std::string Core::load(const std::filesystem::path& folder) {
  TrainingState state = settled_state("load()");
  std::string extra = load_checkpoint(state, folder);
  for (int b = 0; b < plan_.bucket_count(); ++b) gatherer_.launch(b);
  gatherer_.wait_for_all();
  parameters_.mark_changed(std::vector<bool>(parameters_.count(), true));
  passes_->settle();
  passes_->clear();
  earlier_steps_ = state.progress.steps - steps_;
  weight_unit_ = loss_scaled_ ? state.progress.weight_unit : 1;
  return extra;
}

void Core::export_weights(const std::filesystem::path& file) {
  export_model(settled_state("export()"), file);
}

Memory Core::memory() const {
  Memory memory{.parameters = parameters_.held_bytes() + replicas_->parameter_bytes(),
                .scratch = comm_.group().scratch_bytes()};
  gradients_->count(memory);
  optimizer_.count(memory);
  memory.total = memory.parameters + memory.gradients + memory.optimizer + memory.scratch;
  return memory;
}

void Core::start_profile() {
  enter("profile()");
  comm_.timeline().start();
  profile_key_ = text("profile of engine {} from step {}", id_, steps_);
}

Profile Core::finish_profile() {
  constexpr double kPatience = 3;
  const Job& job = comm_.job();
  auto recording = std::make_shared<Recording>();
  recording->rank = job.team.rank();
  for (const auto& spans :
       job.team.watchdog().share(profile_key_, to_wire(comm_.timeline().finish()), kPatience)) {
    recording->ranks.push_back(spans ? from_wire<std::vector<Span>>(*spans) : std::vector<Span>());
  }
  for (int b = 0; b < plan_.bucket_count(); ++b) {
    recording->buckets.push_back({parameters_.names_in(b), plan_.bucket(b).bytes()});
  }
  recording->options = options_;
  recording->options.bucket_bytes = plan_.bucket_bytes();
  recording->memory = memory();
  recording->device = job.device.str();
  recording->transport = comm_.group().name();
  return Profile(std::move(recording));
}

}  // namespace shardline

#include "engine/optim/optimizers.h"

#include <ranges>

#include "engine/plan/stage.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {

Optimizers::Optimizers(Partition& partition, const OptimizerSources& sources, ModelWeights& weights,
                       Backward& backward, StepControl& control)
    : partition_(partition),
      table_(partition.table),
      weights_(weights),
      backward_(backward),
      gradients_(backward.gradients),
      control_(control),
      state_(table_, partition.kernels, partition.offloader),
      masters_(table_, weights.store(), state_, partition.kernels) {
  for (int o = 0; o < std::ssize(sources); ++o) {
    each_.emplace_back(
        UpdateRule::Parts{*sources[o], o, table_, *backward.store, masters_, state_, control,
                          partition.kernels, partition.comm, partition.device.timeline, partition.offloader,
                          sharding_of(partition.options.stage).parameters && !partition.job.device.is_cpu()},
        partition.gatherer);
  }
}

void Optimizers::require_offload_room(const std::vector<Item>& unmanaged) const {
  const Sharding& offloads = partition_.offloader.offloads();
  if (!offloads.optimizer && !offloads.parameters) return;
  std::int64_t weights = 0;
  std::int64_t shards = 0;
  for (const Item& item : unmanaged) weights += item.bytes();
  for (int b = 0; b < table_.plan().bucket_count(); ++b) {
    const Bucket& bucket = table_.plan().bucket(b);
    weights += bucket.bytes();
    if (!offloads.optimizer || !table_.trainable(b)) continue;
    OptimizerSource& source = each_[table_[bucket.slices.front().parameter].optimizer].source();
    // Any other class works on copies of its weights and gradients, and usually keeps at least one slot.
    const std::int64_t slots =
        source.rule() == Rule::fused ? std::ssize(fused_slots(source.groups().front().hyper)) : 3;
    const ShardBytes shard = table_.plan().shard_bytes(b);
    shards += slots * shard.moment + shard.residuals + (offloads.gradients ? shard.gradients : 0);
  }
  const Job& job = partition_.job;
  const Member& own = job.members[job.team.rank()];
  const std::int64_t ranks = std::ranges::count(job.members, own.machine, &Member::machine);
  const std::int64_t needed = ranks * shards + (offloads.parameters ? weights : 0);
  if (const std::int64_t room = job.backend->offload_room(); needed > room) {
    throw Error(text(
        "{} needs {} of host memory on {}, for its {} ranks, and {} is available.\nAsk for "
        "more memory or more hosts, or offload less. `shardline plan` shows what each choice takes.",
        offloads.optimizer ? text("offload=\"{}\"", name_of(partition_.options.offload))
                           : "stage=3 without peer access",
        bytes_text(static_cast<double>(needed)), own.host, ranks, bytes_text(static_cast<double>(room))));
  }
}

void Optimizers::take_state_edits(const Call& call) {
  Fingerprints edits;
  partition_.team.together(call, [&] {
    for (ShardedOptimizer& optimizer : each_) edits.append(optimizer.read().state);
  });
  if (const auto difference = edits.compare(partition_.team, call)) {
    throw RankError(text("RankError on rank {}: {}", partition_.team.rank(),
                         unlike_state(difference->name, difference->rank)));
  }
  for (ShardedOptimizer& optimizer : each_) optimizer.attributes().take_edits();
}

std::vector<int> Optimizers::chosen(const StepOptions& options) const {
  if (options.optimizer) return {*options.optimizer};
  const auto all = std::views::iota(0, static_cast<int>(each_.size()));
  return {all.begin(), all.end()};
}

bool Optimizers::has_decided(const StepOptions& options) const {
  return decision_.generation == gradients_.generation() &&
         std::ranges::none_of(chosen(options), [&](int o) { return decision_.stepped[o]; });
}

void Optimizers::describe(const StepOptions& options, StepIdentity& identity) {
  Digest settings;
  settings.add(partition_.options.max_grad_norm, has_decided(options));
  std::vector<std::string> rates;
  for (const int o : chosen(options)) {
    ShardedOptimizer& optimizer = each_[o];
    const ShardedOptimizer::Digests digests = optimizer.read();
    settings.add(digests.settings);
    identity.state_edits.append(digests.state);
    // If memory runs out here, the step fails on all ranks with nothing changed.
    optimizer.rule().prepare(optimizer.settings(), optimizer.own(gradients_.present()));
    for (const kernels::Hyper& group : optimizer.settings().groups | std::views::take(1))
      rates.push_back(text("{}", group.lr));
  }
  identity.settings = settings.value();
  identity.lr = joined(rates);
}

std::vector<bool> Optimizers::step(const StepOptions& options, const BackwardCounts& agreed) {
  std::vector<bool> stepping(table_.count());
  for (const int o : chosen(options)) {
    each_[o].attributes().take_edits();
    const std::vector<bool> own = each_[o].own(gradients_.present());
    each_[o].rule().prepare(each_[o].settings(), own);
    for (int p = 0; p < table_.count(); ++p) stepping[p] = stepping[p] || own[p];
  }
  if (!has_decided(options)) {
    decide(agreed, options.expects_overflow);
  } else if (partition_.options.max_grad_norm && backward_.attributes.rescaled_since_step(stepping)) {
    TORCH_WARN_ONCE(
        "Gradients were scaled between the steps of two optimizers, after max_grad_norm had taken their "
        "norm. Scale or unscale all of them before the first step.");
  }
  for (const int o : chosen(options)) decision_.stepped[o] = true;
  if (agreed.threw) return stepping;
  half_stepped = true;
  weights_.update(true, [&] {
    for (const int o : chosen(options)) update(each_[o]);
  });
  half_stepped = false;
  return stepping;
}

void Optimizers::decide(const BackwardCounts& agreed, bool expects_overflow) {
  const Team& team = partition_.team;
  decision_ = {nullptr, gradients_.generation(), std::vector<bool>(each_.size())};
  ++steps_;
  if (agreed.threw) {
    if (team.rank() == 0) {
      TORCH_WARN("shardline skipped a step on all ranks, because a backward threw.");
    }
    decision_.outcome = control_.skip(NAN);
  } else if (std::ranges::find(gradients_.present(), true) == gradients_.present().end()) {
    decision_.outcome = control_.skip(0);
  } else {
    decision_.outcome =
        control_.decide(gradients_.scaling(), partition_.options.max_grad_norm, expects_overflow);
    if (agreed.weighted > 0 && agreed.loss_weight > 0) {
      const double mean = agreed.loss_weight * control_.weight_unit() / agreed.weighted / team.size();
      control_.set_weight_unit(std::exp2(std::round(std::log2(mean))));
    }
  }
}

void Optimizers::update(ShardedOptimizer& optimizer) {
  const std::vector<bool> own = optimizer.own(gradients_.present());
  if (std::ranges::find(own, true) == own.end()) return;
  std::vector<int> buckets;
  for (const int b : std::views::reverse(backward_.reducer.order())) {
    if (table_.holds_any(b, own)) buckets.push_back(b);
  }
  for (int p = 0; p < table_.count(); ++p) {
    if (own[p]) ModelWeights::trained().insert(table_[p].tensor);
  }
  optimizer.rule().update({optimizer.settings(), own, buckets, gradients_.scaling().factors,
                           decision_.outcome, [&](int bucket) { weights_.store().publish(bucket); }});
  table_.mark_changed(own);
  optimizer.attributes().show();
}

void Optimizers::count(Memory& memory) const {
  state_.count(memory);
  for (const ShardedOptimizer& optimizer : each_) optimizer.rule().count(memory);
}

}  // namespace shardline

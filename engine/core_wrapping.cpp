// Takes parameters in: the optimizers' at wrapping, and those that join them or get new memory later.
#include <ATen/ops/randint.h>

#include "engine/checkpoint/initial_weights.h"
#include "engine/core.h"
#include "engine/plan/way_out.h"
#include "engine/torch_check.h"
#include "engine/util/progress_line.h"
#include "engine/util/text.h"
#include "engine/weights/gathered_weight.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

std::vector<Item> without_those_of_other_engines(std::vector<Item> items) {
  std::erase_if(items, [](const Item& item) { return owner_of(item.tensor).has_value(); });
  return items;
}

/// An optimizer's parameter is synchronised even if it is ignored, which loses the other ranks' values.
void warn_if_ignored_ones_differ(const std::vector<Item>& items, const Options& options,
                                 const Communicator& comm) {
  Fingerprints ignored;
  for (const Item& item : items) {
    if (is_ignored(item.name, options.ignore) && !item.local && !item.tensor.is_meta())
      ignored.add_bytes(item.name, item.tensor.detach().contiguous());
  }
  if (const auto difference = ignored.compare(comm.team(), comm.call())) {
    TORCH_WARN(text(
        "{} differs between rank 0 and rank {}, and gets rank 0's values, since it is in the optimizer. To "
        "keep each rank's own, list it in rank_local.",
        difference->name, difference->rank));
  }
}

void warn_if_nothing_is_packed(const std::vector<Item>& items, const Options& options) {
  if (options.quantize == Quantize::none ||
      std::ranges::any_of(items, [](const Item& item) { return !!item.packing; }))
    return;
  TORCH_WARN(
      text("quantize=\"{}\" has nothing to pack. It takes large weights that are frozen before wrapping, as "
           "an adapter's base is.",
           name_of(options.quantize)));
}

void warn_if_weights_stay_whole(const Partition& partition, const Memory& held) {
  const bool alone = partition.team.size() > 1 && partition.topology.sharers.size() == 1;
  if (!alone || !sharding_of(partition.options.stage).parameters ||
      partition.offloader.offloads().parameters || partition.team.rank() != 0)
    return;
  TORCH_WARN(
      text("stage=3 partitions the weights among the ranks of a host, and each host or pod has only one. So "
           "every rank "
           "holds all {} of them, as in stage 2. Start several ranks in each pod, or pass offload=\"all\".",
           bytes_text(static_cast<double>(held.parameters))));
}

}  // namespace

Inventory Core::take_inventory(const std::string& call) {
  return Inventory::take(*model_, sources_, options_, *job_, call, [&] {
    check_untested_torch();
    PlacementGuard::check_loose(*model_, options_, *job_);
  });
}

Core::Core(std::unique_ptr<ModelSource> model, OptimizerSources optimizers, const std::shared_ptr<Job>& job,
           Options options)
    : job_(job),
      model_(std::move(model)),
      sources_(std::move(optimizers)),
      options_(std::move(options)),
      loss_scaled_(options_.precision == Precision::fp16),
      inventory_(take_inventory("ShardedEngine()")),
      memory_advisor_(advise_on_memory([] { return Memory(); })),
      partition_(*job, options_, inventory_->sharded),
      weights_(partition_, *model_),
      control_(partition_.kernels, partition_.comm, loss_scaled_),
      backward_(partition_, inventory_->unmanaged, control_.loss_scale()),
      optimizers_(partition_, sources_, weights_, backward_, control_),
      guard_(partition_, *model_, *inventory_,
             [this](const at::Tensor& tensor) { return is_optimized(tensor); }) {
  InitialValues initial;
  try {
    memory_advisor_ = advise_on_memory([this] { return memory(); });
    initial = check_before_wrapping();
  } catch (...) {
    drain();
    throw;
  }
  try {
    wrap(initial);
  } catch (...) {
    partition_.team.watchdog().fail("failed while wrapping the model: " + Failure::current().message);
    drain();
    throw;
  }
}

Core::~Core() {
  memory_advisor_ = nullptr;
  drain();
}

std::shared_ptr<MemoryAdvisor> Core::advise_on_memory(std::function<Memory()> held) const {
  if (job_->device.is_cpu()) return nullptr;
  const Member& own = job_->members[job_->team.rank()];
  const auto neighbours = static_cast<int>(std::ranges::count(job_->members, own.machine, &Member::machine));
  FitQuestion question{
      {{{inventory_.value().tensors(options_.quantize == Quantize::none)}, options_.precision}},
      estimate_options(options_, job_->team.size(), neighbours)};
  for (const auto& source : sources_)
    question.optimizer.rule = std::max(question.optimizer.rule, source->rule());
  if (question.optimizer.rule == Rule::fused && !sources_.empty() && !sources_.front()->groups().empty())
    question.optimizer.moments =
        static_cast<double>(fused_slots(sources_.front()->groups().front().hyper).size());
  auto advisor = std::make_shared<MemoryAdvisor>([question, held = std::move(held), job = job_] {
    FitQuestion now = question;
    const Memory memory = held();
    now.host_memory = job->backend->offload_room() + memory.host * now.present.ranks_per_host;
    return way_out(job->device.str(), memory, job->backend->card_use(job->device), std::move(now));
  });
  add_memory_advisor(advisor);
  return advisor;
}

InitialValues Core::check_before_wrapping() {
  // All ranks draw, so that their generators stay as they were to each other.
  const std::int64_t seed =
      options_.init ? at::randint(INT64_MAX, {}, at::TensorOptions(c10::kLong)).item<std::int64_t>() : 0;
  InitialValues initial;
  partition_.team.together(partition_.comm.call(), [&] {
    optimizers_.require_offload_room(inventory_.value().unmanaged);
    if (partition_.team.rank() == 0 || !options_.rank_local.empty())
      initial = {initial_weights(*model_, options_), inventory_.value(), *model_, options_, *job_,
                 static_cast<std::uint64_t>(seed)};
    if (partition_.team.rank() == 0) PackedWeights::require_finite(inventory_.value().unmanaged, initial);
  });
  initial.share(inventory_.value(), partition_.team, partition_.comm.call());
  options_.init = nullptr;
  options_.weights.clear();
  options_.more_weights.clear();
  return initial;
}

void Core::wrap(InitialValues& initial) {
  const Communicator::Entered entered(partition_.comm, "ShardedEngine()");
  const PlainModes plain;
  const ProgressLine progress(partition_.team.rank() == 0, "rank 0 reads weights",
                              initial.shared_bytes() / partition_.topology.sharers.size());
  job_->before_collective = [] {
    RunningBackward::finish_abandoned();
    PendingGathers::wait_everywhere();  // after a barrier, a rank may end without a word
  };
  backward_.attributes.warn_of_views();
  for (const Parameter& parameter : partition_.table) {
    if (const auto earlier = owner_of(parameter.tensor)) earlier->tracker->hand_over();
    parameter.tensor.mutable_grad().reset();
  }
  const Inventory inventory = *std::exchange(inventory_, std::nullopt);
  dormant_ = inventory.dormant;
  warn_if_ignored_ones_differ(inventory.sharded, options_, partition_.comm);
  if (!sources_.empty() && partition_.team.rank() == 0)
    warn_if_nothing_is_packed(inventory.unmanaged, options_);
  weights_.place(without_those_of_other_engines(inventory.unmanaged), inventory.buffers, initial);
  backward_.tracker = std::make_shared<BackwardTracker>(
      partition_.id, loss_scaled_,
      BackwardTracker::Parts{*job_, partition_.table, weights_.store(), backward_.reducer,
                             backward_.gradients, backward_.attributes, backward_.unmanaged, partition_.comm,
                             partition_.device.timeline,
                             [this](const auto& leaves) { guard_.leaves.note_leaves(leaves); },
                             [this] { take_in_new_parameters(); }, options_.uneven});
  backward_.attributes.uneven = options_.uneven;
  backward_.attributes.before_use = [this] { backward_.tracker->catch_up(false); };
  grow(initial);
  job_->backend->trim_memory();
  std::vector<bool> trainable;
  for (const Parameter& parameter : partition_.table) trainable.push_back(parameter.tensor.requires_grad());
  for (ShardedOptimizer& optimizer : optimizers_.each())
    optimizer.rule().prepare(optimizer.settings(), optimizer.own(trainable));
  const auto by_tensor = [](const auto& source) { return source->rule() == Rule::by_tensor; };
  if (options_.reduce_in_fp32 || std::ranges::any_of(sources_, by_tensor)) partition_.comm.connect_pairs();
  warn_if_weights_stay_whole(partition_, memory());
}

void Core::grow(InitialValues& initial) {
  partition_.offloader.reserve(partition_.table);
  weights_.grow(initial, [&](int bucket, const View& master) { optimizers_.masters().set(bucket, master); });
  backward_.gradients.grow();
  backward_.tracker->grow();
  for (ShardedOptimizer& optimizer : optimizers_.each()) optimizer.rule().grow();
  membership_ = membership();
  optimizers_.take_state_edits(partition_.comm.call());
}

std::uint64_t Core::membership() const {
  Digest digest;
  for (const auto& source : sources_) digest.add(source->membership());
  for (const at::Tensor& tensor : dormant_) digest.add(tensor.requires_grad());
  return digest.value();
}

bool Core::any_optimized(const std::function<bool(const at::Tensor&)>& is_wanted) const {
  return std::ranges::any_of(sources_, [&](const auto& source) {
    return std::ranges::any_of(source->groups(), [&](const ParameterGroup& group) {
      return std::ranges::any_of(group.parameters, is_wanted);
    });
  });
}

void Core::take_in_new_parameters() {
  if (membership() == membership_) return;
  const auto is_new = [&](const at::Tensor& tensor) {
    return !partition_.table.index_of(tensor) && !is_frozen_subclass(tensor) &&
           (tensor.requires_grad() ||
            std::ranges::none_of(dormant_, [&](const at::Tensor& each) { return each.is_same(tensor); }));
  };
  std::vector<Item> items;
  if (any_optimized(is_new)) {
    Inventory inventory = take_inventory("add_param_group()");
    items = std::move(inventory.sharded);
    dormant_ = std::move(inventory.dormant);
  }
  std::erase_if(items, [&](const Item& item) { return partition_.table.index_of(item.tensor).has_value(); });
  if (items.empty()) {
    membership_ = membership();
    return;
  }
  std::vector<at::Tensor> gradients;
  Fingerprints weights;
  partition_.team.together(partition_.comm.call(), [&] {
    for (Item& item : items) {
      if (owner_of(item.tensor)) {
        throw std::invalid_argument(
            text("{} joined the optimizer, but another engine trains it. Wrap the model again.", item.name));
      }
      item.dtype = item.tensor.scalar_type();  // the model has computed with it already
      if (!item.local) weights.add_bytes(item.name, item.tensor.detach().contiguous());
      const at::Tensor& gradient = item.tensor.grad();
      gradients.push_back(gradient.defined() ? StandIn::whole(gradient, *partition_.gatherer).to(job_->device)
                                             : gradient);
    }
  });
  if (const auto difference = weights.compare(partition_.team, partition_.comm.call())) {
    TORCH_WARN(text(
        "{} joined the optimizer with other values on rank {} than on rank 0, whose values all ranks now "
        "have. Make new layers from the same seed on all ranks.",
        difference->name, difference->rank));
  }
  try {
    const int first = partition_.table.count();
    weights_.store().wait_for_all();
    partition_.table.add(items);
    partition_.comm.reserve(partition_.table.plan().largest_bucket_bytes());
    for (const Item& item : items) item.tensor.mutable_grad().reset();
    InitialValues own;
    grow(own);
    for (int i = 0; i < std::ssize(items); ++i) {
      if (gradients[i].defined()) backward_.gradients.add(first + i, gradients[i]);
    }
  } catch (...) {
    partition_.team.watchdog().fail("failed while taking in new parameters: " + Failure::current().message);
    throw;
  }
}

}  // namespace shardline

// Takes parameters in: the optimizers' at wrapping, and those that join them or get new memory later.
#include <ATen/ops/randint.h>

#include "engine/checkpoint/initial_weights.h"
#include "engine/core.h"
#include "engine/model/aliases.h"
#include "engine/plan/stage.h"
#include "engine/util/text.h"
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
  std::vector<const Item*> ignored;
  std::vector<at::Tensor> tensors;
  for (const Item& item : items) {
    if (is_ignored(item.name, options.ignore) && !item.tensor.is_meta())
      tensors.push_back(ignored.emplace_back(&item)->tensor.detach().contiguous());
  }
  if (const auto difference = first_difference(comm.team(), comm.call(), tensors)) {
    TORCH_WARN(text(
        "{} differs between rank 0 and rank {}, and gets rank 0's values, since it is in the optimizer. To "
        "keep a layer local, ignore it and give it an optimizer of its own, outside of the engine.",
        ignored[difference->first]->name, difference->second));
  }
}

}  // namespace

Inventory Core::take_inventory(const std::string& call) {
  return Inventory::take(*model_, sources_, options_, *job_, call,
                         [&] { PlacementGuard::check_loose(*model_, options_, *job_); });
}

Core::Core(std::unique_ptr<ModelSource> model, OptimizerSources optimizers, const std::shared_ptr<Job>& job,
           Options options)
    : job_(job),
      model_(std::move(model)),
      sources_(std::move(optimizers)),
      options_(std::move(options)),
      loss_scaled_(options_.precision == Precision::fp16),
      inventory_(take_inventory("ShardedEngine()")),
      id_(job->engines_made++),
      team_(job->team),
      topology_(Topology::of(*job, options_)),
      table_(topology_.shards, options_.bucket_bytes, inventory_->sharded),
      device_(*job),
      comm_(*job, team_, device_, options_, table_.plan().largest_bucket_bytes(), topology_.shards),
      offloader_(*job, options_, device_, comm_),
      gatherer_(std::make_shared<ShardGatherer>(table_, *device_.kernels, comm_)),
      parameters_(ParameterStore::make({*job, options_, topology_, table_, device_, comm_, offloader_})),
      gradient_store_((sharding_of(options_.stage).gradients ? pooled_gradients : whole_gradients)(
          table_, *device_.kernels, comm_, offloader_)),
      state_(table_, *device_.kernels, offloader_),
      masters_(table_, *parameters_, state_, *device_.kernels),
      control_(*device_.kernels, comm_, loss_scaled_),
      reducer_(table_, *gradient_store_, *device_.kernels, *job->backend),
      gradients_(table_, *gradient_store_, reducer_, *device_.kernels, comm_, control_.loss_scale()),
      grad_attributes_(id_, table_, gradients_, gatherer_,
                       [this](const View& values) { average(values, *device_.kernels, comm_); }),
      unmanaged_(inventory_->unmanaged, *device_.kernels, comm_, gatherer_),
      unsharded_(*device_.kernels, comm_),
      edit_check_(table_, comm_),
      guard_(*model_, *inventory_, table_, options_, *job,
             [this](const at::Tensor& tensor) {
               return any_optimized([&](const at::Tensor& held) { return held.is_same(tensor); });
             }),
      leaf_check_(*model_, guard_),
      placer_(guard_, options_),
      audit_(guard_, options_.precision) {
  InitialValues initial;
  try {
    initial = check_before_wrapping();
  } catch (...) {
    drain();
    throw;
  }
  try {
    wrap(initial);
  } catch (...) {
    team_.watchdog().fail("failed while wrapping the model: " + Failure::current().message);
    drain();
    throw;
  }
}

Core::~Core() { drain(); }

InitialValues Core::check_before_wrapping() {
  // All ranks draw, so that their generators stay as they were to each other.
  const std::int64_t seed =
      options_.init ? at::randint(INT64_MAX, {}, at::TensorOptions(c10::kLong)).item<std::int64_t>() : 0;
  InitialValues initial;
  team_.together(comm_.call(), [&] {
    require_offload_room();
    if (team_.rank() == 0)
      initial = {initial_weights(*model_, options_), inventory_.value(), *model_, options_, *job_,
                 static_cast<std::uint64_t>(seed)};
  });
  options_.init = nullptr;
  options_.weights.clear();
  return initial;
}

void Core::require_offload_room() const {
  const Sharding& offloads = offloader_.offloads();
  if (!offloads.optimizer) return;
  std::int64_t weights = 0;
  std::int64_t shards = 0;
  for (const Item& item : inventory_.value().unmanaged)
    weights += item.tensor.numel() * static_cast<std::int64_t>(c10::elementSize(item.dtype));
  for (int b = 0; b < table_.plan().bucket_count(); ++b) {
    const Bucket& bucket = table_.plan().bucket(b);
    weights += bucket.bytes();
    if (!table_.trainable(b)) continue;
    OptimizerSource& source = *sources_[table_[bucket.slices.front().parameter].optimizer];
    // Any other class works on copies of its weights and gradients, and usually keeps at least one slot.
    const std::int64_t slots =
        source.rule() == Rule::fused ? std::ssize(fused_slots(source.groups().front().hyper)) : 3;
    shards += table_.plan().shard_size(b) *
              (kernels::size_of(kernels::wide_of(bucket.dtype)) * (slots + (offloads.gradients ? 1 : 0)) +
               kernels::residual_size_of(bucket.dtype));
  }
  const Member& own = job_->members[team_.rank()];
  const std::int64_t ranks = std::ranges::count(job_->members, own.machine, &Member::machine);
  const std::int64_t needed = ranks * shards + (offloads.parameters ? weights : 0);
  if (const std::int64_t room = job_->backend->offload_room(); needed > room) {
    throw Error(
        text("offload=\"{}\" needs {} of host memory on {}, for its {} ranks, and {} is available.\nAsk for "
             "more memory or more hosts, or offload less. `shardline plan` shows what each choice takes.",
             name_of(options_.offload), bytes_text(static_cast<double>(needed)), own.host, ranks,
             bytes_text(static_cast<double>(room))));
  }
}

void Core::wrap(InitialValues& initial) {
  const Communicator::Entered entered(comm_, "ShardedEngine()");
  const PlainModes plain;
  job_->before_collective = &RunningBackward::finish_abandoned;
  grad_attributes_.warn_of_views();
  for (const Parameter& parameter : table_) {
    if (const auto earlier = owner_of(parameter.tensor)) earlier->tracker->hand_over();
    parameter.tensor.mutable_grad().reset();
  }
  for (int o = 0; o < std::ssize(sources_); ++o) {
    optimizers_.emplace_back(
        UpdateRule::Parts{*sources_[o], o, table_, *gradient_store_, masters_, state_, control_,
                          *device_.kernels, comm_, device_.timeline, offloader_},
        gatherer_);
  }
  const Inventory inventory = *std::exchange(inventory_, std::nullopt);
  warn_if_ignored_ones_differ(inventory.sharded, options_, comm_);
  std::vector<Item> unmanaged = without_those_of_other_engines(inventory.unmanaged);
  edit_check_.add_frozen(parameters_->take_frozen(unmanaged, initial));
  unsharded_.place(unmanaged, inventory.buffers, initial);
  tracker_ = std::make_shared<BackwardTracker>(
      id_, loss_scaled_,
      BackwardTracker::Parts{*job_, table_, *parameters_, reducer_, gradients_, grad_attributes_, unmanaged_,
                             comm_, device_.timeline,
                             [this](const auto& leaves) { leaf_check_.note_leaves(leaves); },
                             [this] { take_in_new_parameters(); }});
  grow(initial);
  job_->backend->trim_memory();
  std::vector<bool> trainable;
  for (const Parameter& parameter : table_) trainable.push_back(parameter.tensor.requires_grad());
  for (ShardedOptimizer& optimizer : optimizers_)
    optimizer.rule().prepare(optimizer.settings(), optimizer.own(trainable));
}

void Core::grow(InitialValues& initial) {
  offloader_.reserve(table_.plan());
  parameters_->grow(initial, [&](int bucket, const View& master) { masters_.set(bucket, master); });
  gradients_.grow();
  tracker_->grow();
  edit_check_.watch();
  for (ShardedOptimizer& optimizer : optimizers_) optimizer.rule().grow();
  membership_ = membership();
  take_state_edits(comm_.call());
}

std::uint64_t Core::membership() const {
  Digest digest;
  for (const auto& source : sources_) digest.add(source->membership());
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
  const std::uint64_t now = membership();
  if (now == membership_) return;
  if (!any_optimized([&](const at::Tensor& tensor) { return !table_.index_of(tensor); })) {
    membership_ = now;
    return;
  }
  std::vector<Item> items = take_inventory("add_param_group()").sharded;
  std::erase_if(items, [&](const Item& item) { return table_.index_of(item.tensor).has_value(); });
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> weights;
  team_.together(comm_.call(), [&] {
    for (Item& item : items) {
      if (owner_of(item.tensor)) {
        throw std::invalid_argument(
            text("{} joined the optimizer, but another engine trains it. Wrap the model again.", item.name));
      }
      item.dtype = item.tensor.scalar_type();  // the model has computed with it already
      weights.push_back(item.tensor.detach().contiguous());
      const at::Tensor& gradient = item.tensor.grad();
      gradients.push_back(gradient.defined() ? StandIn::whole(gradient, *gatherer_).to(job_->device)
                                             : gradient);
    }
  });
  if (const auto difference = first_difference(team_, comm_.call(), std::exchange(weights, {}))) {
    TORCH_WARN(text(
        "{} joined the optimizer with other values on rank {} than on rank 0, whose values all ranks now "
        "have. Make new layers from the same seed on all ranks.",
        items[difference->first].name, difference->second));
  }
  try {
    const int first = table_.count();
    parameters_->wait_for_all();
    table_.add(items);
    comm_.reserve(table_.plan().largest_bucket_bytes());
    for (const Item& item : items) item.tensor.mutable_grad().reset();
    InitialValues own;
    grow(own);
    for (int i = 0; i < std::ssize(items); ++i) {
      if (gradients[i].defined()) gradients_.add(first + i, gradients[i]);
    }
  } catch (...) {
    team_.watchdog().fail("failed while taking in new parameters: " + Failure::current().message);
    throw;
  }
}

void Core::rebind_parameters() {
  std::vector<int> unbound;
  std::vector<NamedTensor> moving;
  for (int p = 0; p < table_.count(); ++p) {
    if (parameters_->is_bound(p)) continue;
    unbound.push_back(p);
    moving.push_back({table_[p].name, table_[p].tensor});
  }
  if (unbound.empty()) return;
  auto [staying, buffers] = model_->registry(true);
  staying.insert(staying.end(), buffers.begin(), buffers.end());
  std::erase_if(staying, [&](const NamedTensor& each) { return is_ignored(each.name, options_.ignore); });
  for (const Parameter& parameter : table_) staying.push_back({parameter.name, parameter.tensor});
  if (const auto tied = find_aliases(moving, staying)) {
    throw std::invalid_argument(
        text("On rank {}, {} and {} are now different tensors on the same memory, and a step would untie "
             "them. Tie weights before wrapping, by using one parameter in both places, or assign a clone().",
             team_.rank(), tied->first, tied->second));
  }
  for (const int p : unbound) parameters_->rebind(p);
}

void Core::take_state_edits(const Call& call) {
  const int other = team_
                        .reduce_together(call,
                                         [&] {
                                           Digest digest;
                                           for (ShardedOptimizer& optimizer : optimizers_)
                                             digest.add(optimizer.read().state);
                                           return Report{.digest = digest.value()};
                                         })
                        .dissenter;
  if (other >= 0) {
    throw RankError(
        text("RankError on rank {}: the optimizer's state on rank {} was edited or loaded otherwise than on "
             "rank 0.\nEach rank holds a part of the same state, so edit it alike on all.",
             team_.rank(), other));
  }
  for (ShardedOptimizer& optimizer : optimizers_) optimizer.attributes().take_edits();
}

}  // namespace shardline

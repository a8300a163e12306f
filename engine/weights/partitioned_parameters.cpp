// Stage 3. Between two updates no shard changes, so a rank reads its peers' shards without their help. An
// update is fenced on both sides. A write by the user stays private to the rank until the next update.
#include <numeric>

#include "engine/util/text.h"
#include "engine/weights/parameter_store.h"
#include "engine/weights/shared_blocks.h"
#include "engine/weights/shared_weight.h"

namespace shardline {
namespace {

/// What the allocators of both the CPU and CUDA would give a tensor of its own.
constexpr std::int64_t kFrozenAlignment = 256;

bool can_partition(const Item& item) {
  const at::Tensor& tensor = item.tensor;
  return !item.local && !tensor.requires_grad() && tensor.numel() > 0 && tensor.layout() == c10::kStrided &&
         !tensor.is_nested() && !tensor.is_quantized() && !tensor.is_inference() &&
         !tensor.key_set().has(c10::DispatchKey::Python);
}

class PartitionedParameters final : public ParameterStore {
 public:
  explicit PartitionedParameters(const Parts& parts)
      : parts_(parts),
        table_(parts.table),
        plan_(table_.plan()),
        comm_(parts.comm),
        on_cpu_(parts.job.device.is_cpu()),
        shared_(parts.job, parts.topology.sharers, parts.offloader.offloads().parameters, comm_),
        gathered_(comm_.make_event()) {
    if (!shared_.obstacle().empty()) {
      parts.offloader.offload_parameters();
      if (comm_.team().rank() == 0) {
        TORCH_WARN(
            text("shardline keeps the weights of stage 3 in pinned host memory, since the GPUs cannot map "
                 "each other's: {}",
                 shared_.obstacle()));
      }
    }
    if (parts.topology.replicas.size() > 1) {
      constexpr std::int64_t kReducesNothing = 1 << 20;
      replicas_.emplace(parts.job, parts.topology.replicas, parts.device, parts.options, kReducesNothing);
    }
    // The CPU reads shared memory as fast as its own, and its pages are copied when they are written.
    services_->hooked = !on_cpu_ || parts.options.cache_bytes > 0;
    if (services_->hooked)
      services_->cache =
          &cache_.emplace(parts.device, comm_, shared_.mapper(), parts.options.overlap != Overlap::none,
                          UseOrder(table_.count() == 0));
    services_->allocate = [this](std::int64_t bytes) { return allocate_private(bytes); };
  }

  ~PartitionedParameters() override {
    comm_.drain();
    const std::scoped_lock lock(services_->mutex);
    services_->cache = nullptr;
    services_->allocate = [device = parts_.job.device](std::int64_t bytes) {
      return View::allocate(device, DType::byte, bytes);
    };
  }

  void grow(InitialValues& initial, const KeepMaster& keep_master) override {
    const auto first = static_cast<int>(trained_.size());
    trained_.resize(table_.count());
    for (auto b = static_cast<int>(block_of_.size()); b < plan_.bucket_count(); ++b) {
      const Bucket& layout = plan_.bucket(b);
      block_of_.push_back(layout.offset == 0 ? add_block(plan_, b, b) : block_of_.back());
      fill_bucket(parts_, b, part(b), initial, keep_master);
      for (const Slice& slice : layout.slices) {
        const Parameter& parameter = table_[slice.parameter];
        if (slice.begin + slice.count < parameter.tensor.numel()) continue;
        const std::int64_t offset = plan_.slice(plan_.slices_of(slice.parameter).front()).offset;
        // Binding a parameter frees its old memory before the next block is allocated.
        trained_[slice.parameter] =
            weight_at(block_of_[b], offset * kernels::size_of(layout.dtype), parameter);
        trained_[slice.parameter]->bind(parameter.tensor, parameter.dtype, parameter.sizes,
                                        parameter.strides);
      }
    }
    for (int p = first; p < table_.count(); ++p) {
      const Parameter& parameter = table_[p];
      if (trained_[p]) continue;
      const View empty = View::allocate(parts_.job.device, DType::byte, 0);
      set_data(parameter.tensor,
               tensor_over(empty.storage, parameter.dtype, parameter.sizes, parameter.strides));
    }
    if (replicas_ && !on_cpu_)
      staging_ = parts_.device.kernels->allocate(
          DType::byte, plan_.largest_bucket_bytes() / parts_.topology.sharers.size());
    finish_filling(plan_);
    release_thawed();
  }

  std::vector<Item> take_frozen(std::vector<Item>& unmanaged, InitialValues& initial) override {
    std::vector<Item> items;
    std::ranges::copy_if(unmanaged, std::back_inserter(items), can_partition);
    std::erase_if(unmanaged, can_partition);
    std::vector<TensorSpec> specs;
    for (const Item& item : items)
      specs.push_back(
          {(item.bytes() + kFrozenAlignment - 1) / kFrozenAlignment * kFrozenAlignment, DType::byte});
    const Plan plan(specs, parts_.topology.sharers.size(), parts_.options.bucket_bytes);
    frozen_.resize(items.size());
    for (int b = 0; b < plan.bucket_count(); ++b) {
      if (plan.bucket(b).offset > 0) continue;  // its tensor began in an earlier bucket
      const int block = add_block(plan, b, -1);
      for (const Slice& slice : plan.bucket(b).slices)
        frozen_[slice.parameter] = place_frozen(items[slice.parameter], block, slice.offset, initial);
    }
    read_frozen(items, initial);
    finish_filling(plan);
    for (const Item& item : items) frozen_tensors_.push_back(item.tensor);
    return items;
  }

  void begin_update() override {
    const std::scoped_lock lock(services_->mutex);
    if (cache_) cache_->pause();
    // A peer may still be reading what this rank is about to write.
    comm_.fence();
    store_edits();
  }

  void end_update() override {
    const std::scoped_lock lock(services_->mutex);
    // The model reads what the peers, and the gathers across hosts, have written.
    comm_.fence();
    if (cache_) cache_->resume(std::exchange(published_, false));
  }

  [[nodiscard]] View shard(int b) const override { return table_.shard_of(b, bucket(b)); }

  void publish(int b) override {
    const std::scoped_lock lock(services_->mutex);
    if (cache_) cache_->drop(block_of_[b]);
    published_ = true;
    if (!replicas_ || plan_.bucket(b).local) return;
    const Communicator::Entered entered(*replicas_, comm_.call_name());
    const View home = part(b);
    if (on_cpu_) return replicas_->all_gather(b, home, *gathered_);
    // NCCL takes the card's own memory, and this may lie in the host's, or begin in a neighbour's page.
    const View staged = staging_.part(0, home.bytes()).as(home.dtype);
    const auto gather = [home, staged, mapper = shared_.mapper(), team = replicas_->team()](Group& group) {
      mapper->copy(staged.shard(team.rank(), team.size()), home.shard(team.rank(), team.size()));
      group.all_gather(staged);
      mapper->copy(home, staged);
    };
    replicas_->launch(SpanKind::all_gather, b, staged, *gathered_, gather);
  }

  [[nodiscard]] bool is_bound(int p) const override {
    return !trained_[p] || trained_[p]->is_bound(table_[p].tensor, table_[p].strides);
  }

  void rebind(int p) override { move_in(trained_[p], table_[p].tensor, table_[p].dim_order); }
  void rebind_frozen(int index, const at::Tensor& tensor) override {
    move_in(frozen_[index], tensor, memory_order(tensor));
  }

  void count(Memory& memory) const override {
    for (const SharedBlock& block : blocks_)
      (block.writable.offloaded ? memory.host : memory.parameters) += block.held_bytes;
    for_each_weight([&](const SharedWeight& weight) {
      (weight.private_copy().offloaded ? memory.host : memory.parameters) +=
          weight.private_copy().held_bytes();
    });
    memory.scratch += (cache_ ? cache_->held_bytes() : 0) + (replicas_ ? replicas_->scratch_bytes() : 0) +
                      staging_.held_bytes();
  }

 private:
  [[nodiscard]] View bucket(int b) const {
    const Bucket& layout = plan_.bucket(b);
    return blocks_[block_of_[b]].writable.as(layout.dtype).part(layout.offset, layout.size);
  }

  /// This rank's part of its host's copy. Its shard lies inside that.
  [[nodiscard]] View part(int b) const {
    if (plan_.bucket(b).local) return bucket(b);
    return bucket(b).shard(parts_.topology.sharers.rank(), parts_.topology.sharers.size());
  }

  void for_each_weight(const std::function<void(SharedWeight&)>& visit) const {
    for (const auto* weights : {&trained_, &frozen_}) {
      for (const std::shared_ptr<SharedWeight>& weight : *weights) {
        if (weight) visit(*weight);
      }
    }
  }

  /// Collective. For the block that begins with the bucket `first`. Returns its number.
  int add_block(const Plan& plan, int first, int label) {
    std::vector<std::int64_t> buckets;
    for (int b = first; b < plan.bucket_count() && plan.bucket(b).block == plan.bucket(first).block; ++b)
      buckets.push_back(plan.bucket(b).bytes());
    if (on_cpu_ && blocks_.size() % 4 == 3) parts_.job.backend->trim_memory();
    const SharedBlock& block =
        blocks_.emplace_back((plan.bucket(first).local ? local_ : shared_).allocate(buckets));
    const std::int64_t bytes = std::reduce(buckets.begin(), buckets.end());
    if (cache_) cache_->add(block.readable.part(0, bytes), label, block.runs);
    largest_block_ = std::max(largest_block_, bytes);
    return static_cast<int>(blocks_.size()) - 1;
  }

  [[nodiscard]] std::shared_ptr<SharedWeight> weight_at(int block, std::int64_t offset, const Item& item) {
    sizes_.push_back({.count = item.bytes(), .dtype = DType::byte, .layer = layer_of(item.name)});
    return std::make_shared<SharedWeight>(services_, block, offset,
                                          blocks_[block].readable.part(offset, item.bytes()));
  }

  static void move_in(std::shared_ptr<SharedWeight>& weight, const at::Tensor& tensor,
                      c10::IntArrayRef order) {
    // A tensor that the user kept of the former values, or new data that overlaps them, gets a copy for good.
    weight->make_private();
    const at::Tensor values = flattened(tensor, order);
    weight = weight->successor();
    weight->bind(tensor, tensor.scalar_type(), tensor.sizes().vec(), strides_for(tensor.sizes(), order));
    weight->make_private(values);
  }

  /// Gives it rank 0's values, unless read_frozen() will read them.
  std::shared_ptr<SharedWeight> place_frozen(const Item& item, int block, std::int64_t offset,
                                             InitialValues& initial) {
    const std::vector<std::int64_t> sizes = item.tensor.sizes().vec();
    const std::vector<std::int64_t> order = memory_order(item.tensor);
    if (!initial.is_shared(item)) {
      const View bytes = parts_.device.kernels->allocate(DType::byte, item.bytes());
      if (table_.rank() == 0) initial.fill(bytes.tensor().view(item.dtype), item, order);
      comm_.broadcast(bytes);
      blocks_[block].store(offset, bytes);
    }
    item.tensor.mutable_grad().reset();
    std::shared_ptr<SharedWeight> weight = weight_at(block, offset, item);
    weight->bind(item.tensor, item.dtype, sizes, strides_for(sizes, order));
    return weight;
  }

  /// The ranks of a host divide the tensors between them, since packing needs a whole one, and each writes
  /// its tensors wherever they lie. None waits for another.
  void read_frozen(const std::vector<Item>& items, InitialValues& initial) {
    std::vector<std::int64_t> elements(parts_.topology.sharers.size());
    for (std::size_t f = 0; f < items.size(); ++f) {
      const Item& item = items[f];
      if (!initial.is_shared(item)) continue;
      const auto idlest = std::ranges::min_element(elements);
      *idlest += item.tensor.numel();
      if (idlest - elements.begin() != parts_.topology.sharers.rank()) continue;
      const View home = blocks_[frozen_[f]->block()].writable.part(frozen_[f]->offset(), item.bytes());
      const View bytes = on_cpu_ ? home : parts_.device.kernels->allocate(DType::byte, home.count);
      initial.fill(bytes.tensor().view(item.dtype), item, memory_order(item.tensor));
      if (!on_cpu_) shared_.mapper()->copy(home, bytes);
    }
  }

  void finish_filling(const Plan& plan) {
    // The model reads what the peers have written.
    comm_.fence();
    largest_bucket_ = std::max(largest_bucket_, plan.bucket_bytes());
    capacity_ =
        parts_.options.cache_bytes > 0
            ? parts_.options.cache_bytes
            : default_cache_bytes(std::max(largest_block_, largest_unit_bytes(sizes_)), largest_bucket_);
    if (cache_) cache_->set_capacity(capacity_);
  }

  /// Frees each block of frozen weights that have all joined an optimizer, and so have moved to other blocks.
  void release_thawed() {
    const std::scoped_lock lock(services_->mutex);
    std::map<int, bool> is_needed;
    for (std::size_t f = 0; f < frozen_.size(); ++f) {
      if (!frozen_[f]) continue;
      const bool thawed = table_.index_of(frozen_tensors_[f]).has_value();
      is_needed[frozen_[f]->block()] |= !thawed;
      if (thawed) frozen_[f] = nullptr;
    }
    for (const auto& [block, needed] : is_needed) {
      if (needed) continue;
      if (cache_) cache_->remove(block);
      blocks_[block] = {};
    }
  }

  /// Edits that outgrow the cache's size, as load_state_dict() makes them, wait in host memory.
  View allocate_private(std::int64_t bytes) {
    private_bytes_ += bytes;
    if (on_cpu_ || private_bytes_ <= capacity_) return parts_.device.kernels->allocate(DType::byte, bytes);
    return parts_.job.backend->make_mapper(parts_.job.device, true)->allocate(bytes);
  }

  /// All ranks have made the same edits, so each stores its own part of them.
  void store_edits() {
    for (int b = 0; on_cpu_ && b < std::ssize(blocks_); ++b) {
      if (!blocks_[b].readable.defined() || !has_private_pages(blocks_[b].readable)) continue;
      // Where a page has no copy, both mappings show the same memory, and this changes nothing.
      blocks_[b].store(0, blocks_[b].readable);
      drop_private_pages(blocks_[b].readable);
      if (cache_) cache_->drop(b);
    }
    for_each_weight([&](SharedWeight& weight) {
      const View edited = weight.take_private();
      if (!edited.defined()) return;
      blocks_[weight.block()].store(weight.offset(), edited);
      if (!edited.offloaded) parts_.device.streams->note_use(edited.storage.data_ptr());
      if (cache_) cache_->drop(weight.block());
    });
    private_bytes_ = 0;
  }

  Parts parts_;
  const ParameterTable& table_;
  const Plan& plan_;
  Communicator& comm_;
  bool on_cpu_;
  SharedBlocks shared_;
  SharedBlocks local_{Team(), shared_};  ///< Shared with no other rank.
  std::optional<Communicator> replicas_;
  std::unique_ptr<Event> gathered_;
  View staging_;  ///< For the gathers across hosts, on the comm lane alone.
  std::optional<WeightCache> cache_;
  std::shared_ptr<WeightServices> services_ = std::make_shared<WeightServices>();

  std::vector<SharedBlock> blocks_;
  std::vector<int> block_of_;                           ///< For each bucket.
  std::vector<std::shared_ptr<SharedWeight>> trained_;  ///< For each parameter. Null for an empty one.
  std::vector<std::shared_ptr<SharedWeight>> frozen_;   ///< Null for one that has joined an optimizer.
  std::vector<at::Tensor> frozen_tensors_;
  std::vector<TensorSpec> sizes_;  ///< Of all weights.
  std::int64_t largest_block_ = 0;
  std::int64_t largest_bucket_ = 0;
  std::int64_t capacity_ = 0;
  std::int64_t private_bytes_ = 0;
  bool published_ = false;  ///< In this update.
};

}  // namespace

std::unique_ptr<ParameterStore> partitioned_parameters(const ParameterStore::Parts& parts) {
  return std::make_unique<PartitionedParameters>(parts);
}

}  // namespace shardline

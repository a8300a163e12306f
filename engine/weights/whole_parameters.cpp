#include "engine/weights/gathered_weight.h"
#include "engine/weights/parameter_store.h"

namespace shardline {
namespace {

Overlap possible_overlap(const ParameterStore::Parts& parts) {
  const bool can_choose = internals::sees_pointers() && parts.comm.team().size() > 1;
  return parts.options.overlap == Overlap::automatic && !can_choose ? Overlap::backward
                                                                    : parts.options.overlap;
}

class WholeParameters final : public ParameterStore, PendingGathers::Owner {
 public:
  explicit WholeParameters(const Parts& parts)
      : parts_(parts),
        table_(parts.table),
        plan_(table_.plan()),
        kernels_(*parts.device.kernels),
        comm_(parts.comm),
        overlap_(possible_overlap(parts)),
        gathers_(PendingGathers::make(*this)) {}

  ~WholeParameters() override {
    comm_.drain();
    gathers_->close();
  }

  /// Flattens a block at a time, so that the model is never held twice.
  void grow(InitialValues& initial, const KeepMaster& keep_master) override {
    const auto first = static_cast<int>(flat_.size());
    flat_.resize(table_.count());
    blocks_.resize(plan_.blocks().size());
    for (auto b = static_cast<int>(gathered_.size()); b < plan_.bucket_count(); ++b) {
      gathered_.push_back(comm_.make_event());
      const Bucket& layout = plan_.bucket(b);
      View& block = blocks_[layout.block];
      if (!block.defined()) block = kernels_.allocate(layout.dtype, plan_.blocks()[layout.block].size);
      fill_bucket(parts_, b, bucket(b), initial, keep_master);
      for (const Slice& slice : layout.slices) {
        const std::int64_t size = table_[slice.parameter].tensor.numel();
        if (slice.begin + slice.count < size) continue;
        // Binding a parameter frees its old memory before the next block is allocated.
        flat_[slice.parameter].view =
            block.part(plan_.slice(plan_.slices_of(slice.parameter).front()).offset, size);
        bind(slice.parameter);
      }
      if (kernels_.device().is_cpu() && b % 4 == 3) parts_.job.backend->trim_memory();
    }
    for (int p = first; p < table_.count(); ++p) {
      if (!plan_.slices_of(p).empty()) continue;
      flat_[p].view = kernels_.allocate(kernel_dtype(table_[p].dtype).value_or(DType::f32), 0);
      bind(p);
    }
  }

  [[nodiscard]] View shard(int b) const override { return table_.shard_of(b, bucket(b)); }

  void publish(int b) override {
    if (plan_.bucket(b).local) return;
    comm_.all_gather(b, bucket(b), *gathered_[b]);
    latest_ = gathered_[b].get();
  }

  void begin_update() override { pending_ = nullptr; }

  void end_update() override {
    for (const Flat& flat : flat_) flat.watcher->next_step();
  }

  void wait_for_all() override {
    // Whatever follows may read any parameter. The lane runs in order, so the last gather stands for all.
    Event* latest = std::exchange(latest_, nullptr);
    if (latest == nullptr) return;
    comm_.wait(*latest);
    // Until it is done, a use on another stream must still wait.
    if (pending_ != nullptr && latest->done()) pending_ = nullptr;
  }

  void wait_as_needed() override {
    if (overlap_ != Overlap::full && overlap_ != Overlap::automatic) return wait_for_all();
    pending_ = latest_;
    if (overlap_ == Overlap::full) return;
    reason_.clear();
    for (int p = 0; p < table_.count(); ++p) {
      set_hooked(p, true);
      const char* way = table_[p].local ? nullptr : flat_[p].watcher->way_around(table_[p].tensor);
      if (way == nullptr) continue;
      wait_for(p);
      if (reason_.empty()) reason_ = table_[p].name + " " + way;
    }
    all_hooked_ = true;
  }

  [[nodiscard]] std::string reason_to_wait() const override {
    const bool gave_up = overlap_ != possible_overlap(parts_);
    return gave_up ? "this process compiles code or captures graphs" : reason_;
  }
  void note_gradient(int p) override { flat_[p].watcher->note_gradient(); }

  [[nodiscard]] bool is_bound(int p) const override {
    const at::Tensor& tensor = table_[p].tensor;
    return flat_[p].view.count == 0 ||
           (tensor.const_data_ptr() == flat_[p].view.data && tensor.strides() == table_[p].strides);
  }

  void rebind(int p) override {
    // The former storage moves to a copy. That also frees new data that overlaps it, such as its transpose.
    if (const auto former = flat_[p].storage.lock()) {
      former->set_data_ptr_noswap(watched_memory(View::of(flat_[p].view.tensor().clone()), nullptr));
    }
    flat_[p].view.tensor().copy_(flattened(table_[p].tensor, table_[p].dim_order));
    bind(p);
  }

  void count(Memory& memory) const override {
    for (const View& block : blocks_) memory.parameters += block.held_bytes();
  }

 private:
  /// A parameter's place in a block, and the storage that the model's tensor was given for it.
  struct Flat {
    View view;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage{c10::intrusive_ptr<c10::StorageImpl>()};
    std::shared_ptr<GatheredWeight> watcher;
  };

  /// What follows reads buckets that their gathers may still be writing.
  void wait_for(int parameter) override {
    Event* latest = pending_;
    // A capture runs nothing and may not wait for other work, so torch synchronises the device before it.
    if (latest == nullptr || internals::is_capturing(kernels_.device())) return;
    if (parameter == PendingGathers::kAll) return comm_.wait(*latest);
    for (const SliceIndex at : plan_.slices_of(parameter)) comm_.wait(*gathered_[at.bucket]);
  }

  /// The hook costs the host a few microseconds for each operator. That matters only while the device keeps
  /// up with the host, and then the gathers end early in forward.
  void note_forward() override {
    if (overlap_ != Overlap::automatic) return;
    if (internals::is_capturing(kernels_.device())) return expect_unseen_code();
    if (Event* latest = pending_; !all_hooked_ || (latest != nullptr && !latest->done())) return;
    all_hooked_ = false;
    for (int p = 0; p < table_.count(); ++p) set_hooked(p, !flat_[p].watcher->was_read());
  }

  void watch_pointers_again() override {
    for (const Flat& flat : flat_) {
      if (auto storage = flat.storage.lock()) GatheredWeight::watch_again(c10::Storage(std::move(storage)));
    }
  }

  void expect_unseen_code() override {
    if (overlap_ != Overlap::automatic) return;
    overlap_ = Overlap::backward;
    wait_for(PendingGathers::kAll);
    for (int p = 0; p < std::ssize(flat_); ++p) set_hooked(p, false);
  }

  /// Leaves a parameter alone that has other memory by now, such as a newer engine's.
  void set_hooked(int p, bool hooked) const {
    const at::Tensor& tensor = table_[p].tensor;
    if (flat_[p].watcher && watcher_of(tensor) == flat_[p].watcher.get()) set_watched(tensor, hooked);
  }

  [[nodiscard]] View bucket(int b) const {
    const Bucket& layout = plan_.bucket(b);
    return blocks_[layout.block].part(layout.offset, layout.size);
  }

  void bind(int p) {
    const Parameter& parameter = table_[p];
    // The address stays, so one that was taken before still reaches the weight.
    if (!flat_[p].watcher) flat_[p].watcher = std::make_shared<GatheredWeight>(gathers_, p);
    c10::Storage storage = watched_storage(flat_[p].view, flat_[p].watcher);
    flat_[p].storage = storage.getWeakStorageImpl();
    set_data(parameter.tensor,
             tensor_over(std::move(storage), parameter.dtype, parameter.sizes, parameter.strides));
    // With Overlap::full the key stays, since views inherit it only when they are made, and Dynamo compiles
    // again if it changes.
    set_watched(parameter.tensor, overlap_ == Overlap::full || overlap_ == Overlap::automatic);
  }

  Parts parts_;
  const ParameterTable& table_;
  const Plan& plan_;
  Kernels& kernels_;
  Communicator& comm_;
  std::vector<View> blocks_;
  std::vector<Flat> flat_;
  std::vector<std::unique_ptr<Event>> gathered_;
  Event* latest_ = nullptr;
  std::atomic<Event*> pending_ = nullptr;  ///< The same once the step has ended, for any thread.
  std::atomic<Overlap> overlap_;
  std::atomic<bool> all_hooked_ = false;
  std::string reason_;
  std::shared_ptr<PendingGathers> gathers_;
};

}  // namespace

std::unique_ptr<ParameterStore> whole_parameters(const ParameterStore::Parts& parts) {
  return std::make_unique<WholeParameters>(parts);
}

}  // namespace shardline

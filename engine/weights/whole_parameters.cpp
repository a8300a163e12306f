#include "engine/dispatch/dispatch.h"
#include "engine/util/process_mark.h"
#include "engine/weights/parameter_store.h"

namespace shardline {
namespace {

/// Reports uses of parameters while it is armed. It outlives the engine, as the parameters do.
struct UseSignal {
  std::atomic<bool> armed = false;
  ProcessMark process;
  std::mutex mutex;
  std::function<void(int parameter)> on_use;
};

class UseWatcher final : public Watcher {
 public:
  UseWatcher(std::shared_ptr<UseSignal> signal, int parameter)
      : signal_(std::move(signal)), parameter_(parameter) {}

  [[nodiscard]] bool sees_views() const override { return false; }

  std::shared_ptr<void> before_use(const Use& /*use*/) override {
    before_pointer();
    return nullptr;
  }

  void before_pointer() override {
    if (!signal_->armed || signal_->process.inherited()) return;
    const std::scoped_lock lock(signal_->mutex);
    if (signal_->on_use) signal_->on_use(parameter_);
  }

 private:
  std::shared_ptr<UseSignal> signal_;
  int parameter_;
};

class WholeParameters final : public ParameterStore {
 public:
  explicit WholeParameters(const Parts& parts)
      : parts_(parts),
        table_(parts.table),
        plan_(table_.plan()),
        kernels_(*parts.device.kernels),
        comm_(parts.comm) {
    signal_->on_use = [this](int parameter) {
      // The operator reads a bucket that its gather may still be writing. Every use waits, not only
      // the first, since they may be on different streams.
      for (const SliceIndex at : plan_.slices_of(parameter)) comm_.wait(*gathered_[at.bucket]);
    };
  }

  ~WholeParameters() override {
    comm_.drain();
    signal_->armed = false;
    const std::scoped_lock lock(signal_->mutex);
    signal_->on_use = nullptr;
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
      broadcast_bucket(parts_, b, bucket(b), initial, keep_master);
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

  void wait_for_all() override {
    if (latest_ == nullptr) return;
    // Whatever follows may read any parameter. The lane runs in order, so the last gather stands for all.
    comm_.wait(*latest_);
    latest_ = nullptr;
    signal_->armed = false;
  }

  void wait_at_use() override { signal_->armed = latest_ != nullptr; }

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
  };

  [[nodiscard]] View bucket(int b) const {
    const Bucket& layout = plan_.bucket(b);
    return blocks_[layout.block].part(layout.offset, layout.size);
  }

  void bind(int p) {
    const Parameter& parameter = table_[p];
    c10::Storage storage = watched_storage(flat_[p].view, std::make_shared<UseWatcher>(signal_, p));
    flat_[p].storage = storage.getWeakStorageImpl();
    set_data(parameter.tensor,
             tensor_over(std::move(storage), parameter.dtype, parameter.sizes, parameter.strides));
    // The key stays, since views inherit it only when they are made, and Dynamo compiles again if it changes.
    set_watched(parameter.tensor, parts_.options.overlap == Overlap::full);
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
  std::shared_ptr<UseSignal> signal_ = std::make_shared<UseSignal>();
};

}  // namespace

std::unique_ptr<ParameterStore> whole_parameters(const ParameterStore::Parts& parts) {
  return std::make_unique<WholeParameters>(parts);
}

}  // namespace shardline

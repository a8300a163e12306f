#include <deque>
#include <list>

#include "engine/backward/gradient_store.h"

namespace shardline {
namespace {

class WholeGradients final : public GradientStore {
 public:
  WholeGradients(const ParameterTable& table, Kernels& kernels, Communicator& comm, Offloader& offloader)
      : GradientStore(table, kernels, comm, offloader) {}

  void grow() override {
    GradientStore::grow();
    buffers_.resize(table().plan().bucket_count());
  }

  [[nodiscard]] bool reduces(bool last) const override { return last; }

  void count(Memory& memory) const override {
    GradientStore::count(memory);
    for (const Buffer& buffer : buffers_) memory.gradients += buffer.memory.held_bytes();
  }

 private:
  Buffer& acquire(int bucket) override {
    Buffer& buffer = buffers_[bucket];
    if (!buffer.memory.defined()) buffer = make_buffer(table().plan().bucket(bucket).bytes());
    return buffer;
  }

  void release(Buffer& /*buffer*/) override {}

  View make_shard(int bucket, const View& whole) override {
    const bool in_place =
        kernels::wide_of(whole.dtype) == whole.dtype && !table().plan().bucket(bucket).local;
    return in_place ? table().shard_of(bucket, whole) : GradientStore::make_shard(bucket, whole);
  }

  std::deque<Buffer> buffers_;
};

class PooledGradients final : public GradientStore {
 public:
  PooledGradients(const ParameterTable& table, Kernels& kernels, Communicator& comm, Offloader& offloader)
      : GradientStore(table, kernels, comm, offloader) {}

  void grow() override {
    GradientStore::grow();
    fit_trained_buckets();
    for (Buffer& buffer : pool_) {
      if (buffer.memory.count >= bytes_) continue;
      const View smaller = std::exchange(buffer.memory, make_buffer(bytes_).memory);
      buffer.memory.part(0, smaller.count).tensor().copy_(smaller.tensor());  // it may be open
    }
  }

  [[nodiscard]] bool reduces(bool /*last*/) const override { return true; }

  void trim() override {
    const std::size_t needed = std::max(usual_, std::exchange(most_open_, 0));
    // The allocator would hand the memory out at once, so only a finished buffer may go.
    while (pool_.size() > needed && !free_.empty() && free_.front()->released->done()) {
      pool_.remove_if([&](const Buffer& buffer) { return &buffer == free_.front(); });
      free_.pop_front();
    }
  }

  void count(Memory& memory) const override {
    GradientStore::count(memory);
    for (const Buffer& buffer : pool_) memory.scratch += buffer.memory.held_bytes();
  }

 private:
  /// An adapter's optimizer often holds the frozen base too, whose buckets are far larger.
  void fit_trained_buckets() {
    std::size_t trained = 0;
    seen_.resize(table().plan().bucket_count());
    for (int b = 0; b < table().plan().bucket_count(); ++b) {
      if (!table().trainable(b)) continue;
      ++trained;
      seen_[b] = true;
      bytes_ = std::max(bytes_, table().plan().bucket(b).bytes());
    }
    usual_ = std::max(usual_, std::min<std::size_t>(kPoolBuckets, trained));
  }

  Buffer& acquire(int bucket) override {
    const std::int64_t bytes = table().plan().bucket(bucket).bytes();
    if (!seen_[bucket]) fit_trained_buckets();  // it may have been thawed
    seen_[bucket] = true;
    bytes_ = std::max(bytes_, bytes);
    most_open_ = std::max(most_open_, pool_.size() - free_.size() + 1);
    // Compute may wait for a reduce that was launched, but never for a bucket that only compute
    // can complete. So the pool grows while all of its buffers are open.
    // One that has been outgrown stays the oldest, which trim() frees.
    const auto oldest =
        std::ranges::find_if(free_, [&](const Buffer* each) { return each->memory.count >= bytes_; });
    if (pool_.size() < usual_ || oldest == free_.end()) return pool_.emplace_back(make_buffer(bytes_));
    Buffer& buffer = **oldest;
    free_.erase(oldest);
    return buffer;
  }

  void release(Buffer& buffer) override { free_.push_back(&buffer); }

  std::vector<bool> seen_;  ///< The buckets that `usual_` and `bytes_` have room for.
  std::size_t usual_ = 0;
  std::int64_t bytes_ = 0;
  std::list<Buffer> pool_;
  std::deque<Buffer*> free_;
  std::size_t most_open_ = 0;
};

}  // namespace

std::unique_ptr<GradientStore> whole_gradients(const ParameterTable& table, Kernels& kernels,
                                               Communicator& comm, Offloader& offloader) {
  return std::make_unique<WholeGradients>(table, kernels, comm, offloader);
}

std::unique_ptr<GradientStore> pooled_gradients(const ParameterTable& table, Kernels& kernels,
                                                Communicator& comm, Offloader& offloader) {
  return std::make_unique<PooledGradients>(table, kernels, comm, offloader);
}

}  // namespace shardline

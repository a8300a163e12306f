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
    usual_ = std::min(kPoolBuckets, table().plan().bucket_count());
    bytes_ = table().plan().largest_bucket_bytes();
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
  Buffer& acquire(int /*bucket*/) override {
    most_open_ = std::max(most_open_, pool_.size() - free_.size() + 1);
    // Compute may wait for a reduce that was launched, but never for a bucket that only compute
    // can complete. So the pool grows while all of its buffers are open.
    if (pool_.size() < usual_ || free_.empty()) return pool_.emplace_back(make_buffer(bytes_));
    Buffer& oldest = *free_.front();
    free_.pop_front();
    return oldest;
  }

  void release(Buffer& buffer) override { free_.push_back(&buffer); }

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

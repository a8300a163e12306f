#include <deque>
#include <list>

#include "engine/shard/gradient_store.h"

namespace shardline {
namespace {

/// Stage 1 keeps every bucket whole, so micro-batches can add up without traffic.
class WholeGradients final : public GradientStore {
 public:
  WholeGradients(const Plan& plan, Communicator& comm)
      : GradientStore(plan, comm), buffers_(plan.bucket_count()) {}

  [[nodiscard]] bool reduces(bool last) const override { return last; }

  void count(Memory& memory) const override {
    GradientStore::count(memory);
    for (const Buffer& buffer : buffers_) memory.gradients += buffer.memory.held_bytes();
  }

 private:
  Buffer& acquire(int bucket) override {
    Buffer& buffer = buffers_[bucket];
    if (!buffer.memory.defined()) {
      buffer = {comm().kernels().allocate(DType::byte, plan().bucket(bucket).bytes()), comm().make_event()};
    }
    return buffer;
  }

  void release(Buffer& /*buffer*/) override {}

  View make_shard(const View& whole) override {
    const bool wide = kernels::wide_of(whole.dtype) == whole.dtype;
    return wide ? whole.shard(comm().job().team.rank(), plan().ranks()) : GradientStore::make_shard(whole);
  }

  std::vector<Buffer> buffers_;
};

/// Stage 2 keeps only its shards, and passes whole gradients through a small pool.
class PooledGradients final : public GradientStore {
 public:
  PooledGradients(const Plan& plan, Communicator& comm)
      : GradientStore(plan, comm),
        usual_(std::min(kPoolBuckets, plan.bucket_count())),
        bytes_(plan.largest_bucket_bytes()) {}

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
    if (pool_.size() < usual_ || free_.empty()) {
      return pool_.emplace_back(Buffer{comm().kernels().allocate(DType::byte, bytes_), comm().make_event()});
    }
    Buffer& oldest = *free_.front();
    free_.pop_front();
    return oldest;
  }

  void release(Buffer& buffer) override { free_.push_back(&buffer); }

  std::size_t usual_;
  std::int64_t bytes_;
  std::list<Buffer> pool_;
  std::deque<Buffer*> free_;
  std::size_t most_open_ = 0;
};

}  // namespace

std::unique_ptr<GradientStore> GradientStore::for_stage(int stage, const Plan& plan, Communicator& comm) {
  if (stage == 1) return std::make_unique<WholeGradients>(plan, comm);
  return std::make_unique<PooledGradients>(plan, comm);
}

}  // namespace shardline

#include "engine/backend/gradient_recycler.h"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <mutex>
#include <set>

#include "engine/internals/torch_internals.h"

namespace shardline {
namespace {

constexpr std::size_t kSmallestRecycled = 512 << 10;
/// Only pages that were written take memory, and they stay taken, so this also bounds the cost.
constexpr std::size_t kSlotBytes = 32 << 20;

/// Stands in front of LibTorch's CPU allocator. It is never destroyed, since tensors point to it.
class Recycler final : public c10::Allocator {
 public:
  static Recycler& instance() {
    static Recycler& recycler = *new Recycler;
    return recycler;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes >= kSmallestRecycled && bytes <= kSlotBytes && internals::current_graph() >= 0) {
      const std::scoped_lock lock(mutex_);
      for (Slot& slot : slots_) {
        if (slot.memory != MAP_FAILED && sizes_.contains(bytes) && !slot.lent.exchange(true)) {
          return {slot.memory, slot.memory, &release, c10::kCPU};
        }
      }
    }
    return usual_->allocate(bytes);
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void add(const std::vector<std::int64_t>& sizes) {
    const std::scoped_lock lock(mutex_);
    sizes_.insert(sizes.begin(), sizes.end());
  }

  void remove(const std::vector<std::int64_t>& sizes) {
    const std::scoped_lock lock(mutex_);
    for (const std::int64_t size : sizes) sizes_.erase(sizes_.find(size));
    for (const Slot& slot : slots_) {
      if (slot.memory != MAP_FAILED && !slot.lent) ::madvise(slot.memory, kSlotBytes, MADV_DONTNEED);
    }
  }

 private:
  struct Slot {
    void* memory = ::mmap(nullptr, kSlotBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    std::atomic<bool> lent = false;
  };

  Recycler() {
    // An allocator that the program chose itself stays.
    if (c10::GetCPUAllocator() == usual_) c10::SetCPUAllocator(this);
  }

  static void release(void* memory) {
    for (Slot& slot : instance().slots_) {
      if (slot.memory == memory) return slot.lent.store(false);
    }
    instance().usual_->raw_deallocate(memory);
  }

  c10::Allocator* usual_ = c10::GetDefaultCPUAllocator();
  std::array<Slot, 2> slots_;
  std::mutex mutex_;
  std::multiset<std::size_t> sizes_;
};

}  // namespace

std::shared_ptr<void> recycle_cpu_gradients(std::vector<std::int64_t> sizes) {
  Recycler::instance().add(sizes);
  return {&Recycler::instance(), [sizes = std::move(sizes)](Recycler* recycler) { recycler->remove(sizes); }};
}

}  // namespace shardline

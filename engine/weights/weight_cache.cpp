#include "engine/weights/weight_cache.h"

namespace shardline {

void WeightCache::add(const View& block, int bucket, std::vector<kernels::Interval> runs) {
  blocks_.push_back({block, bucket, std::move(runs)});
  all_bytes_ += block.count;
}

std::shared_ptr<const WeightCache::Entry> WeightCache::acquire(int block) {
  if (paused_ || !blocks_[block].shared.defined() || copier_.mapper()->capturing()) return nullptr;
  const bool moved_on = order_.use(block);
  if (!entries_.contains(block) && !fetch(block, 0)) return nullptr;
  std::shared_ptr<const Entry> entry = entries_.at(block);
  if (moved_on) prefetch();
  hand_to_compute(*entry);
  return entry;
}

void WeightCache::hand_to_compute(const Entry& entry) {
  // Every use waits, not only the first, since they may be on different streams.
  comm_.wait(*entry.fetched);
  device_.streams->note_use(entry.memory.storage.data_ptr());
}

bool WeightCache::fetch(int block, std::size_t distance) {
  const View& shared = blocks_[block].shared;
  std::vector<std::pair<std::size_t, int>> evictable;  // by the distance to their next use
  std::int64_t room = capacity_ - used_;
  for (const auto& [other, entry] : entries_) {
    if (entry.use_count() > 1 || order_.distance(other) < distance) continue;
    evictable.emplace_back(order_.distance(other), other);
    room += entry->memory.count;
  }
  if (room < shared.count) return false;
  std::ranges::sort(evictable);
  for (; used_ + shared.count > capacity_; evictable.pop_back()) drop(evictable.back().second);

  auto entry = std::make_shared<Entry>();
  try {
    *entry = {device_.kernels->allocate(DType::byte, shared.count), comm_.make_event()};
  } catch (const c10::OutOfMemoryError&) {
    return false;  // the block can still be read where it is
  }
  // The allocator may have handed out memory that compute still uses. Compute also comes after the last
  // update.
  copier_.order(Lane::upload, Lane::compute);
  copier_.copy(SpanKind::upload, blocks_[block].bucket, entry->memory, shared, blocks_[block].runs);
  entry->fetched->record(Lane::upload);
  entries_[block] = std::move(entry);
  used_ += shared.count;
  return true;
}

void WeightCache::prefetch() {
  constexpr std::size_t kFurthest = 64;
  const std::span<const int> ahead = order_.ahead();
  for (std::size_t distance = 0; prefetches_ && distance < std::min(ahead.size(), kFurthest); ++distance) {
    const int block = ahead[distance];
    const View& shared = blocks_[block].shared;
    if (entries_.contains(block) || !shared.defined() || shared.count > capacity_) continue;
    if (!fetch(block, distance)) return;
  }
}

void WeightCache::drop(int block) {
  const auto dropped = entries_.extract(block);
  if (!dropped) return;
  // The allocator gives the memory to compute at once, and a block that was never used may still be arriving.
  hand_to_compute(*dropped.mapped());
  used_ -= dropped.mapped()->memory.count;
}

void WeightCache::remove(int block) {
  drop(block);
  all_bytes_ -= std::exchange(blocks_[block].shared, {}).count;
}

void WeightCache::pause() {
  paused_ = true;
  // A fetch reads shards that the update overwrites.
  for (const auto& [block, entry] : entries_) comm_.wait(*entry->fetched);
}

void WeightCache::resume(bool after_step) {
  paused_ = false;
  if (!after_step) return;
  order_.next_step();
  prefetch();
}

}  // namespace shardline

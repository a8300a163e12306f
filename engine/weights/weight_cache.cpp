#include "engine/weights/weight_cache.h"

namespace shardline {

void WeightCache::add(const View& block, int bucket, std::vector<kernels::Interval> runs) {
  blocks_.push_back({block, bucket, std::move(runs), comm_.make_event()});
  all_bytes_ += block.count;
}

std::shared_ptr<const View> WeightCache::acquire(int block, kernels::Interval bytes) {
  if (paused_ || !blocks_[block].shared.defined() || copier_.mapper()->capturing()) return nullptr;
  const bool moved_on = order_.use(block);
  Weight& weight = blocks_[block].weights.try_emplace(bytes.begin, bytes.end).first->second;
  if (const std::int64_t pause = order_.steps() - std::exchange(weight.last_step, order_.steps()); pause > 0)
    weight.steps_in_a_row = pause == 1 ? weight.steps_in_a_row + 1 : 1;
  if (!entries_.contains(block) && !admit(block, 0)) return nullptr;
  std::shared_ptr<const View> entry = entries_.at(block);
  if (!weight.cached) fetch(block);
  if (moved_on) prefetch();
  hand_to_compute(block, *entry);
  return entry;
}

bool WeightCache::is_expected(const Weight& weight) const {
  constexpr std::int64_t kHabit = 8;
  const std::int64_t step = order_.steps();
  return weight.last_step == step ||
         (weight.last_step == step - 1 && weight.steps_in_a_row >= std::min(step, kHabit));
}

void WeightCache::hand_to_compute(int block, const View& entry) {
  // Every use waits, not only the first, since they may be on different streams.
  comm_.wait(*blocks_[block].fetched);
  device_.streams->note_use(entry.storage.data_ptr());
}

bool WeightCache::admit(int block, std::size_t distance) {
  const std::int64_t bytes = blocks_[block].shared.count;
  std::vector<std::pair<std::size_t, int>> evictable;  // by the distance to their next use
  std::int64_t room = capacity_ - used_;
  for (const auto& [other, entry] : entries_) {
    if (entry.use_count() > 1 || order_.distance(other) < distance) continue;
    evictable.emplace_back(order_.distance(other), other);
    room += entry->count;
  }
  if (room < bytes) return false;
  std::ranges::sort(evictable);
  for (; used_ + bytes > capacity_; evictable.pop_back()) drop(evictable.back().second);
  try {
    entries_.emplace(block, std::make_shared<View>(device_.kernels->allocate(DType::byte, bytes)));
  } catch (const c10::OutOfMemoryError&) {
    return false;  // the block can still be read where it is
  }
  used_ += bytes;
  // The allocator may have handed out memory that compute still uses. Compute also comes after the last
  // update.
  copier_.order(Lane::upload, Lane::compute);
  return true;
}

void WeightCache::fetch(int b) {
  constexpr std::int64_t kMostPadding = 1024;
  Block& block = blocks_[b];
  std::vector<kernels::Interval> wanted;
  bool adjoins = false;
  for (auto& [begin, weight] : block.weights) {
    const bool wants = !weight.cached && is_expected(weight);
    const bool follows = std::exchange(adjoins, wants);
    if (!wants) continue;
    if (!follows || begin - wanted.back().end >= kMostPadding) wanted.push_back({begin, begin});
    wanted.back().end = weight.end;
    weight.cached = true;
  }
  std::vector<kernels::Interval> runs;
  for (const kernels::Interval& owned : block.runs) {
    for (const auto& [begin, end] : wanted) {
      const kernels::Interval both{std::max(begin, owned.begin), std::min(end, owned.end)};
      if (both.begin < both.end) runs.push_back(both);
    }
  }
  copier_.copy(SpanKind::upload, block.bucket, *entries_.at(b), block.shared, std::move(runs));
  block.fetched->record(Lane::upload);
}

void WeightCache::prefetch() {
  constexpr std::size_t kFurthest = 64;
  const std::span<const int> ahead = order_.ahead();
  for (std::size_t distance = 0; prefetches_ && distance < std::min(ahead.size(), kFurthest); ++distance) {
    const int b = ahead[distance];
    const Block& block = blocks_[b];
    if (entries_.contains(b) || !block.shared.defined() || block.shared.count > capacity_ ||
        std::ranges::none_of(block.weights, [&](const auto& each) { return is_expected(each.second); }))
      continue;
    if (!admit(b, distance)) return;
    fetch(b);
  }
}

void WeightCache::drop(int block) {
  const auto dropped = entries_.extract(block);
  if (!dropped) return;
  // The allocator gives the memory to compute at once, and a block that was never used may still be arriving.
  hand_to_compute(block, *dropped.mapped());
  used_ -= dropped.mapped()->count;
  for (auto& [begin, weight] : blocks_[block].weights) weight.cached = false;
}

void WeightCache::remove(int block) {
  drop(block);
  all_bytes_ -= std::exchange(blocks_[block].shared, {}).count;
}

void WeightCache::pause() {
  paused_ = true;
  // A fetch reads shards that the update overwrites.
  for (const auto& [block, entry] : entries_) comm_.wait(*blocks_[block].fetched);
}

void WeightCache::resume(bool after_step) {
  paused_ = false;
  if (!after_step) return;
  order_.next_step();
  prefetch();
}

}  // namespace shardline

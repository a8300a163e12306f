#include "engine/plan/plan.h"

#include <algorithm>
#include <map>

namespace shardline {
namespace {

using kernels::size_of;

std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

/// A 32nd of the model keeps the pool near a tenth of it. Below the floor, latency outweighs
/// bytes; above the ceiling, links are already saturated. Each hop of a ring carries one rank's shard,
/// so on many ranks both limits apply to the shard.
std::int64_t default_bucket_bytes(std::span<const TensorSpec> tensors, std::int64_t ranks) {
  std::int64_t bytes = 0;
  for (const TensorSpec& tensor : tensors) bytes += tensor.bytes();
  const auto floor = std::clamp<std::int64_t>(ranks * (64 << 10), 1 << 20, 128 << 20);
  const auto ceiling = std::clamp<std::int64_t>(ranks * (512 << 10), 128 << 20, 1 << 30);
  return std::clamp(bytes / 32, floor, ceiling);
}

}  // namespace

Plan::Plan(std::span<const TensorSpec> tensors, int ranks, std::int64_t bucket_bytes, ShardFormat format)
    : ranks_(ranks), format_(format), chooses_size_(bucket_bytes <= 0), bucket_bytes_(bucket_bytes) {
  add(tensors);
}

void Plan::add(std::span<const TensorSpec> tensors) {
  if (chooses_size_) bucket_bytes_ = std::max(bucket_bytes_, default_bucket_bytes(tensors, ranks_));
  const std::int64_t unit = granule() * ranks_;
  const int first_bucket = bucket_count();
  // Frozen tensors get buckets of their own, which then cost no state and no traffic. So does each
  // optimizer, since a bucket's state is of one kind.
  std::map<std::tuple<DType, bool, int, bool>, int> filling;
  for (const TensorSpec& tensor : tensors) {
    const auto& [count, dtype, frozen, optimizer, local, layer] = tensor;
    const std::tuple kind(dtype, frozen, optimizer, local);
    const auto p = static_cast<int>(slices_of_.size());
    slices_of_.emplace_back();
    if (count == 0) continue;
    const std::int64_t target = std::max(unit, bucket_bytes_ / size_of(dtype));
    if (count > target + target / 2) {
      const std::int64_t pieces = (count + target - 1) / target;
      const std::int64_t piece = round_up((count + pieces - 1) / pieces, unit);
      for (std::int64_t begin = 0; begin < count; begin += piece) {
        append(start_bucket(tensor, begin == 0), p, begin, std::min(piece, count - begin));
      }
      filling.erase(kind);
      continue;
    }
    // A tensor joins the open bucket if that brings the bucket nearer to its target. The first
    // bucket is small: backward fills it last, so nothing is left to hide its reduce behind.
    auto open = filling.find(kind);
    if (open != filling.end()) {
      const std::int64_t size = buckets_[open->second].size;
      const std::int64_t aim = open->second == 0 ? target / 4 : target;
      if (size + count / 2 >= aim || size + count > aim + aim / 2) open = filling.end();
    }
    if (open == filling.end()) {
      open = filling.insert_or_assign(kind, start_bucket(tensor, true)).first;
    }
    append(open->second, p, 0, count);
  }
  for (int b = first_bucket; b < bucket_count(); ++b) {
    pad(b, unit);
    Block& block = blocks_[buckets_[b].block];
    buckets_[b].offset = block.size;
    block.size += buckets_[b].size;
  }
}

int Plan::start_bucket(const TensorSpec& tensor, bool new_block) {
  if (new_block) blocks_.push_back({tensor.dtype});
  buckets_.push_back({.dtype = tensor.dtype,
                      .block = static_cast<int>(blocks_.size()) - 1,
                      .offset = 0,
                      .local = tensor.local});
  return bucket_count() - 1;
}

void Plan::append(int bucket, int parameter, std::int64_t begin, std::int64_t count) {
  // GEMMs want their operands on a cache line; a small tensor is not worth that much padding.
  pad(bucket, count >= 16384 ? 64 : granule());
  Bucket& b = buckets_[bucket];
  slices_of_[parameter].push_back({bucket, static_cast<int>(b.slices.size())});
  b.slices.push_back({parameter, begin, count, b.size, count});
  b.size += count;
}

void Plan::pad(int bucket, std::int64_t multiple) {
  Bucket& b = buckets_[bucket];
  b.size = round_up(b.size, multiple);
  if (!b.slices.empty()) b.slices.back().padded = b.size - b.slices.back().offset;
}

std::int64_t Plan::largest_bucket_bytes() const {
  std::int64_t largest = 0;
  for (const Bucket& bucket : buckets_) largest = std::max(largest, bucket.bytes());
  return largest;
}

ShardBytes Plan::shard_bytes(int bucket) const {
  const DType dtype = buckets_[bucket].dtype;
  const std::int64_t count = shard_size(bucket);
  return {count * size_of(dtype), count * kernels::residual_size_of(dtype, format_.small_state),
          count * size_of(format_.gradient_dtype(dtype)),
          kernels::moment_bytes(dtype, count, format_.small_state)};
}

std::vector<Slice> Plan::owned(int bucket, int rank) const {
  const std::int64_t low = shard_begin(bucket, rank);
  const std::int64_t high = low + shard_size(bucket);
  std::vector<Slice> owned;
  for (const Slice& slice : buckets_[bucket].slices) {
    const std::int64_t from = std::max(low, slice.offset);
    const std::int64_t to = std::min(high, slice.offset + slice.padded);
    if (from >= to) continue;
    const std::int64_t skipped = std::min(from - slice.offset, slice.count);
    owned.push_back({slice.parameter, slice.begin + skipped, std::min(slice.count - skipped, to - from),
                     from - low, to - from});
  }
  return owned;
}

}  // namespace shardline

// Who owns which element. Plain data: no tensors.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/plan/options.h"
#include "engine/plan/stage.h"
#include "shardline/memory.h"

namespace shardline {

struct TensorSpec {
  std::int64_t count;
  DType dtype;
  bool frozen = false;
  int optimizer = 0;
  bool local = false;
  std::size_t layer = 0;  ///< See layer_of().

  [[nodiscard]] std::int64_t bytes() const { return count * kernels::size_of(dtype); }
};

/// A number that the tensors of one layer share, as those under "model.layers.7" do. Zero outside of layers.
std::size_t layer_of(std::string_view name);

/// A run of one parameter's elements, in a bucket or in a shard.
struct Slice {
  int parameter;
  std::int64_t begin;  ///< In the parameter.
  std::int64_t count;
  std::int64_t offset;  ///< In the bucket or shard.
  std::int64_t padded;  ///< `count` with the padding that follows it.
};

/// The unit of communication. Every rank owns an equal shard of it, or all of a local one.
struct Bucket {
  DType dtype;
  int block;
  std::int64_t offset;  ///< In the block.
  std::int64_t size = 0;
  std::vector<Slice> slices{};
  bool local = false;  ///< Each rank has its own, which never travels.

  [[nodiscard]] std::int64_t bytes() const { return size * kernels::size_of(dtype); }
};

/// One allocation: a bucket of whole parameters, or all buckets of one large parameter.
struct Block {
  DType dtype;
  std::int64_t size = 0;
};

struct SliceIndex {
  int bucket;
  int slice;
};

/// Whole gradient buckets that stage 2 keeps: one filling, one in flight, and one to spare.
constexpr int kPoolBuckets = 3;
/// On more ranks, NCCL sums 16-bit gradients in fp32, in a copy of the bucket.
constexpr int kMostNarrowRanks = 64;

/// What a shard keeps beside its weights, and how wide.
struct ShardFormat {
  bool small_state = false;
  bool narrow_gradients = false;

  /// From Options or EstimateOptions.
  static ShardFormat of(const auto& options) {
    return {options.state_bits == 8, options.gradient_bits == 16};
  }

  [[nodiscard]] DType gradient_dtype(DType weights) const {
    return narrow_gradients ? DType::bf16 : kernels::wide_of(weights);
  }
};

/// The bytes that belong to one rank's shard of a bucket.
struct ShardBytes {
  std::int64_t weights, residuals, gradients, moment;
};

class Plan {
 public:
  /// Buckets follow the order of `tensors`. A `bucket_bytes` of zero chooses a size.
  Plan(std::span<const TensorSpec> tensors, int ranks, std::int64_t bucket_bytes, ShardFormat format = {});

  /// Gives more tensors new buckets. The earlier buckets stay as they are.
  void add(std::span<const TensorSpec> tensors);

  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] const ShardFormat& format() const { return format_; }
  [[nodiscard]] std::int64_t bucket_bytes() const { return bucket_bytes_; }
  [[nodiscard]] std::int64_t largest_bucket_bytes() const;
  [[nodiscard]] int bucket_count() const { return static_cast<int>(buckets_.size()); }
  [[nodiscard]] const Bucket& bucket(int index) const { return buckets_[index]; }
  [[nodiscard]] const std::vector<Bucket>& buckets() const { return buckets_; }
  [[nodiscard]] const std::vector<Block>& blocks() const { return blocks_; }
  [[nodiscard]] std::int64_t shard_size(int bucket) const {
    return buckets_[bucket].size / (buckets_[bucket].local ? 1 : ranks_);
  }
  [[nodiscard]] ShardBytes shard_bytes(int bucket) const;
  /// Where `rank`'s shard begins in the bucket.
  [[nodiscard]] std::int64_t shard_begin(int bucket, int rank) const {
    return buckets_[bucket].local ? 0 : shard_size(bucket) * rank;
  }

  /// In ascending order; none for an empty parameter.
  [[nodiscard]] const std::vector<SliceIndex>& slices_of(int parameter) const {
    return slices_of_[parameter];
  }
  [[nodiscard]] const Slice& slice(SliceIndex at) const { return buckets_[at.bucket].slices[at.slice]; }

  /// The slices that tile `rank`'s shard of `bucket`. One that is all padding has a count of zero.
  [[nodiscard]] std::vector<Slice> owned(int bucket, int rank) const;

 private:
  int start_bucket(const TensorSpec& tensor, bool new_block);
  void append(int bucket, int parameter, std::int64_t begin, std::int64_t count);
  void pad(int bucket, std::int64_t multiple);

  /// Parameters and shards begin at multiples of it. A block of small state then lies in one of each.
  [[nodiscard]] std::int64_t granule() const {
    return format_.small_state ? kernels::kBlock : kernels::kPack;
  }

  int ranks_;
  ShardFormat format_;
  bool chooses_size_;
  std::int64_t bucket_bytes_;
  std::vector<Bucket> buckets_;
  std::vector<Block> blocks_;
  std::vector<std::vector<SliceIndex>> slices_of_;
};

/// Device buffers through which offloaded shards pass: one in use, and one on its way.
constexpr int kStagingBuffers = 2;
/// Each shard in such a buffer begins at a multiple of this.
constexpr std::int64_t kStagingAlignment = 256;
/// What one of them needs for a bucket: all that its update takes from host memory.
std::int64_t staging_bytes(const Plan& plan, int bucket, Sharding offloaded);

/// A frozen tensor as it is held: its bytes, if `format` packs it.
TensorSpec frozen_spec(std::int64_t count, DType dtype, Quantize format);

/// Room for the largest weight or layer, and for three buckets that are fetched ahead of their use.
std::int64_t default_cache_bytes(std::int64_t largest_unit_bytes, std::int64_t bucket_bytes);
/// What the cache must hold at once: a weight, or a layer, so that its recomputation and its backward share a
/// fetch. A layer of more than a quarter of the model is not worth that.
std::int64_t largest_unit_bytes(std::span<const TensorSpec> tensors);

/// What a rank holds with every bucket live, and Adam's two `moments` or another number. `plan` has the
/// trained tensors, and `frozen` the others. Stage 0 is unsharded training.
Memory estimate(const Plan& plan, const Plan& frozen, std::int64_t largest_unit_bytes,
                const EstimateOptions& options, double moments = 2);

EstimateOptions estimate_options(const Options& options, int ranks, int ranks_per_host);

/// What a rank sends in a step of one backward.
std::int64_t traffic_bytes(const Plan& plan);

}  // namespace shardline

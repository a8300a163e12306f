#pragma once

#include "engine/shard/offloader.h"

namespace shardline {

/// Holds gradients: whole ones in open buckets, this rank's shard of their sum over ranks, and each
/// parameter's norms. Its two subclasses differ in the memory that they give an open bucket.
class GradientStore {
 public:
  virtual ~GradientStore() = default;

  /// Takes in the buckets that the plan has gained. All lanes must be idle.
  virtual void grow();
  /// Whether a backward with this hint reduces its buckets as they fill.
  [[nodiscard]] virtual bool reduces(bool last) const = 0;

  /// Where a slice's gradient goes, with its padding.
  struct Target {
    View view;
    bool add;  ///< It holds a gradient already.
  };
  /// Opens the bucket if need be. The caller must write all of the target.
  Target claim(SliceIndex at);
  /// Sends the bucket, with zeros where it has no gradient, and closes it.
  void reduce(int bucket);
  /// Whether the bucket holds gradients that were not sent.
  [[nodiscard]] bool is_open(int bucket) const { return buckets_[bucket].whole != nullptr; }

  /// The sum over ranks, for compute to read or write. The bucket must not be open.
  const View& shard(int bucket);
  View piece(const OwnedSlice& slice) { return shard(slice.bucket).part(slice.offset, slice.count); }
  /// Takes a parameter's norms again, after a write to its pieces.
  void measure(int parameter);
  /// Collective. Starts to add up each parameter's norms over the ranks.
  void sum_norms();
  /// The same for one parameter, when the others' sums still hold.
  void sum_norms(int parameter);
  /// For compute to read: all parameters' squares, then their magnitudes, then their largest elements.
  const View& norms();

  /// Forgets these parameters' gradients. A bucket that loses all of them needs no pass over it.
  void discard(const std::vector<bool>& parameters);
  /// Frees what the last step did not need.
  virtual void trim() {}

  /// Adds to `gradients`, `scratch` and `host`.
  virtual void count(Memory& memory) const;

 protected:
  /// Memory for a whole bucket.
  struct Buffer {
    View memory;
    std::unique_ptr<Event> released;  ///< When the last reduce that reads it ends.
  };

  GradientStore(const ParameterTable& table, Kernels& kernels, Communicator& comm, Offloader& offloader);
  virtual Buffer& acquire(int bucket) = 0;
  virtual void release(Buffer& buffer) = 0;
  /// Called once for each bucket, with its whole gradient.
  virtual View make_shard(int bucket, const View& whole);
  [[nodiscard]] Buffer make_buffer(std::int64_t bytes) const;

  [[nodiscard]] const ParameterTable& table() const { return table_; }

 private:
  enum class Shard : std::uint8_t {
    empty,  ///< It holds no sum, and its tiles' norms are zero.
    summed,
    stale,  ///< It holds no sum, but its tiles still have the norms of an earlier one.
  };

  struct State {
    Buffer* whole = nullptr;    ///< While the bucket is open.
    std::vector<bool> written;  ///< For each slice of an open bucket.
    View shard;
    Shard holds = Shard::empty;
    int sums = 0;           ///< That a summed shard was made from.
    bool in_place = false;  ///< The shard is part of the whole gradient.
    kernels::Interval tiles{};
  };

  View open(int bucket);
  void ensure_shard(int bucket, const View& whole);
  /// The sum into `bucket`'s shard, with those of its tiles that lie in `tiles`.
  [[nodiscard]] Sum sum_into(int bucket, kernels::Interval tiles, int held) const;
  void wait_for_comm();

  const ParameterTable& table_;
  const Plan& plan_;
  Kernels& kernels_;
  Communicator& comm_;
  Offloader& offloader_;
  std::vector<State> buckets_;
  std::vector<kernels::Interval> tiles_;
  std::vector<kernels::Interval> tiles_of_;  ///< For each parameter.
  View device_tiles_;
  View device_tiles_of_;
  View tile_norms_;
  View norms_;
  View norms_of_one_;  ///< On the comm lane alone.
  std::unique_ptr<Event> comm_done_;
  bool comm_busy_ = false;  ///< Compute has not waited for all that this store launched.
};

/// Keeps every bucket whole, so that micro-batches can add up without traffic.
std::unique_ptr<GradientStore> whole_gradients(const ParameterTable& table, Kernels& kernels,
                                               Communicator& comm, Offloader& offloader);
/// Keeps only its shards, and passes whole gradients through a small pool.
std::unique_ptr<GradientStore> pooled_gradients(const ParameterTable& table, Kernels& kernels,
                                                Communicator& comm, Offloader& offloader);

/// Calls `visit` with the start and length of each run of set flags.
void for_each_run(const std::vector<bool>& flags, c10::function_ref<void(int first, int count)> visit);

}  // namespace shardline

#pragma once

#include "engine/shard/communicator.h"
#include "engine/shard/copier.h"
#include "engine/weights/use_order.h"

namespace shardline {

/// Copies of some blocks of weights in the device's own memory. It fetches blocks ahead of their use, on the
/// upload lane, and evicts the one that is needed latest. No other rank takes part.
///
/// Of a block it fetches the weights that recent steps have all read. Any other, such as an expert that a
/// router seldom chooses, is fetched when an operator asks for it.
class WeightCache {
 public:
  WeightCache(DeviceContext& device, Communicator& comm, std::shared_ptr<Mapper> mapper, bool prefetches,
              UseOrder order)
      : device_(device),
        comm_(comm),
        copier_(device, std::move(mapper)),
        prefetches_(prefetches),
        order_(std::move(order)) {}

  /// Blocks are numbered in the order of these calls. `bucket` labels the block's spans. A fetch copies
  /// the `runs` one by one.
  void add(const View& block, int bucket, std::vector<kernels::Interval> runs);
  void set_capacity(std::int64_t bytes) { capacity_ = bytes; }
  /// The most that it will hold.
  [[nodiscard]] std::int64_t held_bytes() const { return std::min(capacity_, all_bytes_); }

  /// The block's copy, with later compute ordered after the fetch of the weight at `bytes`. It is not evicted
  /// while the result lives. Null if there is no room for it, while the cache is paused, and in a graph
  /// capture.
  std::shared_ptr<const View> acquire(int block, kernels::Interval bytes);

  /// Orders later compute after all fetches, and starts no more.
  void pause();
  /// Forgets a block whose values change.
  void drop(int block);
  /// Forgets a block for good, and lets go of its memory.
  void remove(int block);
  /// With `after_step`, starts to fetch what the next step needs first.
  void resume(bool after_step);

 private:
  struct Weight {
    std::int64_t end = 0;
    bool cached = false;
    std::int64_t last_step = -2;  ///< In which it was read.
    std::int64_t steps_in_a_row = 0;
  };

  struct Block {
    View shared;
    int bucket;
    std::vector<kernels::Interval> runs;
    std::unique_ptr<Event> fetched;
    std::map<std::int64_t, Weight> weights{};  ///< Those that were ever read, by their first byte.
  };

  [[nodiscard]] bool is_expected(const Weight& weight) const;
  /// Evicts blocks that are needed later than in `distance` uses, if that makes room, and gives `block`
  /// memory.
  bool admit(int block, std::size_t distance);
  /// Starts to copy the expected weights that the block's entry lacks.
  void fetch(int block);
  void prefetch();
  void hand_to_compute(int block, const View& entry);

  DeviceContext& device_;
  Communicator& comm_;
  Copier copier_;
  bool prefetches_;
  bool paused_ = false;
  std::int64_t capacity_ = 0;
  std::int64_t used_ = 0;
  std::int64_t all_bytes_ = 0;
  std::vector<Block> blocks_;
  std::map<int, std::shared_ptr<const View>> entries_;
  UseOrder order_;
};

}  // namespace shardline

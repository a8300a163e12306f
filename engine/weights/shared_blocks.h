#pragma once

#include "engine/host/descriptor_exchange.h"
#include "engine/shard/communicator.h"

namespace shardline {

/// Bytes whose memory is spread over the ranks of a host, and which each of them can address whole.
struct SharedBlock {
  View readable;  ///< For the model. On the CPU, a write gives this rank a private copy of its page.
  View writable;  ///< The same memory, for the engine.
  /// The ranges that this rank writes. But for rounding to whole pages, they lie in its own memory.
  std::vector<kernels::Interval> own;
  std::int64_t held_bytes = 0;

  /// Copies those of `bytes` that this rank writes, where `bytes` begins at `offset` in the block.
  void store(std::int64_t offset, const View& bytes) const;
};

class SharedBlocks {
 public:
  /// Collective over the communicator's team, as are the other calls. They throw on all ranks or on none.
  SharedBlocks(const Team& sharers, std::shared_ptr<Mapper> mapper, c10::Device device, Communicator& comm);

  /// A block of buckets with these sizes in bytes, of each of which every rank writes an equal part.
  [[nodiscard]] SharedBlock allocate(const std::vector<std::int64_t>& buckets);

  /// Shows that each rank reads what the others write. Otherwise throws Error, with the cause and the
  /// alternatives. Waits for the device.
  void prove();

 private:
  Team sharers_;
  std::shared_ptr<Mapper> mapper_;
  Mapper::Access readers_;
  Communicator& comm_;
  DescriptorExchange exchange_;
  std::vector<std::int64_t> held_;  ///< By each rank.
};

}  // namespace shardline

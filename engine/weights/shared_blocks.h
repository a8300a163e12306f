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
  /// The whole, in runs that each lie in one rank's memory. This rank's come first and then the next rank's,
  /// so that ranks which copy at the same time read from different owners.
  std::vector<kernels::Interval> runs;
  std::int64_t held_bytes = 0;

  /// Copies those of `bytes` that this rank writes, where `bytes` begins at `offset` in the block.
  void store(std::int64_t offset, const View& bytes) const;
};

class SharedBlocks {
 public:
  /// Collective over the communicator's team, as are the other calls. They throw on all ranks or on none.
  ///
  /// Takes the devices' memory, or the host's if that is asked for or the ranks cannot share the devices'.
  /// Throws Error, with the cause, if they can share neither. Waits for the device.
  SharedBlocks(const Job& job, const Team& sharers, bool offloaded, Communicator& comm);
  /// The same kind of memory as `like` has, for other sharers.
  SharedBlocks(const Team& sharers, const SharedBlocks& like);

  [[nodiscard]] const std::shared_ptr<Mapper>& mapper() const { return mapper_; }
  /// Why the devices' memory was not taken. Empty if it was, or if it was not asked for.
  [[nodiscard]] const std::string& obstacle() const { return obstacle_; }

  /// A block of buckets with these sizes in bytes, of each of which every rank writes an equal part.
  [[nodiscard]] SharedBlock allocate(const std::vector<std::int64_t>& buckets);

 private:
  /// Does to a small block all that a step does, and returns what went wrong on any rank.
  std::string try_out(std::shared_ptr<Mapper> mapper);
  void write_and_read(const SharedBlock& block, int round);

  Team sharers_;
  std::shared_ptr<Mapper> mapper_;
  Mapper::Access readers_;
  Communicator& comm_;
  DescriptorExchange exchange_;
  std::string obstacle_;
  std::vector<std::int64_t> held_;  ///< By each rank.
};

}  // namespace shardline

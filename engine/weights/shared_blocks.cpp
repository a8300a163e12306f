#include "engine/weights/shared_blocks.h"

#include "engine/util/failure.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {

void SharedBlock::store(std::int64_t offset, const View& bytes) const {
  for (const kernels::Interval& range : own) {
    const std::int64_t begin = std::max(range.begin, offset);
    const std::int64_t count = std::min(range.end, offset + bytes.count) - begin;
    if (count > 0) writable.part(begin, count).tensor().copy_(bytes.part(begin - offset, count).tensor());
  }
}

SharedBlocks::SharedBlocks(const Team& sharers, std::shared_ptr<Mapper> mapper, c10::Device device,
                           Communicator& comm)
    : sharers_(sharers),
      mapper_(std::move(mapper)),
      readers_(device.is_cpu() ? Mapper::Access::copy_on_write : Mapper::Access::read_only),
      comm_(comm),
      exchange_(sharers, comm.call()),
      held_(sharers.size()) {}

SharedBlock SharedBlocks::allocate(const std::vector<std::int64_t>& buckets) {
  const std::int64_t before = held_[sharers_.rank()];
  SharedBlock block;
  std::vector<Mapper::Piece> pieces;
  comm_.team().together(comm_.call(), [&] {
    const std::int64_t page = mapper_->granularity();
    std::int64_t end = 0;
    std::int64_t covered = 0;
    const auto cover_up_to = [&](std::int64_t boundary, int writer) {
      const std::int64_t bytes = boundary - covered;
      if (bytes <= 0) return;
      // Single pages even out what the rounding has given each rank.
      const auto holder = bytes > page ? writer : std::ranges::min_element(held_) - held_.begin();
      pieces.push_back({holder == sharers_.rank() ? mapper_->create(bytes) : Descriptor(), bytes});
      held_[holder] += bytes;
      covered = boundary;
    };
    for (const std::int64_t bytes : buckets) {
      for (int rank = 0; rank < sharers_.size(); ++rank) {
        const std::int64_t begin = std::exchange(end, end + bytes / sharers_.size());
        if (rank == sharers_.rank()) block.own.push_back({begin, end});
        cover_up_to(mapper_->rounded_up(end - page / 2), rank);
      }
    }
    cover_up_to(mapper_->rounded_up(end), sharers_.size() - 1);
  });
  block.held_bytes = held_[sharers_.rank()] - before;
  std::vector<Descriptor*> handles;
  for (Mapper::Piece& piece : pieces) handles.push_back(&piece.handle);
  comm_.team().together(comm_.call(), [&] {
    exchange_.share(handles, comm_.call());
    block.writable = mapper_->map(pieces, Mapper::Access::read_write);
    block.readable = mapper_->map(pieces, readers_);
  });
  return block;
}

void SharedBlocks::prove() {
  try {
    const SharedBlock block = allocate({mapper_->granularity() * sharers_.size()});
    // The second round would show a mapping that keeps what it has once read.
    for (const int round : {1, 2}) {
      const auto mark = [round](int rank) { return (round + 2 * rank) % 256; };
      comm_.fence();
      block.writable.shard(sharers_.rank(), sharers_.size()).tensor().fill_(mark(sharers_.rank()));
      comm_.fence();
      comm_.team().together(comm_.call(), [&] {
        for (int rank = 0; rank < sharers_.size(); ++rank) {
          if (block.readable.shard(rank, sharers_.size()).tensor().eq(mark(rank)).all().item<bool>())
            continue;
          throw Error(
              text("rank {} does not see what rank {} wrote", comm_.team().rank(), sharers_.job_rank(rank)));
        }
      });
    }
    std::ranges::fill(held_, 0);
  } catch (const std::exception&) {
    if (comm_.team().watchdog().failed()) throw;
    throw Error(
        text("stage=3 needs the ranks of a host to map each other's memory, and they cannot: {}\nOn GPUs, "
             "each rank "
             "must see all of its host's cards, with peer access between them. Otherwise use "
             "offload=\"all\", which "
             "shares the weights through host memory, or stage=2.",
             Failure::current().message));
  }
}

}  // namespace shardline

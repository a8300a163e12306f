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

SharedBlocks::SharedBlocks(const Job& job, const Team& sharers, bool offloaded, Communicator& comm)
    : sharers_(sharers),
      readers_(job.device.is_cpu() ? Mapper::Access::copy_on_write : Mapper::Access::read_only),
      comm_(comm),
      exchange_(sharers, comm.call()),
      held_(sharers.size()) {
  Backend& backend = *job.backend;
  if (!offloaded) {
    obstacle_ = try_out(backend.make_mapper(job.device, false));
    if (obstacle_.empty()) return;
  }
  if (auto sharer = backend.make_host_sharer(job.device); sharer && try_out(std::move(sharer)).empty())
    return;
  if (const std::string cause = try_out(backend.make_mapper(job.device, true)); !cause.empty())
    throw Error(
        text("stage=3 needs the ranks of a host to share memory, and they cannot: {}\nUse stage=2.", cause));
}

SharedBlocks::SharedBlocks(const Team& sharers, const SharedBlocks& like)
    : sharers_(sharers),
      mapper_(like.mapper_),
      readers_(like.readers_),
      comm_(like.comm_),
      exchange_(sharers, comm_.call()),
      held_(sharers.size()) {}

SharedBlock SharedBlocks::allocate(const std::vector<std::int64_t>& buckets) {
  const std::int64_t before = held_[sharers_.rank()];
  SharedBlock block;
  std::vector<Mapper::Piece> pieces;
  std::vector<std::vector<kernels::Interval>> runs(sharers_.size());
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
      auto& own_runs = runs[(holder + sharers_.size() - sharers_.rank()) % sharers_.size()];
      if (own_runs.empty() || own_runs.back().end != covered) own_runs.push_back({covered, covered});
      own_runs.back().end = boundary;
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
  for (const auto& of_one : runs) block.runs.insert(block.runs.end(), of_one.begin(), of_one.end());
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

std::string SharedBlocks::try_out(std::shared_ptr<Mapper> mapper) {
  mapper_ = std::move(mapper);
  std::string cause;
  try {
    const SharedBlock block = allocate({mapper_->granularity() * sharers_.size()});
    // The second round would also show a mapping that keeps what it has once read.
    for (const int round : {0, 1}) write_and_read(block, round);
  } catch (const std::exception&) {
    if (comm_.team().watchdog().failed()) throw;
    cause = Failure::current().message;
  }
  std::ranges::fill(held_, 0);
  return cause.substr(0, cause.find('\n'));
}

void SharedBlocks::write_and_read(const SharedBlock& block, int round) {
  const int ranks = sharers_.size();
  const auto mark = [round](int page) { return 1 + (round + 2 * page) % 255; };
  View copied;
  comm_.fence();
  // Rounding to whole pages puts the ends of a shard in a neighbour's memory. Kernels and copies write there.
  comm_.team().together(comm_.call(), [&] {
    copied = View::allocate(block.readable.device(), DType::byte, block.readable.count);
    const int next = (sharers_.rank() + 1) % ranks;
    if (round == 0) {
      block.writable.shard(next, ranks).tensor().fill_(mark(next));
    } else if (next == 0) {
      for (int page = 0; page < ranks; ++page) copied.shard(page, ranks).tensor().fill_(mark(page));
      mapper_->copy(block.writable, copied);
    }
    copied.tensor().zero_();
  });
  comm_.fence();
  comm_.team().together(comm_.call(), [&] {
    for (const auto& [begin, end] : block.runs)
      mapper_->copy(copied.part(begin, end - begin), block.readable.part(begin, end - begin));
    // By a kernel, as the cache copies, and in one copy to the host, as saving a weight does.
    for (const at::Tensor& seen : {block.readable.tensor(), copied.tensor(), block.readable.tensor().cpu()}) {
      for (int page = 0; page < ranks; ++page) {
        if (seen.view({ranks, -1})[page].eq(mark(page)).all().item<bool>()) continue;
        throw Error(text("rank {} does not see what was written to rank {}'s memory", comm_.team().rank(),
                         sharers_.job_rank(page)));
      }
    }
  });
}

}  // namespace shardline

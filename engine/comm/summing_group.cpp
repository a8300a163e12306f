#include "engine/comm/summing_group.h"

#include <bit>

#include "engine/plan/plan.h"

namespace shardline {

SummingGroup::SummingGroup(Team team, Kernels& kernels, const GroupOptions& options)
    : team_(std::move(team)),
      kernels_(kernels),
      way_(team_.size() > kMostNarrowRanks ? Way::widened
           : options.reduce_in_fp32        ? Way::to_owners
                                           : Way::narrow) {}

void SummingGroup::reserve(std::int64_t bytes) {
  const std::int64_t needed = way_ == Way::widened ? 2 * bytes : bytes;
  if (way_ != Way::narrow && scratch_.count < needed) scratch_ = kernels_.allocate(DType::byte, needed);
}

int SummingGroup::divisor() const { return static_cast<int>(std::bit_ceil<unsigned>(team_.size())); }

void SummingGroup::reduce_scatter(const View& whole, const Sum& sum) {
  if (way_ == Way::narrow || whole.dtype == kernels::wide_of(whole.dtype)) return reduce_as_sent(whole, sum);
  if (way_ == Way::to_owners) return reduce_at_owners(whole, sum);
  const View wide = scratch_.part(0, 2 * whole.bytes()).as(DType::f32);
  kernels_.accumulate({wide, 0}, {.count = 1, .own = whole});
  reduce_as_sent(wide, sum);
}

void SummingGroup::reduce_as_sent(const View& whole, const Sum& sum) {
  const bool divided = whole.dtype == DType::f16 && team_.size() > 1;
  sum_shards(whole, divided);
  const double scale = divided ? divisor() : 1.0;
  kernels_.accumulate(sum, {.count = 1, .own = whole.shard(team_.rank(), team_.size()), .scale = scale});
}

void SummingGroup::reduce_at_owners(const View& whole, const Sum& sum) {
  const View received = scratch_.part(0, whole.bytes()).as(whole.dtype);
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  for (int peer = 0; peer < team_.size(); ++peer) {
    if (peer == team_.rank()) continue;
    sends.push_back({peer, whole.shard(peer, team_.size())});
    receives.push_back({peer, received.shard(peer, team_.size())});
  }
  all_to_all(sends, receives);
  const View own = whole.shard(team_.rank(), team_.size());
  kernels_.accumulate(sum, {team_.size(), team_.rank(), own, received, own.count});
}

}  // namespace shardline

#pragma once

#include "engine/comm/group.h"

namespace shardline {

/// A group whose transport sums in the dtype that it sends, as NCCL does. A ring then rounds once for each
/// rank, and an fp16 sum can overflow. So 16-bit gradients are reduced in one of three ways:
///
/// - On more than kMostNarrowRanks ranks, the bucket is widened, and the transport sums it in fp32.
/// - Otherwise, with `reduce_in_fp32`, each piece goes straight to its owner, which sums in fp32. That is
///   half the bytes, but a message for each peer.
/// - Otherwise the transport sums in 16 bits, and divides fp16 first.
class SummingGroup : public Group {
 public:
  SummingGroup(Team team, Kernels& kernels, const GroupOptions& options);

  void reduce_scatter(const View& whole, const Sum& sum) final;
  void reserve(std::int64_t bytes) final;
  [[nodiscard]] std::int64_t scratch_bytes() const final { return scratch_.held_bytes(); }

 protected:
  /// Replaces this rank's shard of `whole` by its sum over the ranks. With `divided`, which is for fp16
  /// alone, each term is first divided by divisor().
  virtual void sum_shards(const View& whole, bool divided) = 0;
  /// A power of two, so that dividing is exact, and no smaller than the number of ranks.
  [[nodiscard]] int divisor() const;

  [[nodiscard]] const Team& team() const { return team_; }

 private:
  enum class Way : std::uint8_t { widened, to_owners, narrow };

  void reduce_as_sent(const View& whole, const Sum& sum);
  void reduce_at_owners(const View& whole, const Sum& sum);

  Team team_;
  Kernels& kernels_;
  Way way_;
  View scratch_;
};

}  // namespace shardline

// How 16-bit gradients are reduced on a transport that sums in the dtype that it sends, as NCCL does.
#include "engine/backend/backends.h"
#include "engine/comm/summing_group.h"
#include "tests/support/ranks.h"

namespace {

using namespace shardline;

constexpr std::int64_t kShard = 64;

/// Rank 0 of a ring. Row r of `terms` is what rank r has for rank 0's shard.
class Ring final : public SummingGroup {
 public:
  Ring(const at::Tensor& terms, Kernels& kernels, bool reduce_in_fp32)
      : SummingGroup(Team(std::make_shared<Watchdog>(), 0, static_cast<int>(terms.size(0))), kernels,
                     {{}, static_cast<std::int64_t>(terms.nbytes()), 1, reduce_in_fp32}),
        terms_(terms) {
    reserve(static_cast<std::int64_t>(terms.nbytes()));
  }

  void all_to_all(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) override {
    messages += std::ssize(sends);
    for (const auto& [peer, room] : receives) room.tensor().copy_(terms_[peer]);
  }
  void all_gather(const View& /*whole*/) override {}
  void broadcast(const View& /*bytes*/) override {}
  void all_reduce(const View& /*values*/, std::int64_t /*maxima*/) override {}
  [[nodiscard]] std::string_view name() const override { return "a ring"; }

  std::int64_t messages = 0;

 private:
  void sum_shards(const View& whole, bool divided) override {
    ++messages;
    const at::Tensor own = whole.shard(0, team().size()).tensor();
    const int by = divided ? divisor() : 1;
    own.div_(by);
    for (int rank = 1; rank < team().size(); ++rank) own.add_(terms_[rank].to(own.scalar_type()) / by);
  }

  at::Tensor terms_;
};

struct Reduction {
  double error;  ///< Relative.
  std::int64_t messages;
};

Reduction reduce_on_ring(int ranks, c10::ScalarType dtype, double mean, bool reduce_in_fp32) {
  torch::manual_seed(0);
  const at::Tensor terms = (mean * (0.5 + torch::rand({ranks, kShard}))).to(dtype);
  const auto kernels = cpu_backend()->make_kernels(c10::kCPU, 0);
  Ring ring(terms, *kernels, reduce_in_fp32);
  const at::Tensor shard = torch::ones(kShard);
  ring.reduce_scatter(View::of(terms.clone().flatten()), {View::of(shard), 1});
  const at::Tensor exact = 1 + terms.to(c10::kDouble).sum(0);
  return {((shard - exact).norm() / exact.norm()).item<double>(), ring.messages};
}

TEST(SummingGroup, NeitherOverflowsNorLosesTermsOnAnyNumberOfRanks) {
  in_processes(1, [](int) {
    for (const int ranks : {1, 3, 64}) {
      EXPECT_LT(reduce_on_ring(ranks, c10::kHalf, 40'000, false).error, 2e-3) << ranks;
      EXPECT_LT(reduce_on_ring(ranks, c10::kBFloat16, 1, false).error, 2e-2) << ranks;
      EXPECT_LT(reduce_on_ring(ranks, c10::kBFloat16, 1, true).error, 1e-6) << ranks;
    }
    for (const c10::ScalarType dtype : {c10::kHalf, c10::kBFloat16, c10::kFloat}) {
      for (const bool reduce_in_fp32 : {false, true}) {
        const Reduction many = reduce_on_ring(1024, dtype, 40'000, reduce_in_fp32);
        EXPECT_LT(many.error, 1e-5) << dtype;
        EXPECT_EQ(many.messages, 1) << dtype;
      }
    }
  });
}

}  // namespace

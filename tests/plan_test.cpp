#include <gtest/gtest.h>

#include <random>

#include "engine/cli/flags.h"
#include "engine/plan/fit.h"

namespace {

using namespace shardline;

std::vector<TensorSpec> random_tensors(std::mt19937& random) {
  std::vector<TensorSpec> tensors(random() % 30);
  for (TensorSpec& tensor : tensors) {
    tensor = {static_cast<std::int64_t>(random() % (1U << random() % 16)), static_cast<DType>(random() % 4),
              random() % 4 == 0};
  }
  return tensors;
}

/// Counts each element's owners, and checks that each shard's slices tile it.
void count_owners(const Plan& plan, int bucket, std::vector<std::vector<int>>& owners) {
  for (int rank = 0; rank < plan.ranks(); ++rank) {
    std::int64_t filled = 0;
    for (const Slice& slice : plan.owned(bucket, rank)) {
      ASSERT_EQ(slice.offset, filled);
      ASSERT_EQ(slice.offset % kernels::kPack, 0);
      ASSERT_LE(slice.count, slice.padded);
      filled += slice.padded;
      for (std::int64_t i = 0; i < slice.count; ++i) ++owners[slice.parameter].at(slice.begin + i);
    }
    ASSERT_EQ(filled * plan.ranks(), plan.bucket(bucket).size);
  }
}

TEST(Plan, GivesEveryElementExactlyOneOwnerAndEveryParameterOneRunOfMemory) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const std::vector<TensorSpec> tensors = random_tensors(random);
    const int ranks = 1 + static_cast<int>(random() % 17);
    const Plan plan(tensors, ranks, static_cast<std::int64_t>(random() % (1U << random() % 18)));
    std::vector<std::vector<int>> owners;
    owners.reserve(tensors.size());
    for (const TensorSpec& tensor : tensors) owners.emplace_back(tensor.count);
    for (int b = 0; b < plan.bucket_count(); ++b) count_owners(plan, b, owners);
    for (int p = 0; p < std::ssize(tensors); ++p) {
      ASSERT_EQ(std::ranges::count(owners[p], 1), tensors[p].count);
      for (const SliceIndex at : plan.slices_of(p)) {
        const SliceIndex first = plan.slices_of(p).front();
        const Bucket& bucket = plan.bucket(at.bucket);
        ASSERT_EQ(bucket.dtype, tensors[p].dtype);
        ASSERT_EQ(bucket.block, plan.bucket(first.bucket).block);
        ASSERT_EQ(bucket.offset + plan.slice(at).offset, plan.slice(first).offset + plan.slice(at).begin);
        for (const Slice& neighbour : bucket.slices) {
          ASSERT_EQ(tensors[neighbour.parameter].frozen, tensors[p].frozen);
        }
      }
    }
  }
}

TEST(Plan, KeepsBucketsNearTheirSizeAndTheLastToLeaveSmall) {
  std::vector<TensorSpec> tensors(400, {1000, DType::f32});
  tensors.push_back({1'000'000, DType::f32});
  const Plan plan(tensors, 4, 80'000);
  EXPECT_LE(plan.largest_bucket_bytes(), 120'000);
  EXPECT_LE(plan.bucket(0).bytes(), 30'000);
}

TEST(Plan, ChoosesLargerBucketsOnManyRanksSoThatNoShardIsTiny) {
  const auto shard_bytes = [](std::int64_t count, int ranks) {
    const TensorSpec all{count, DType::bf16};
    return Plan({&all, 1}, ranks, 0).largest_bucket_bytes() / ranks;
  };
  EXPECT_GT(shard_bytes(124'000'000, 1024), 50'000);
  EXPECT_GT(shard_bytes(70'000'000'000, 1024), 500'000);
  EXPECT_LE(shard_bytes(70'000'000'000, 8) * 8, 128 << 20);
  EXPECT_LE(shard_bytes(70'000'000'000, 65536) * 65536, 1 << 30);
}

TEST(Estimate, IsWithinOnePercentOfTheZeroPaper) {
  for (const auto& [stage, published] : {std::pair(1, 31.4e9), {2, 16.6e9}}) {
    const Memory memory =
        estimate(7'500'000'000, {.ranks = 64, .stage = stage, .precision = Precision::bf16});
    EXPECT_NEAR(static_cast<double>(memory.total - memory.scratch), published, 0.01 * published);
  }
  EXPECT_GT(estimate(1'000'000'000'000, {.ranks = 4096}).parameters, 3'999'999'999'999);
  EXPECT_THROW(estimate(10, {.ranks = 0}), std::invalid_argument);
}

TEST(Estimate, ChargesFrozenParametersOnlyTheirOwnBytes) {
  const Memory memory =
      estimate(1'000'000'000, {.ranks = 8, .precision = Precision::bf16, .trainable = 0.01});
  EXPECT_NEAR(static_cast<double>(memory.total - memory.scratch), 2e9 + 1e7 * 14 / 8, 1e5);
  EXPECT_THROW(estimate(10, {.trainable = 5}), std::invalid_argument);
}

TEST(Flags, ReadSharesAsPeopleTypeThemAndGuessNothing) {
  for (const char* typed : {"0.5%", "0.5 %", "0.005", ".005", "5e-3", "5M", "5,000,000"}) {
    EXPECT_DOUBLE_EQ(parse_share("--trainable", typed, 1'000'000'000), 0.005) << typed;
  }
  for (const char* typed : {"5", "0,5%", "0,500", "150%", "0", "2B", "half"}) {
    EXPECT_THROW(parse_share("--trainable", typed, 1'000'000'000), std::invalid_argument) << typed;
  }
}

TEST(Flags, ReadSizesAsPeopleTypeThemAndGuessNothing) {
  for (const char* typed : {"7.5B", "7.5b", "7.5e9", "7,500,000,000", "7_500_000_000", "7500M", " 7.5 B "}) {
    EXPECT_EQ(parse_count("--params", typed), 7'500'000'000) << typed;
  }
  for (const char* typed : {"7,5B", "", "B", "-1", "7.5", "nan", "1e99", "7.5 apples", "7.500.000"}) {
    EXPECT_THROW(parse_count("--params", typed), std::invalid_argument) << typed;
  }
  EXPECT_EQ(parse_bytes("--memory", "80GB"), 80'000'000'000);
  EXPECT_EQ(parse_bytes("--memory", "80 GiB"), std::int64_t{80} << 30);
}

/// 8 B parameters in bf16 on two cards, with 60 GB of activations, or 5 GB and a third more work.
FitQuestion eight_billion(bool adapted, double gigabytes) {
  const std::vector<TensorSpec> layers(128, {62'500'000, DType::bf16});
  const ModelTensors model =
      adapted ? ModelTensors{{{40'000'000, DType::bf16}}, {}, layers} : ModelTensors{layers};
  FitQuestion question{{{{model}, Precision::bf16, 60'000'000'000, 3e14},
                        {{model}, Precision::bf16, 5'000'000'000, 4e14, "on()"}},
                       {.ranks = 2, .precision = Precision::bf16}};
  question.memory = static_cast<std::int64_t>(gigabytes * 1e9);
  return question;
}

std::string advice(const FitQuestion& question) {
  const Candidate best = question.best();
  if (!question.fits(best)) return "nothing";
  return FitQuestion::arguments(best.options) + question.passes[best.pass].checkpointing;
}

TEST(Fit, TakesTheFastestThatFitsAndRoundsOnlyIfNothingElseDoes) {
  EXPECT_EQ(advice(eight_billion(true, 100)), R"(stage=2, precision="bf16")");
  EXPECT_EQ(advice(eight_billion(true, 24)), R"(stage=2, precision="bf16"on())");
  FitQuestion small_card = eight_billion(true, 11);
  EXPECT_EQ(advice(small_card), R"(stage=3, precision="bf16", offload="all"on())");
  small_card.host_memory = 1'000'000'000;
  EXPECT_EQ(advice(small_card), R"(stage=3, precision="bf16", quantize="nf4"on())");
  EXPECT_EQ(small_card.changes(small_card.best()), "quantize rounds the frozen weights");
  small_card.keeps_stage = true;
  EXPECT_EQ(advice(small_card), "nothing");

  FitQuestion full = eight_billion(false, 40);
  full.host_memory = 1;
  EXPECT_EQ(advice(full), R"(stage=3, precision="bf16", state_bits=8, gradient_bits=16on())");
  full.optimizer.rule = Rule::by_slice;
  EXPECT_EQ(advice(full), "nothing");
}

TEST(Fit, FindsASettingWheneverOneFits) {
  for (const bool adapted : {false, true}) {
    FitQuestion question = eight_billion(adapted, 0);
    for (const Offload offload : {Offload::none, Offload::optimizer, Offload::all}) {
      EstimateOptions options = question.present;
      options.stage = 3;
      options.offload = offload;
      question.memory = question.weigh(options, 1).bytes.needed();
      EXPECT_TRUE(question.fits(question.best()) && !question.best().rounds) << name_of(offload);
    }
  }
}

}  // namespace

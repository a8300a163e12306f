// Frozen weights that quantize packs, and engines without an optimizer.
#include "engine/weights/packing.h"
#include "engine/world/job.h"
#include "kernels/levels.h"
#include "tests/support/everywhere.h"
#include "tests/support/warnings.h"

namespace {

using shardline::Offload;
using shardline::Options;
using shardline::Quantize;
using shardline::World;

/// Each value becomes the nearest level, by search.
Tensor nearest_levels(const Tensor& weight, Quantize format) {
  Tensor levels = torch::arange(-127, 128) * (1.0F / 127);
  if (format == Quantize::nf4) {
    levels = torch::empty({shardline::kernels::kNf4Levels});
    for (int code = 0; code < levels.numel(); ++code) levels[code] = shardline::kernels::nf4_level(code);
  }
  const Tensor flat = weight.detach().cpu().to(torch::kFloat).flatten();
  const Tensor blocks = torch::pad(flat, {0, -flat.numel() & 63}).view({-1, 64});
  const Tensor scales = blocks.abs().amax(1, true);
  const Tensor codes = ((blocks / scales.clamp_min(1e-30)).unsqueeze(2) - levels).abs().argmin(2);
  return (levels.take(codes) * scales).flatten().slice(0, 0, flat.numel()).view(weight.sizes());
}

/// Layer 0 is trained, and the others are frozen. Their size is no multiple of a block.
std::shared_ptr<Net> frozen_above_one(Quantize rounded = Quantize::none, int layers = 4) {
  auto net = std::make_shared<Net>(layers, 0, 70);
  for (int i = 1; i < layers; ++i) {
    const Tensor weight = (*net)["w" + std::to_string(i)].requires_grad_(false);
    if (rounded != Quantize::none) weight.copy_(shardline::rounded(weight, {rounded, {0, 1}}));
  }
  return net;
}

class Packed : public Everywhere {
 protected:
  Packed() {
    loop.options.quantize = Quantize::nf4;
    loop.options.bucket_bytes = 4096;
    // Rounding again changes nothing, so both sides can start from rounded values.
    loop.model = [this] { return frozen_above_one(loop.options.quantize); };
  }
};
RUN_EVERYWHERE(Packed, On::native, On::sim);

TEST_P(Packed, TrainingIsThatOfTheRoundedWeights) {
  run([&](const World& world) {
    for (const auto& [format, offload] :
         {std::pair{Quantize::nf4, Offload::none}, {Quantize::int8, Offload::all}}) {
      Options options = loop.options;
      options.quantize = format;
      options.offload = options.stage == 3 ? offload : Offload::none;
      const auto net = frozen_above_one();
      const auto plain = frozen_above_one(format);
      NetEngine engine = wrap(net, world, options);
      options.quantize = Quantize::none;
      NetEngine unpacked = wrap(plain, world, options);
      for (NetEngine* each : {&engine, &unpacked}) train(*each, world.rank(), 0, 3);
      expect_close(weights_of(*net), weights_of(*plain), 0);
      EXPECT_EQ(engine.quantized(), (std::vector<std::string>{"w1", "w2", "w3"}));
    }
  });
}

TEST_P(Packed, AWriteIsNotRoundedAndAThawedWeightTrains) {
  loop.after_step = [](Net& net, Optimizer&, int step) {
    if (step == 0) net["w1"].add_(1e-3);
    if (step == 1) net["w2"].requires_grad_(true);
  };
  run([&](const World& world) {
    const Warnings warnings;
    loop.expect_matches_one_process(world);
    EXPECT_EQ(warnings.count("w1 is no longer packed"), 1);
  });
}

TEST_P(Packed, AWriteOnOneRankIsFound) {
  run([&](const World& world) {
    const auto net = frozen_above_one();
    NetEngine engine = wrap(net, world, loop.options);
    (*net)["w2"][0].fill_(world.rank());
    expect_error<shardline::RankError>([&] { train(engine, world.rank(), 0, 1); }, {"w2 was written"});
  });
}

TEST_P(Packed, ACheckpointHoldsTheBytesAndNamesAnotherFormat) {
  const Scratch scratch;
  run([&](const World& world) {
    const auto net = frozen_above_one();
    NetEngine engine = wrap(net, world, loop.options);
    train(engine, world.rank(), 0, 2);
    engine.save(scratch / "whole");
    engine.save(scratch / "light", "{}", {.frozen = false});
    train(engine, world.rank(), 2, 4);
    for (const std::string name : {"whole", "light"}) {
      const auto fresh = frozen_above_one();
      if (name == "whole") (*fresh)["w1"].zero_();
      NetEngine resumed = wrap(fresh, world, loop.options);
      resumed.load(scratch / name);
      train(resumed, world.rank(), 2, 4);
      expect_close(weights_of(*fresh), weights_of(*net), 0);
      EXPECT_EQ(resumed.quantized().size(), 3);
    }
    const auto plain = frozen_above_one();
    shardline::load_weights(*plain, scratch / "whole");
    EXPECT_TRUE((*plain)["w3"].equal((*net)["w3"].cpu()));
    Options other = loop.options;
    other.quantize = Quantize::int8;
    expect_error<shardline::CheckpointError>(
        [&] { wrap(frozen_above_one(), world, other).load(scratch / "whole"); },
        {R"(saved with quantize="nf4")", R"(has quantize="int8")"});
  });
}

TEST_P(Packed, ACompanionNeedsNoOptimizerAndWrappingAgainRoundsNothing) {
  run([&](const World& world) {
    const auto net = frozen_above_one();
    const auto plain = frozen_above_one(Quantize::nf4);
    {
      NetEngine companion(net, world, loop.options);
      const Tensor loss = companion.forward(batch({}));
      EXPECT_FALSE(loss.requires_grad());
      EXPECT_NEAR(loss.item<double>(), plain->forward(batch({})).item<double>(), 1e-6);
      expect_error<shardline::Error>([&] { companion.optimizer(); }, {"without one"});
    }
    const Warnings warnings;
    for (const Quantize format : {Quantize::nf4, Quantize::int8}) {
      Options options = loop.options;
      options.quantize = format;
      EXPECT_EQ(NetEngine(net, world, options).quantized().size(), format == Quantize::nf4 ? 3 : 0);
      expect_close(weights_of(*net), weights_of(*plain), 0);
    }
    EXPECT_EQ(warnings.count("not rounded again"), 1);
  });
}

TEST(Packing, BothFormatsGiveTheNearestLevelInEveryDtype) {
  on_ranks(1, On::native, [](const World& world) {
    const auto kernels = world.job()->backend->make_kernels(world.device(), 0);
    torch::manual_seed(1);
    for (const Quantize format : {Quantize::nf4, Quantize::int8}) {
      for (const c10::ScalarType dtype : {torch::kFloat, torch::kBFloat16, torch::kHalf}) {
        const Tensor weight = (torch::randn({1001, 64}) * torch::rand({1001, 1})).to(dtype);
        weight[3].zero_();
        const Tensor bytes = shardline::packed(*kernels, weight, {format, {0, 1}});
        EXPECT_EQ(bytes.numel(), weight.numel() / 64 * (format == Quantize::nf4 ? 36 : 68));
        const Tensor values = torch::full({1001, 64}, 9, weight.options().device(world.device()));
        kernels->dequantize(format, shardline::View::of(bytes), shardline::View::of(values), {70, 64'000});
        const Tensor expected = nearest_levels(weight, format).to(dtype);
        expected.index_fill_(0, torch::tensor({0, 1000}), 9);
        // A value midway between two levels may go to either.
        EXPECT_LT(values.cpu().ne(expected).to(torch::kFloat).mean().item<double>(), 5e-3);
        const Tensor error =
            (values.cpu().to(torch::kFloat) - weight).abs() - (expected.to(torch::kFloat) - weight).abs();
        EXPECT_LE(error.max().item<double>(), dtype == torch::kFloat ? 1e-6 : 0.02);

        const Tensor once =
            shardline::unpacked(bytes.cpu(), shardline::Packing{format, {0, 1}}, weight.sizes());
        EXPECT_TRUE(shardline::packed(*kernels, once, {format, {0, 1}}).equal(bytes));
      }
    }
  });
}

TEST(Packing, AValueThatIsNotFiniteIsRefusedByNameAndNothingChanges) {
  on_ranks(2, On::native, [](const World& world) {
    for (const double value : {HUGE_VAL, std::nan("")}) {
      const auto net = frozen_above_one();
      (*net)["w2"][5][6] = value;
      const Tensor before = (*net)["w1"].clone();
      expect_error<std::exception>([&] { wrap(net, world, {.quantize = Quantize::nf4}); },
                                   {"w2 has a value that is not finite"});
      EXPECT_TRUE((*net)["w1"].equal(before));
      EXPECT_EQ(wrap(net, world, {.quantize = Quantize::nf4, .unquantized = {"w2"}}).quantized().size(), 2);
    }
    expect_error<std::invalid_argument>([] { shardline::parse_quantize("fp4"); }, {"fp4", "nf4"});
    expect_error<std::invalid_argument>(
        [&] { wrap(frozen_above_one(), world, {.quantize = Quantize::nf4, .unquantized = {"w9"}}); },
        {"unquantized has \"w9\""});
  });
}

TEST(Packing, AnAddressIsRefusedAndAViewReadsItsOwnPart) {
  on_ranks(1, On::native, [](const World& world) {
    const auto net = frozen_above_one();
    const Tensor plain = (*frozen_above_one(Quantize::nf4))["w1"];
    NetEngine engine = wrap(net, world, {.quantize = Quantize::nf4});
    const Tensor weight = (*net)["w1"];
    expect_error<c10::Error>([&] { (void)weight.const_data_ptr(); }, {"w1 is packed"});
    EXPECT_TRUE(weight[69].cpu().clone().equal(plain[69]));
    EXPECT_TRUE(weight.t().slice(0, 3, 9, 2).cpu().clone().equal(plain.t().slice(0, 3, 9, 2)));
    EXPECT_TRUE((weight[1] + weight[60]).cpu().equal(plain[1] + plain[60]));
    EXPECT_EQ(engine.quantized().size(), 3);
  });
}

}  // namespace

#include "engine/world/job.h"
#include "tests/support/everywhere.h"

namespace {

using shardline::Precision;
using shardline::World;

class MixedPrecision : public Everywhere {};
RUN_EVERYWHERE(MixedPrecision, On::native, On::gloo, On::sim);

TEST_P(MixedPrecision, SixteenBitsStayNearOneProcessInFp32) {
  loop.options.max_grad_norm = 0.2;
  loop.options.reduce_in_fp32 = loop.options.stage == 1;
  loop.micros = [](int) { return 2; };
  loop.hint = false;
  use_body({}, [](Net& net) { net.into_bucket = true; });
  for (const auto& [precision, tolerance] : {std::pair(Precision::bf16, 6e-3), {Precision::fp16, 1e-3}}) {
    loop.options.precision = precision;
    loop.tolerance = tolerance;
    expect_match(3);
  }
}

TEST_P(MixedPrecision, UpdatesBelowTheResolutionAddUp) {
  run([&](const World& world) {
    for (const Precision precision : {Precision::bf16, Precision::fp16}) {
      const auto net = std::make_shared<Net>(0);
      const Tensor weight = net->register_parameter("w", torch::ones({40}));
      loop.options.precision = precision;
      NetEngine engine(net, torch::optim::SGD(net->parameters(), 1e-3), world, loop.options);
      for (int step = 0; step < 200; ++step) {
        engine.backward(weight.to(torch::kFloat).sum() / 10);
        engine.step();
      }
      expect_close(weights_of(*net), {{"w", torch::full({40}, 0.98)}}, 2e-3);
    }
  });
}

TEST_P(MixedPrecision, TheMasterFollowsWeightsThatAreLoadedOrZeroed) {
  run([&](const World& world) {
    for (const Precision precision : {Precision::bf16, Precision::fp16}) {
      const auto net = std::make_shared<Net>();
      loop.options.precision = precision;
      NetEngine engine = wrap(net, world, loop.options);
      train(engine, world.rank(), 0, 2);
      (*net)["w0"].detach().zero_();
      (*net)["w1"].detach().fill_(0.25);
      const auto written = weights_of(*net);
      engine.optimizer().param_groups()[0].options().set_lr(0);
      train(engine, world.rank(), 2, 3);
      expect_close(weights_of(*net), written, 0);
    }
  });
}

TEST_P(MixedPrecision, BuffersAndNormalisationWithStatisticsKeepTheirDtype) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>();
    auto norm = net->register_module("norm", torch::nn::BatchNorm1d(kWidth));
    net->register_buffer("angles", torch::randn({3}));
    net->body = [&](Net& n, const Tensor& x, const At&) { return loss_of(norm->forward(n.layer(0, x))); };
    loop.options.precision = Precision::bf16;
    NetEngine engine = wrap(net, world, loop.options);
    train(engine, world.rank(), 0, 2);
    EXPECT_EQ((*net)["w0"].scalar_type(), torch::kBFloat16);
    for (const char* name : {"angles", "norm.weight", "norm.running_var"}) {
      EXPECT_EQ((*net)[name].scalar_type(), torch::kFloat) << name;
    }
    const auto means = world.job()->team.all_gather({"test", 60}, norm->running_mean.sum().item<double>());
    EXPECT_NE(means[0], 0);
    EXPECT_EQ(means[0], means[1]);
  });
}

TEST_P(MixedPrecision, NanOnOneRankSkipsTheStepAndLeavesTheStateUntouched) {
  run([&](const World& world) {
    loop.options.precision = Precision::bf16;
    const std::array nets{std::make_shared<Net>(), std::make_shared<Net>()};
    std::array engines{wrap(nets[0], world, loop.options), wrap(nets[1], world, loop.options)};
    for (NetEngine& engine : engines) train(engine, world.rank(), 0, 2);
    engines[0].backward(engines[0].forward(batch({})) * (world.rank() == 1 ? NAN : 1));
    const shardline::StepResult skipped = engines[0].step();
    EXPECT_FALSE(skipped.applied());
    EXPECT_TRUE(std::isnan(skipped.grad_norm()));
    for (NetEngine& engine : engines) train(engine, world.rank(), 2, 4);
    expect_close(weights_of(*nets[0]), weights_of(*nets[1]), 0);
  });
}

TEST_P(MixedPrecision, ALongRunOfSkipsOrACollapsedScaleNamesTheParameter) {
  run([&](const World& world) {
    for (const auto& [precision, phrase] :
         {std::pair(Precision::fp32, "32 steps in a row"), {Precision::fp16, "collapsed"}}) {
      const auto net = std::make_shared<Net>();
      loop.options.precision = precision;
      NetEngine engine = wrap(net, world, loop.options);
      expect_error<shardline::Error>(
          [&] {
            for (int step = 0; step < 40; ++step) {
              engine.backward(engine.forward(batch({})) + (*net)["b2"].sum() * NAN);
              EXPECT_FALSE(engine.step().applied());
            }
          },
          {phrase, "first in b2"});
    }
  });
}

TEST_P(MixedPrecision, Fp16AbsorbsLargeTokenCountsAndRefusesAPlainBackward) {
  run([&](const World& world) {
    loop.options.precision = Precision::fp16;
    NetEngine engine = wrap(std::make_shared<Net>(), world, loop.options);
    std::vector<bool> applied;
    for (int step = 0; step < 3; ++step) {
      engine.backward(engine.forward(batch({})), {.weight = 50'000});
      applied.push_back(engine.step().applied());
    }
    EXPECT_EQ(applied, std::vector({false, true, true}));
    engine.forward(batch({})).backward();
    expect_error<shardline::Error>([&] { engine.step(); }, {"fp16", "engine.backward"});
  });
}

TEST(LossScale, BacksOffAndGrowsAgain) {
  on_ranks(1, On::native, [](const World& world) {
    const auto net = std::make_shared<Net>(1);
    NetEngine engine = wrap(net, world, {.precision = Precision::fp16});
    const auto step = [&](double size) {
      engine.backward((*net)["b0"].to(torch::kFloat).sum() * size);
      return engine.step().loss_scale();
    };
    EXPECT_EQ(step(3), 32768);
    EXPECT_EQ(step(3), 16384);
    for (int good = 1; good < 2000; ++good) ASSERT_EQ(step(3), 16384);
    EXPECT_EQ(step(3), 32768);
  });
}

}  // namespace

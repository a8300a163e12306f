// state_bits=8 and gradient_bits=16.
#include <ATen/CPUGeneratorImpl.h>

#include "engine/checkpoint/manifest.h"
#include "engine/shard/encoding.h"
#include "tests/support/cards.h"
#include "tests/support/everywhere.h"

namespace {

using namespace shardline;
namespace optim = torch::optim;

Options small(Options options = {}, Precision precision = Precision::bf16) {
  options.precision = precision;
  options.state_bits = 8;
  options.gradient_bits = 16;
  return options;
}

Tensor through(Encoding encoding, const Tensor& values) {
  return decoded(encoding, encoded(encoding, values), {0, values.numel()});
}

double relative_gap(const Tensor& actual, const Tensor& expected) {
  return ((actual - expected).norm() / expected.norm()).item<double>();
}

TEST(Encodings, RoundOnceAndNeverLoseASecondMoment) {
  on_ranks(1, On::native, [](const World&) {
    torch::manual_seed(0);
    for (const double octaves : {0.01, 1.0, 2.0, 7.9, 30.0, 120.0}) {
      const Tensor sizes = (torch::rand({20'001}) * -octaves).exp2() * (torch::rand({20'001}) > 0.1);
      const Tensor second = through(Encoding::second_moment, sizes);
      EXPECT_TRUE(second.eq(0).equal(sizes.eq(0))) << octaves;
      EXPECT_TRUE(through(Encoding::second_moment, second).equal(second)) << octaves;
      const double step = std::clamp(octaves / 100, 1.0 / 128, 1.0 / 4);
      EXPECT_TRUE(second.ge(sizes * (1 - step)).all().item<bool>()) << octaves;
      EXPECT_TRUE(octaves > 64 || second.le(sizes * (1 + step)).all().item<bool>()) << octaves;

      const Tensor signs = sizes * torch::randn({20'001}).sign();
      const Tensor first = through(Encoding::first_moment, signs);
      EXPECT_TRUE(first.allclose(signs, octaves < 15 ? 0.07 : 0.13, 0x1p-30)) << octaves;
      EXPECT_TRUE(through(Encoding::first_moment, first).equal(first)) << octaves;
      const Tensor master = through(Encoding::master, signs);
      EXPECT_TRUE(master.allclose(signs, 0x1.1p-16, 0)) << octaves;
      EXPECT_TRUE(through(Encoding::master, master).equal(master)) << octaves;
    }
  });
}

/// A model whose gradients are given, so that only the optimizer is under test.
struct Given {
  Given(const World& world, const Options& options, const Tensor& start, const optim::AdamWOptions& adamw)
      : weight(net->register_parameter("w", start.clone())),
        engine(net, optim::AdamW(net->parameters(), adamw), world, options) {}

  void step(const Tensor& gradient) {
    engine.backward((weight * gradient.to(weight.options().requires_grad(false))).sum());
    engine.step();
  }
  Tensor master() { return engine.master_weights().at("w"); }

  std::shared_ptr<Net> net = std::make_shared<Net>(0);
  Tensor weight;
  NetEngine engine;
};

/// How far the weights travel under small state, and under wide state.
std::pair<Tensor, Tensor> travelled(const World& world, const Tensor& start, double lr, int steps,
                                    const std::function<Tensor(int)>& gradient) {
  const auto adamw = optim::AdamWOptions(lr).weight_decay(0).eps(1e-12);
  Given narrow(world, small(), start, adamw);
  Given wide(world, {.precision = Precision::bf16}, start, adamw);
  for (int step = 0; step < steps; ++step) {
    const Tensor values = gradient(step);
    narrow.step(values);
    wide.step(values);
  }
  return {narrow.master() - start, wide.master() - start};
}

TEST(SmallState, RareRowsThatShareABlockWithBusyOnesMoveAsFar) {
  on_ranks(1, On::native, [](const World& world) {
    // Rows of 8 elements. Every other one has a gradient once in 25 steps, and a 3,000th as large.
    const auto [narrow, wide] = travelled(world, torch::zeros({64, 2, 8}), 1e-3, 200, [](int step) {
      const Tensor gradient = torch::randn({64, 2, 8}) + 0.5;
      gradient.select(1, 1).mul_(step % 25 == 0 ? 3e-4 : 0);
      return gradient;
    });
    EXPECT_LT(relative_gap(narrow.select(1, 0), wide.select(1, 0)), 0.08);
    EXPECT_LT(relative_gap(narrow.select(1, 1), wide.select(1, 1)), 0.15);
  });
}

TEST(SmallState, TheSecondMomentForgetsASpike) {
  on_ranks(1, On::native, [](const World& world) {
    // Each step takes a thousandth off the moment, which is far less than a level.
    const auto [narrow, wide] = travelled(world, torch::zeros({1024}), 1e-3, 2000, [](int step) {
      return (torch::randn({1024}) + 1) * (step == 10 ? torch::rand({1024}) * 300 : torch::ones({1024}));
    });
    EXPECT_LT(relative_gap(narrow, wide), 0.05);
    EXPECT_NEAR((narrow.mean() / wide.mean()).item<double>(), 1, 0.01);
  });
}

TEST(SmallState, UpdatesFarBelowTheResidualAddUp) {
  on_ranks(1, On::native, [](const World& world) {
    // A level of these weights is 30 times the rate. They start just below a tie between two bf16 values.
    const Tensor start = torch::full({4096}, 1 + 0x1p-8 - 0x1p-14);
    const auto [narrow, wide] = travelled(world, start, 1e-6, 600, [](int) { return -torch::ones({4096}); });
    EXPECT_NEAR(narrow.mean().item<double>(), wide.mean().item<double>(), 1e-5);
    EXPECT_LT((narrow - wide).abs().max().item<double>(), 1.5e-4);
  });
}

TEST(SmallState, AnOutlierDoesNotStallItsBlock) {
  on_ranks(1, On::native, [](const World& world) {
    const auto [narrow, wide] = travelled(world, torch::zeros({64}), 1e-3, 200, [](int step) {
      const Tensor gradient = torch::full({64}, 1e-5);
      if (step == 5) gradient[0].fill_(1e3);
      return gradient;
    });
    EXPECT_LT(relative_gap(narrow, wide), 0.1);
  });
}

TEST(SmallState, RoundingStaysUnbiasedWhenTheStateIsClearedAfterEachStep) {
  on_ranks(1, On::native, [](const World& world) {
    Given given(world, small(), torch::full({4096}, 1.5), optim::AdamWOptions(2e-6).weight_decay(0));
    for (int step = 0; step < 300; ++step) {
      given.step(torch::ones({4096}));
      given.engine.optimizer().state().clear();
    }
    EXPECT_LT((given.master() - (1.5 - 6e-4)).abs().max().item<double>(), 1.5e-4);
  });
}

TEST(SmallState, WithoutAnEpsilonThePaddingDoesNotStopItsBlock) {
  on_ranks(1, On::native, [](const World& world) {
    Given given(world, small(), torch::zeros({5}), optim::AdamWOptions(0.01).weight_decay(0).eps(0));
    for (int step = 0; step < 10; ++step) given.step(torch::ones({5}));
    EXPECT_TRUE(given.master().allclose(torch::full({5}, -0.1), 0.1));
  });
}

TEST(SmallState, OtherOptimizersAndDoublesAreRefusedByName) {
  on_ranks(2, On::native, [](const World& world) {
    const auto net = std::make_shared<Net>();
    const auto refused = [&](optim::Optimizer&& optimizer, const Options& options,
                             const std::vector<std::string>& phrases) {
      expect_error<std::invalid_argument>([&] { NetEngine(net, std::move(optimizer), world, options); },
                                          phrases);
    };
    refused(optim::RMSprop(net->parameters()), small(), {"state_bits=8", "RMSprop"});
    refused(adamw(net->parameters()), {.state_bits = 16}, {"8 or 32, not 16"});
    refused(adamw(net->parameters()), {.gradient_bits = 8}, {"16 or 32, not 8"});
    net->to(torch::kDouble);
    refused(adamw(net->parameters()), {.gradient_bits = 16}, {"w0 is float64", "gradient_bits=16"});
  });
}

class SmallStateEverywhere : public Everywhere {};
RUN_EVERYWHERE(SmallStateEverywhere, On::native, On::sim);

TEST_P(SmallStateEverywhere, EachOptionStaysNearOneProcessInEachPrecision) {
  loop.options.max_grad_norm = 0.2;
  loop.options.offload = Offload::all;
  loop.micros = [](int) { return 2; };
  loop.hint = false;
  run(
      [&](const World& world) {
        for (const Precision precision : {Precision::fp32, Precision::bf16, Precision::fp16}) {
          for (const auto& [state, gradient] : {std::pair(8, 32), {32, 16}, {8, 16}}) {
            loop.options.precision = precision;
            loop.options.state_bits = state;
            loop.options.gradient_bits = gradient;
            loop.tolerance = precision == Precision::bf16 ? 8e-3 : state == 8 ? 3e-3 : 1e-3;
            loop.expect_matches_one_process(world);
          }
        }
      },
      3);
}

TEST_P(SmallStateEverywhere, ASkippedStepLeavesNoTrace) {
  run([&](const World& world) {
    const std::array nets{std::make_shared<Net>(), std::make_shared<Net>()};
    std::array engines{wrap(nets[0], world, small(loop.options)), wrap(nets[1], world, small(loop.options))};
    for (NetEngine& engine : engines) train(engine, world.rank(), 0, 2);
    engines[0].backward(engines[0].forward(batch({})) * (world.rank() == 1 ? NAN : 1));
    EXPECT_FALSE(engines[0].step().applied());
    for (NetEngine& engine : engines) train(engine, world.rank(), 2, 4);
    expect_close(engines[0].master_weights(), engines[1].master_weights(), 0);
  });
}

TEST_P(SmallStateEverywhere, ManySmallGradientsAreNotLostInALargeSum) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>(0);
    const Tensor weight = net->register_parameter("w", torch::zeros({512}));
    NetEngine engine(net, optim::SGD(net->parameters(), 1), world, small(loop.options));
    const Tensor terms = torch::linspace(1e-3, 1.9e-3, 512).to(world.device(), torch::kBFloat16);
    engine.backward(weight.sum());
    // Each term is under half of a level of the sum.
    for (int pass = 0; pass < 200; ++pass) engine.backward((weight * terms).sum());
    engine.step();
    const Tensor gap = engine.master_weights().at("w") + 1 + 200 * terms.cpu().to(torch::kFloat);
    EXPECT_NEAR(gap.mean().item<double>(), 0, 0.015);
  });
}

/// Rank 0 alone has a gradient, so that no sum depends on the number of ranks.
struct Resumable {
  Resumable(const World& world, const Options& options, double momentum)
      : engine(momentum < 0
                   ? NetEngine(net, adamw(net->parameters()), world, options)
                   : NetEngine(net, optim::SGD(net->parameters(), optim::SGDOptions(0.01).momentum(momentum)),
                               world, options)),
        share(world.rank() == 0 ? 1 : 0) {}

  void train(int from, int to) {
    for (int step = from; step < to; ++step) {
      for (int micro = 0; micro < 2; ++micro)
        engine.backward(engine.forward(batch({0, step, micro})), {.weight = share});
      engine.step();
    }
  }

  std::shared_ptr<Net> net = std::make_shared<Net>(3, 0, 50);
  NetEngine engine;
  double share;
};

TEST(SmallCheckpoints, ResumeBitForBitOnAnyRanksAndBuckets) {
  for (const auto& [precision, momentum] :
       {std::pair(Precision::bf16, -1.0), {Precision::bf16, 0.0}, {Precision::fp32, 0.9}}) {
    const Scratch scratch;
    const auto launch = [&, precision = precision, momentum = momentum](
                            int ranks, On on, const Options& options, const auto& body) {
      on_ranks(ranks, on, [&](const World& world) {
        Resumable run(world, small(options, precision), momentum);
        body(run);
      });
    };
    launch(2, On::sim, {.stage = 3, .bucket_bytes = 1024, .offload = Offload::all}, [&](Resumable& run) {
      run.train(0, 3);
      run.engine.save(scratch / "middle", "null", {.wait = false}).wait();
    });
    const auto finish = [&](Resumable& run, int from) {
      if (from > 0) run.engine.load(scratch / "middle");
      run.train(from, 6);
      if (from == 0) return static_cast<void>(run.engine.save(scratch / "end"));
      const auto reached = run.engine.master_weights();
      const auto working = weights_of(*run.net);
      run.engine.load(scratch / "end");
      expect_close(reached, run.engine.master_weights(), 0);
      Net plain(3, 1, 50);
      plain.to((*run.net)["w0"].scalar_type());
      load_weights(plain, scratch / "end");
      expect_close(weights_of(plain), working, 0);
    };
    launch(1, On::sim, {}, [&](Resumable& run) { finish(run, 0); });
    launch(3, On::sim, {.bucket_bytes = 3000}, [&](Resumable& run) { finish(run, 3); });
  }
}

TEST(SmallCheckpoints, StoreTheSmallFormAndConvertBothWays) {
  const Scratch scratch;
  on_ranks(3, On::native, [&](const World& world) {
    // A weight is several chunks of a file.
    const auto make = [&](const Options& options) {
      const auto net = std::make_shared<Net>(2, 0, 1203);
      return NetEngine(net, adamw(net->parameters()), world, options);
    };
    NetEngine narrow = make(small({.bucket_bytes = 1 << 26}));
    NetEngine wide = make({.precision = Precision::bf16});
    train(narrow, world.rank(), 0, 2);
    narrow.save(scratch / "narrow");
    wide.load(scratch / "narrow");
    expect_close(wide.master_weights(), narrow.master_weights(), 0);
    wide.save(scratch / "wide");

    NetEngine again = make(small());
    again.load(scratch / "wide");
    expect_close(again.master_weights(), narrow.master_weights(), 0);
    const auto moment = [](NetEngine& engine) {
      return first_slot(engine.optimizer(), engine.optimizer().param_groups()[0].params()[2])->clone();
    };
    EXPECT_GT(moment(narrow).abs().sum().item<double>(), 0);
    EXPECT_TRUE(moment(again).equal(moment(narrow)));

    for (const auto& [name, version, each] : {std::tuple("narrow", 5, 5.125), {"wide", 2, 12.0}}) {
      const Manifest manifest = Manifest::read(scratch / name);
      double bytes = 0;
      for (const SavedFile& file : manifest.files) bytes += static_cast<double>(file.bytes);
      EXPECT_EQ(manifest.version, version);
      EXPECT_NEAR(bytes / (1203 * (1203 + kWidth + 2)), each, 0.1);
    }
  });
}

class SmallStateOnCards : public OnStandInCards {};

TEST_F(SmallStateOnCards, OffloadMovesUnderHalfTheBytes) {
  on_ranks(1, On::native, [](const World& world) {
    const auto moved = [] {
      return machine().counts.moved[0][cards::kHost] + machine().counts.moved[cards::kHost][0];
    };
    const auto in_a_step = [&](const Options& options) {
      const auto net = std::make_shared<Net>(3, 0, 1024);
      NetEngine engine(net, adamw(net->parameters()), world, options);
      train(engine, 0, 0, 1);
      const std::int64_t before = moved();
      train(engine, 0, 1, 2);
      return static_cast<double>(moved() - before) / (1024 * (2 * 1024 + kWidth + 3));
    };
    // The state goes both ways, and so do the gradients.
    EXPECT_NEAR(in_a_step({.precision = Precision::bf16, .offload = Offload::all}), 2 * (10 + 4), 0.1);
    EXPECT_NEAR(in_a_step(small({.offload = Offload::all})), 2 * (3.125 + 2), 0.1);
  });
}

TEST(SmallState, HoldsWhatIsEstimated) {
  on_ranks(2, On::native, [](const World& world) {
    const auto net = std::make_shared<Net>(5, 0, 1024);
    NetEngine engine(net, adamw(net->parameters()), world, small());
    train(engine, world.rank(), 0, 1);
    constexpr std::int64_t kCount = 1024 * (4 * 1024 + kWidth + 5);
    const Memory planned =
        estimate(kCount, {.ranks = 2, .precision = Precision::bf16, .state_bits = 8, .gradient_bits = 16});
    for (const Memory& memory : {planned, engine.memory()}) {
      EXPECT_NEAR(2.0 * static_cast<double>(memory.optimizer) / kCount, 3.125, 0.01);
      EXPECT_NEAR(2.0 * static_cast<double>(memory.gradients) / kCount, 2, 0.01);
    }
  });
}

}  // namespace

// Ranks that make different numbers of passes in a step.
#include "tests/support/everywhere.h"

namespace {

using namespace shardline;

class Uneven : public Everywhere {
 protected:
  struct Program {
    std::array<int, 3> passes;  ///< They move on by one rank in each step.
    bool weighted = false;
    bool plain = false;  ///< With torch's own clipping.
  };

  Uneven() { loop.options.uneven = true; }

  static void expect_one_process(const World& world, Options options, const Program& program,
                                 double tolerance = 2e-5) {
    constexpr double kMaxNorm = 0.1;
    const auto net = std::make_shared<Net>();
    Net reference;
    // Only a rank's second pass uses the last layer.
    net->body = reference.body = [](Net& n, const Tensor& x, const At& at) {
      return loss_of(at.micro == 1 ? n.route({0, 1, 3}, x) : n.route({0, 1, 2}, x));
    };
    if (program.plain) net->body = reference.body = Net().body;
    if (!program.plain) options.max_grad_norm = kMaxNorm;
    NetEngine engine = wrap(net, world, options);
    auto optimizer = adamw(reference.parameters());
    for (int step = 0; step < 4; ++step) {
      double total = program.weighted ? 0 : 3;
      for (int rank = 0; rank < 3; ++rank) {
        const int count = program.passes.at((rank + step) % 3);
        for (int micro = 0; micro < count; ++micro) {
          const At at{rank, step, micro};
          const double weight = program.weighted ? 1 + micro + rank : 1;
          total += program.weighted ? weight : 0;
          (weight * reference.forward(batch(at), at)).backward();
          if (rank != world.rank()) continue;
          const Tensor loss = engine.forward(batch(at), at);
          program.plain ? loss.backward()
                        : engine.backward(loss, {micro + 1 == count,
                                                 program.weighted ? std::optional(weight) : std::nullopt});
        }
      }
      for (const Tensor& each : reference.parameters()) {
        if (each.grad().defined()) each.grad().div_(total);
      }
      const double norm = torch::nn::utils::clip_grad_norm_(reference.parameters(), kMaxNorm);
      if (program.plain) {
        EXPECT_NEAR(torch::nn::utils::clip_grad_norm_(net->parameters(), kMaxNorm), norm, 1e-4);
      }
      engine.step();
      optimizer.step();
      optimizer.zero_grad();
    }
    expect_close(weights_of(*net), weights_of(reference), tolerance);
  }
};
RUN_EVERYWHERE(Uneven, On::native, On::sim);

TEST_P(Uneven, AnyNumberOfPassesGivesOneProcesssWeights) {
  run(
      [&](const World& world) {
        expect_one_process(world, loop.options, {{0, 1, 3}, true});
        expect_one_process(world, loop.options, {{0, 0, 2}});
        expect_one_process(world, loop.options, {{0, 0, 0}});
        expect_one_process(world, loop.options, {{1, 2, 4}, false, true});
        Options all = loop.options;
        all.precision = Precision::fp16;
        all.offload = Offload::all;
        all.overlap = Overlap::full;
        all.gradient_bits = 16;
        expect_one_process(world, all, {{0, 1, 2}}, 1e-3);
      },
      3);
}

TEST_P(Uneven, OneRankReadsTheNormOfAllPasses) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>(1);
    NetEngine engine = wrap(net, world, loop.options);
    for (int micro = 0; micro < 1 + 2 * world.rank(); ++micro)
      engine.backward((*net)["b0"].sum(), {.last = false});
    if (world.rank() == 0) {
      EXPECT_NEAR((*net)["b0"].grad().norm().item<double>(), 2 * std::sqrt(kWidth), 1e-5);
    }
    EXPECT_NEAR(engine.step().grad_norm(), 2 * std::sqrt(kWidth), 1e-5);
  });
}

TEST_P(Uneven, ClippingCoversALayerThatOnlyAnotherRanksLaterPassUses) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>(3);
    NetEngine engine = wrap(net, world, loop.options);
    const Tensor unused = (*net)["w2"].clone();
    for (int micro = 0; micro <= world.rank(); ++micro)
      engine.backward((*net)["b" + std::to_string(micro)].sum());
    EXPECT_NEAR(torch::nn::utils::clip_grad_norm_(net->parameters(), 1), std::sqrt(1.25 * kWidth), 1e-5);
    (*net)["w2"].grad().clamp_(-1, 1);
    EXPECT_NEAR(engine.step().grad_norm(), 1, 1e-5);
    EXPECT_TRUE((*net)["w2"].equal(unused));
  });
}

TEST_P(Uneven, AnEditThatComesBeforeAnotherRanksPassThrows) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>(1);
    NetEngine engine = wrap(net, world, loop.options);
    engine.backward((*net)["b0"].sum());
    if (world.rank() == 1) {
      EXPECT_GT((*net)["b0"].grad().norm().item<double>(), 0);
      engine.backward((*net)["b0"].sum());
    }
    (*net)["b0"].grad().mul_(0.5);
    expect_error<RankError>([&] { engine.step(); }, {"between two backward calls", "max_grad_norm"});
  });
}

TEST_P(Uneven, TwoEnginesInOneBackwardThrow) {
  run([&](const World& world) {
    const std::array nets{std::make_shared<Net>(1), std::make_shared<Net>(1)};
    std::array engines{wrap(nets[0], world, loop.options), wrap(nets[1], world)};
    expect_error<std::exception>([&] { engines[0].backward(((*nets[0])["b0"] * (*nets[1])["b0"]).sum()); },
                                 {"two engines", "uneven=True"});
  });
}

TEST_P(Uneven, WithoutTheOptionTheErrorNamesIt) {
  run([&](const World& world) {
    NetEngine engine = wrap(std::make_shared<Net>(), world, {.stage = loop.options.stage});
    expect_error<RankError>(
        [&] {
          for (int micro = 0; micro <= world.rank(); ++micro)
            engine.backward(engine.forward(batch({})), {.last = false});
          engine.step();
        },
        {"uneven=True"});
  });
}

}  // namespace

#include <c10/core/CPUAllocator.h>

#include <fstream>

#include "tests/sim/accelerator.h"
#include "tests/support/everywhere.h"

namespace {

using shardline::Memory;
using shardline::Precision;
using shardline::World;

std::int64_t count_of(const Net& net) {
  std::int64_t count = 0;
  for (const Tensor& parameter : net.parameters()) count += parameter.numel();
  return count;
}

std::int64_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

class Holdings : public Everywhere {};
RUN_EVERYWHERE(Holdings, On::native, On::sim);

TEST_P(Holdings, FollowTheFormulaAndTheEstimate) {
  run(
      [&](const World& world) {
        // In bytes for each byte of the weights: whole weights and gradients, or a quarter of the weights.
        const bool whole = loop.options.stage == 1;
        const double copies = std::array{2.0, 1.0, 0.25}.at(loop.options.stage - 1);
        for (const auto& [precision, formula] :
             {std::pair(Precision::fp32, 4 * copies + (whole ? 8.0 : 12.0) / 4),
              {Precision::bf16, 2 * copies + 14.0 / 4},
              {Precision::fp16, 2 * copies + 16.0 / 4}}) {
          const auto net = std::make_shared<Net>(40, 0, 128);
          NetEngine engine = wrap(
              net, world, {.stage = loop.options.stage, .precision = precision, .bucket_bytes = 64 << 10});
          train(engine, world.rank(), 0, 2);
          const Memory held = engine.memory();
          const Memory guess = shardline::estimate(count_of(*net), {.ranks = 4,
                                                                    .stage = loop.options.stage,
                                                                    .precision = precision,
                                                                    .bucket_bytes = 64 << 10,
                                                                    .on_cpu = world.device().is_cpu()});
          // A GPU maps memory in units far larger than these buckets.
          if (testing_gpu() && loop.options.stage == 3) continue;
          EXPECT_NEAR(static_cast<double>(held.total - held.scratch) / static_cast<double>(count_of(*net)),
                      formula, 0.02 * formula);
          if (!testing_gpu()) {  // there, each bucket's partial sums outweigh buckets this small
            EXPECT_NEAR(static_cast<double>(guess.total) / static_cast<double>(held.total), 1, 0.05);
          }
          if (world.device().type() == sim::kType) {
            EXPECT_NEAR(static_cast<double>(sim::allocated_bytes()) / static_cast<double>(held.total), 1,
                        loop.options.stage == 3 ? 0.06 : 0.001);  // the cache is not always full
          }
        }
      },
      4);
}

TEST_P(Holdings, AFrozenLayerCostsNoStateUntilItThaws) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>(4, 0, 64);
    for (const char* name : {"w1", "w2", "w3"}) (*net)[name].requires_grad_(false);
    NetEngine engine = wrap(net, world, loop.options);
    train(engine, world.rank(), 0, 2);
    const Memory frozen = engine.memory();
    (*net)["w2"].requires_grad_(true);
    train(engine, world.rank(), 2, 4);
    EXPECT_EQ(engine.memory().optimizer - frozen.optimizer, 64 * 64 * 8 / 2);
    EXPECT_LT(frozen.optimizer, 64 * 64 * 8 / 2);
  });
}

TEST(Pool, ShrinksBackOnceTheOrderOfGradientsIsLearnt) {
  on_ranks(2, On::gloo, [](const World& world) {
    const auto net = std::make_shared<Net>(12);
    net->body = [](Net& n, const Tensor& x, const At&) {
      return loss_of(n.route({10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0}, x));
    };
    const auto in_order = std::make_shared<Net>(12);
    std::array engines{wrap(net, world, {.bucket_bytes = 640}), wrap(in_order, world, {.bucket_bytes = 640})};
    for (NetEngine& engine : engines) train(engine, world.rank(), 0, 1);
    EXPECT_GT(engines[0].memory().scratch, engines[1].memory().scratch + 4000);
    for (NetEngine& engine : engines) train(engine, world.rank(), 1, 4);
    EXPECT_LE(engines[0].memory().scratch, engines[1].memory().scratch);
  });
}

TEST(Pool, DoesNotGrowForAnUnusedTensorInEachLayer) {
  on_ranks(2, On::native, [](const World& world) {
    const auto scratch_with = [&](bool biases) {
      const auto net = std::make_shared<Net>(24);
      net->body = [biases](Net& n, Tensor x, const At&) {
        for (int i = 0; i < 24; ++i) x = biases ? n.layer(i, x) : x.mm(n["w" + std::to_string(i)]).tanh();
        return loss_of(x);
      };
      NetEngine engine = wrap(net, world, {.bucket_bytes = 1280});
      train(engine, world.rank(), 0, 3);
      return engine.memory().scratch;
    };
    EXPECT_EQ(scratch_with(false), scratch_with(true));
  });
}

TEST(Allocations, OneThatFailsInAStepChangesNothing) {
  on_ranks(2, On::sim, [](const World& world) {
    std::array nets{std::make_shared<Net>(4, 0, 64), std::make_shared<Net>(4, 0, 64)};
    for (const auto& net : nets) {
      // The state of a layer that thaws is allocated in its first step.
      (*net)["w2"].requires_grad_(false);
      NetEngine engine = wrap(net, world);
      train(engine, world.rank(), 0, 1);
      (*net)["w2"].requires_grad_(true);
      engine.backward(engine.forward(batch({world.rank(), 1})));
      if (net == nets[0]) {
        const auto before = weights_of(*net);
        if (world.rank() == 1) sim::set_capacity(sim::allocated_bytes() + 4096);
        expect_error<std::exception>([&] { engine.step(); }, {"memory"});
        sim::set_capacity(1 << 30);
        expect_close(weights_of(*net), before, 0);
      }
      engine.step();
    }
    expect_close(weights_of(*nets[0]), weights_of(*nets[1]), 0);
  });
}

TEST(Allocations, ASteadyStepMakesNone) {
  on_ranks(2, On::sim, [](const World& world) {
    const auto allocations_in = [](const std::function<void()>& work) {
      work();
      const std::int64_t before = sim::allocations();
      work();
      return sim::allocations() - before;
    };
    const auto net = std::make_shared<Net>();
    net->to(world.device());
    const Tensor x = batch({}).to(world.device());
    const std::int64_t of_the_model = allocations_in([&] {
      net->forward(x).backward();
      net->zero_grad();
    });
    NetEngine engine = wrap(net, world);
    EXPECT_EQ(of_the_model, allocations_in([&] {
                engine.backward(engine.forward(x));
                engine.step();
              }));
  });
}

TEST(LargerModel, ThatFailsUnshardedTrainsOnFourDevicesAtNineTenthsOfThePlannedSize) {
  on_ranks(4, On::sim, [](const World& world) {
    constexpr std::int64_t kCapacity = 64'000'000;
    constexpr std::int64_t kSide = 256;
    std::int64_t planned = 0;
    while (shardline::estimate(planned + 10'000, {.ranks = 4}).total <= kCapacity) planned += 10'000;
    const auto layers = static_cast<int>(2 + 92 * planned / 100 / (kSide * kSide));
    sim::set_capacity(kCapacity);
    {
      Net unsharded(layers, 0, kSide);
      ASSERT_GE(count_of(unsharded), 0.9 * static_cast<double>(planned));
      unsharded.to(world.device());
      auto optimizer = adamw(unsharded.parameters());
      EXPECT_THROW((unsharded.forward(batch({}).to(world.device())).backward(), optimizer.step()),
                   c10::OutOfMemoryError);
    }
    const auto net = std::make_shared<Net>(layers, 0, kSide);
    net->to(world.device());  // wrapping must not hold it twice
    NetEngine engine(net, adamw(net->parameters()), world);
    const auto before = engine.forward(batch({})).item<double>();
    train(engine, world.rank(), 0, 3);
    EXPECT_LT(engine.forward(batch({})).item<double>(), before);
  });
}

TEST(Leaks, EnginesLeaveNoThreadsDescriptorsOrMemory) {
  for (const On on : {On::gloo, On::sim}) {
    on_ranks(2, on, [](const World& world) {
      const auto held = [&] {
        {
          NetEngine engine = wrap(std::make_shared<Net>(), world);
          train(engine, world.rank(), 0, 2);
        }
        std::this_thread::sleep_for(std::chrono::milliseconds(100));  // a joined thread lingers in /proc
        return std::array{entries_in("/proc/self/task"), entries_in("/proc/self/fd"), sim::allocated_bytes()};
      };
      const auto first = held();
      for (int round = 0; round < 5; ++round) {
        // It may hold less: a connection of the rendezvous can close late.
        const auto now = held();
        for (std::size_t kind = 0; kind < now.size(); ++kind) EXPECT_LE(now.at(kind), first.at(kind));
      }
    });
  }
}

TEST(Leaks, ResidentMemoryIsFlatOverFiveThousandSteps) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "the sanitizer holds on to freed memory";
#endif
  on_ranks(2, On::native, [](const World& world) {
    const auto resident_pages = [] {
      std::int64_t pages = 0;
      std::ifstream("/proc/self/statm") >> pages >> pages;
      return pages;
    };
    NetEngine engine = wrap(std::make_shared<Net>(2), world, {.bucket_bytes = 1024});
    train(engine, world.rank(), 0, 500);
    const std::int64_t before = resident_pages();
    train(engine, world.rank(), 500, 5500);
    EXPECT_LT(resident_pages() - before, 64);
  });
}

TEST(CpuGradients, TakeTurnsInOneBlockUnlessTheUserKeepsThem) {
  on_ranks(1, On::gloo, [](const World& world) {
    const auto net = std::make_shared<Net>(6, 0, 400);
    NetEngine engine = wrap(net, world, {.bucket_bytes = 1 << 20});
    std::set<const void*> addresses;
    std::vector<std::pair<Tensor, double>> kept;
    bool keeps = false;
    for (const char* name : {"w1", "w2", "w3", "w4", "w5"}) {
      (*net)[name].register_hook([&](const Tensor& gradient) {
        addresses.insert(gradient.const_data_ptr());
        if (keeps) kept.emplace_back(gradient, gradient.sum().item<double>());
      });
    }
    train(engine, 0, 0, 3);
    EXPECT_EQ(addresses.size(), 1);
    keeps = true;
    train(engine, 0, 3, 5);
    ASSERT_EQ(kept.size(), 10);
    for (const auto& [gradient, sum] : kept) EXPECT_EQ(gradient.sum().item<double>(), sum);
  });
}

TEST(CpuGradients, TheirAllocatorCanBeTurnedOff) {
  on_ranks(1, On::gloo, [](const World& world) {
    for (const bool recycles : {false, true}) {
      ::setenv("SHARDLINE_RECYCLE_GRADIENTS", recycles ? "1" : "0", 1);
      const NetEngine engine = wrap(std::make_shared<Net>(2, 0, 400), world);
      EXPECT_EQ(c10::GetCPUAllocator() != c10::GetDefaultCPUAllocator(), recycles);
    }
  });
}

TEST(FrozenBuckets, TakeNoScratchUntilTheyAreThawed) {
  on_ranks(2, On::sim, [](const shardline::World& world) {
    static constexpr std::int64_t kWide = 128;
    Loop loop;
    loop.options = {.bucket_bytes = 4 * kWide * kWide, .offload = shardline::Offload::all};
    loop.model = [] {
      auto net = std::make_shared<Net>(4, 0, kWide);
      for (const char* name : {"w1", "w2", "w3"}) (*net)[name].requires_grad_(false);
      return net;
    };
    NetEngine engine = wrap(loop.model(), world, loop.options);
    train(engine, world.rank(), 0, 2);
    EXPECT_LT(engine.memory().scratch, 2 * loop.options.bucket_bytes);

    loop.steps = 6;
    loop.after_step = [](Net& net, Optimizer&, int step) {
      for (const char* name : {"w1", "w2", "w3"}) net[name].requires_grad_(step >= 1);
    };
    loop.expect_matches_one_process(world);
  });
}

}  // namespace

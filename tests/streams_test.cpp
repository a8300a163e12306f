// The schedule on the simulated accelerator. Every test here also fails on any race.
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "engine/internals/torch_internals.h"
#include "tests/sim/accelerator.h"
#include "tests/support/everywhere.h"

namespace {

using shardline::Overlap;
using shardline::World;

/// What a user does to go from one stream to another.
void hand_over(c10::Stream from, c10::Stream to) {
  c10::Event event(sim::kType);
  event.record(from);
  event.block(to);
}

c10::Stream default_stream(c10::Device device) { return c10::Stream(c10::Stream::DEFAULT, device); }

TEST(Simulator, ReportsAMissingWaitAndAnEarlyFreeButNotTheirFixes) {
  on_ranks(1, On::sim, [](const World& world) {
    const c10::Stream side = sim::new_stream(world.device());
    for (const bool waits : {false, true}) {
      for (const bool records : {false, true}) {
        Tensor values = torch::ones({8}, world.device());
        if (waits) hand_over(default_stream(world.device()), side);
        if (records) values.record_stream(side);
        {
          const c10::StreamGuard on_side(side);
          values.add_(1);
        }
        EXPECT_EQ(sim::take_races().empty(), waits);
        values.reset();
        EXPECT_EQ(sim::take_races().empty(), records);
      }
    }
  });
}

class Streams : public Everywhere {};
RUN_EVERYWHERE(Streams, On::sim);

TEST_P(Streams, TheHostNeverWaitsForTheDevice) {
  run([&](const World& world) {
    for (const auto precision : {shardline::Precision::fp32, shardline::Precision::fp16}) {
      loop.options.precision = precision;
      loop.options.max_grad_norm = 1;
      NetEngine engine = wrap(std::make_shared<Net>(), world, loop.options);
      const std::int64_t waits = sim::host_waits();
      train(engine, world.rank(), 0, 4);
      EXPECT_EQ(sim::host_waits(), waits);
    }
  });
}

TEST_P(Streams, WeightsThatAreWrittenInEveryStepAreComparedWithoutAWait) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>();
    NetEngine engine = wrap(net, world, loop.options);
    std::int64_t waits = 0;
    for (int step = 0; step < 5; ++step) {
      if (step == 1) waits = sim::host_waits();
      (*net)["w1"].detach().clamp_(step == 4 ? -0.01 * world.rank() : -1, 1);
      train(engine, world.rank(), step, step + 1);
    }
    EXPECT_EQ(sim::host_waits(), waits);
    sim::synchronize(world.device());
    expect_error<shardline::RankError>([&] { train(engine, world.rank(), 5, 6); }, {"w1", "earlier step"});
  });
}

TEST_P(Streams, ClippingByHandNeitherWaitsNorGathers) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>();
    NetEngine engine = wrap(net, world, loop.options);
    train(engine, world.rank(), 0, 1);
    engine.backward(engine.forward(batch({world.rank(), 1})));
    const std::int64_t waits = sim::host_waits();
    const std::int64_t held = engine.memory().total;
    std::vector<Tensor> gradients;
    for (const Tensor& parameter : net->parameters()) gradients.push_back(parameter.grad());
    // What Python's clip_grad_norm_ does. LibTorch's reads the norm on the host to return it.
    at::_foreach_mul_(gradients, torch::stack(at::_foreach_norm(gradients)).norm().reciprocal() * 0.01);
    EXPECT_EQ(engine.memory().total, held);
    const shardline::StepResult result = engine.step();
    EXPECT_EQ(sim::host_waits(), waits);
    EXPECT_NEAR(result.grad_norm(), 0.01, 1e-6);
  });
}

TEST_P(Streams, AResultIsReadOnlyOnceItHasArrived) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>();
    NetEngine engine = wrap(net, world, loop.options);
    engine.backward((*net)["b0"].sum());
    EXPECT_NEAR(engine.step().grad_norm(), std::sqrt(kWidth), 1e-5);
  });
}

TEST_P(Streams, TheEngineWorksOnAStreamThatIsNotTheDefault) {
  run([&](const World& world) {
    const c10::StreamGuard on_side(sim::new_stream(world.device()));
    loop.expect_matches_one_process(world);
  });
}

TEST_P(Streams, BackwardAndStepMayComeFromDifferentStreams) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>();
    NetEngine engine = wrap(net, world, loop.options);
    const c10::Stream side = sim::new_stream(world.device());
    for (int step = 0; step < 3; ++step) {
      engine.backward(engine.forward(batch({world.rank(), step})), {.last = false});
      const c10::StreamGuard on_side(side);
      engine.step();
    }
  });
}

TEST_P(Streams, GradientsProducedOnSeveralStreamsMatchOneProcess) {
  use_body(
      [](Net& net, const Tensor& x, const At&) {
        if (x.is_cpu()) return loss_of(net.route({0, 1, 2, 3}, x));
        static const c10::Stream side = sim::new_stream(x.device());
        Tensor hidden = net.layer(0, x);
        hand_over(default_stream(x.device()), side);
        hidden.record_stream(side);
        {
          const c10::StreamGuard on_side(side);
          hidden = net.route({1, 2}, hidden);
        }
        hand_over(side, default_stream(x.device()));
        hidden.record_stream(default_stream(x.device()));
        return loss_of(net.layer(3, hidden));
      },
      [](Net& net) { net.into_bucket = true; });
  loop.options.bucket_bytes = 2048;
  expect_match();
}

TEST_P(Streams, SmallGradientsOutliveTheirSharedLaunchOnAnotherStream) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>();
    loop.options.bucket_bytes = 1 << 16;
    NetEngine engine = wrap(net, world, loop.options);
    const c10::Stream side = sim::new_stream(world.device());
    for (int micro = 0; micro < 3; ++micro) {
      // A bucket that lacks a gradient is finished by the caller, and not by autograd's hook.
      const Tensor loss = loss_of(net->route({0, 1, 2}, engine.place(batch({world.rank(), 0, micro}))));
      hand_over(default_stream(world.device()), side);
      const c10::StreamGuard on_side(side);
      engine.backward(loss, {.last = false});
    }
    engine.step();
  });
}

TEST_P(Streams, FullOverlapWaitsAtEachUseAlsoThroughAnOlderViewOrAPointer) {
  run([&](const World& world) {
    loop.options.overlap = Overlap::full;
    const auto net = std::make_shared<Net>();
    NetEngine engine = wrap(net, world, loop.options);
    const Tensor view = (*net)["w3"].detach().t();
    net->body = [&](Net& n, const Tensor& x, const At&) {
      return loss_of(n.route({0, 1, 2, 3}, x.mm(view)));
    };
    train(engine, world.rank(), 0, 4);
    EXPECT_EQ(sim::take_races().size(), 0);

    view.sum();
    if (shardline::internals::sees_pointers()) {
      const void* pointer = (*net)["b3"].data_ptr();
      sim::begin_kernel(world.device(), "a kernel that is no operator");
      sim::access(pointer, 4, false);
    }
    EXPECT_EQ(sim::take_races().size(), 0);

    // The documented blind spot shows that the gathers really are still under way. Stage 3 has none.
    train(engine, world.rank(), 4, 5);
    const auto read_by_const_pointer = [&] {
      sim::begin_kernel(world.device(), "a kernel that takes a const pointer");
      sim::access(view.const_data_ptr(), 4, false);
    };
    read_by_const_pointer();
    EXPECT_EQ(sim::take_races().empty(), loop.options.stage == 3);
    engine.wait_for_parameters();
    read_by_const_pointer();
  });
}

TEST_P(Streams, ASideStreamWaitsForTheGatherAlsoOnceBackwardHasBegun) {
  run([&](const World& world) {
    loop.options.overlap = Overlap::full;
    const auto net = std::make_shared<Net>();
    NetEngine engine = wrap(net, world, loop.options);
    const c10::Stream side = sim::new_stream(world.device());
    train(engine, world.rank(), 0, 1);
    hand_over(default_stream(world.device()), side);
    engine.backward(engine.forward(batch({})));
    {
      const c10::StreamGuard on_side(side);
      (*net)["w3"].detach().sum();
    }
    hand_over(side, default_stream(world.device()));
  });
}

TEST_P(Streams, AProfileWaitsForTheLastGatherBeforeItReadsItsEvents) {
  run([&](const World& world) {
    loop.options.overlap = Overlap::full;
    NetEngine engine = wrap(std::make_shared<Net>(), world, loop.options);
    EXPECT_EQ(engine.profile([&] { train(engine, world.rank(), 0, 2); }).summary().steps, 2);
  });
}

TEST_P(Streams, DroppingTheEngineWaitsForAStreamThatDidNotAllocateItsBuckets) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>();
    NetEngine engine = wrap(net, world, loop.options);
    train(engine, world.rank(), 0, 1);
    const c10::StreamGuard on_side(sim::new_stream(world.device()));
    // Autograd's own gradients would arrive on the first stream.
    (*net)["b0"].mutable_grad() = torch::ones({kWidth}, world.device());
    engine.backward(torch::ones({}, world.device()).requires_grad_(), {.last = false});
  });
}

TEST_P(Streams, DroppingTheEngineInMidFlightFreesNothingInUse) {
  run([&](const World& world) {
    NetEngine engine = wrap(std::make_shared<Net>(), world, loop.options);
    engine.backward(engine.forward(batch({})));
  });
  run(
      [&](const World& world) {
        const auto net = std::make_shared<Net>();
        NetEngine engine = wrap(net, world, loop.options);
        engine.backward(engine.forward(batch({})));
        const c10::StreamGuard on_side(sim::new_stream(world.device()));
        engine.backward((*net)["b0"].sum() * NAN, {.last = false});
        net->zero_grad();
        engine.backward((*net)["b0"].sum(), {.last = false});
        engine.step();
      },
      1);
}

}  // namespace

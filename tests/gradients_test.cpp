// What users do to p.grad and to weights. differential_test.cpp mixes the reads and edits at random.
#include <torch/csrc/autograd/custom_function.h>

#include "engine/internals/torch_internals.h"
#include "engine/torch_check.h"
#include "tests/support/everywhere.h"
#include "tests/support/warnings.h"

namespace {

using shardline::Precision;
using shardline::RankError;
using shardline::World;

class UserGradients : public Everywhere {};
RUN_EVERYWHERE(UserGradients, On::native, On::sim);

TEST_P(UserGradients, AreTheWeightedMeanWhateverTheLossScale) {
  run([&](const World& world) {
    for (const Precision precision : {Precision::fp32, Precision::bf16, Precision::fp16}) {
      loop.options.precision = precision;
      const auto net = std::make_shared<Net>();
      NetEngine engine = wrap(net, world, loop.options);
      // Rank 0 gives 1/64 with a weight of 1, and rank 1 gives 5/64 with a weight of 3.
      engine.backward((*net)["w1"].to(torch::kFloat).mul((1 + 4 * world.rank()) / 64.0).sum(),
                      {.weight = 0.125 + 0.25 * world.rank()});
      const Tensor gradient = (*net)["w1"].grad();
      EXPECT_NEAR(gradient.norm().item<double>(), kWidth / 16.0, 1e-2);
      EXPECT_TRUE(gradient.cpu().eq(1 / 16.0).all().item<bool>());
      EXPECT_FALSE((*net)["w0"].grad().defined());
    }
  });
}

TEST_P(UserGradients, OneRankAloneMayTakeNorms) {
  loop.before_step = [](Net& net, int) {
    if (World::from_environment().rank() == 1) net.seen.push_back(net["w1"].grad().norm());
  };
  expect_match();
}

TEST_P(UserGradients, EditedOneByOneHaveTheirNewNormsOnAnyRankAlone) {
  loop.before_step = [](Net& net, int) {
    for (const Tensor& parameter : net.parameters()) parameter.grad().clamp_(-0.01, 0.005);
    if (World::from_environment().rank() == 0) return;
    for (const Tensor& parameter : net.parameters()) {
      for (const double order : {1.0, 2.0, HUGE_VAL}) net.seen.push_back(parameter.grad().norm(order));
    }
  };
  expect_match();
}

TEST_P(UserGradients, AnyOtherReadOnOneRankIsNamed) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>();
    NetEngine engine = wrap(net, world, loop.options);
    engine.backward(engine.forward(batch({world.rank()})));
    expect_error<RankError>(
        [&] { world.rank() == 0 ? void((*net)["w1"].grad().mean()) : void(engine.step()); },
        {"w1.grad", "all ranks"});
  });
}

TEST_P(UserGradients, EditsThatDifferBetweenRanksAreNamedBeforeAnythingChanges) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>();
    NetEngine engine = wrap(net, world, loop.options);
    const auto before = weights_of(*net);
    engine.backward(engine.forward(batch({world.rank()})));
    (*net)["w1"].grad().mul_(1 + world.rank());
    expect_error<RankError>([&] { engine.step(); }, {"rank 1", "gradients"});
    expect_close(weights_of(*net), before, 0);
  });
}

/// An accelerator compares some edits after their step, and at the latest before anything is handed out.
void finish_step(NetEngine& engine) {
  engine.step();
  engine.master_weights();
}

TEST_P(UserGradients, AndStateEditedByEachRanksOwnTensorAreNamed) {
  run([&](const World& world) {
    const Tensor own = torch::full({kWidth}, 2.0 + world.rank(), world.device());
    for (const Tensor& operand : {own[0], own[0].cpu(), own}) {
      for (const bool state : {false, true}) {
        const auto net = std::make_shared<Net>();
        NetEngine engine = wrap(net, world, loop.options);
        train(engine, world.rank(), 0, 1);
        engine.backward(engine.forward(batch({world.rank()})));
        (state ? *first_slot(engine.optimizer(), (*net)["w1"]) : (*net)["w1"].grad()).div_(operand);
        expect_error<RankError>([&] { finish_step(engine); },
                                {"rank 1", state ? "exp_avg of w1" : "w1.grad"});
      }
    }
  });
}

TEST_P(UserGradients, AListOfStandInsAndOrdinaryTensorsIsZeroedWhole) {
  loop.before_step = [](Net& net, int) {
    net.seen.push_back(torch::ones({3}, net["w0"].device()));
    at::_foreach_zero_({net["w1"].grad(), net.seen.back(), net["b2"].grad()});
  };
  expect_match();
}

TEST_P(UserGradients, GatheringManyWarnsOnce) {
  run([&](const World& world) {
    loop.options.bucket_bytes = 1 << 20;
    const auto net = std::make_shared<Net>(4, 0, 512);
    NetEngine engine = wrap(net, world, loop.options);
    Warnings warnings;
    for (int step = 0; step < 2; ++step) {
      engine.backward(engine.forward(batch({world.rank(), step})));
      for (const Tensor& parameter : net->parameters()) parameter.grad().mean();
      engine.step();
    }
    EXPECT_EQ(warnings.count("has gathered"), 1);
  });
}

TEST_P(UserGradients, ThatAreViewsOfTheUsersBufferWarnOnlyIfABackwardShouldFillThem) {
  run([&](const World& world) {
    for (const int when : {0, 1, 2}) {
      const auto net = std::make_shared<Net>();
      const auto give_view_at = [&](int now) {
        const Tensor flat = torch::zeros({2, kWidth}, (*net)["b1"].device());
        if (when == now) (*net)["b1"].mutable_grad() = flat[1];
      };
      Warnings warnings;
      give_view_at(0);
      NetEngine engine = wrap(net, world, loop.options);
      for (int step = 0; step < 2; ++step) {
        give_view_at(1);
        engine.backward(engine.forward(batch({world.rank(), step})));
        give_view_at(2);
        engine.step();
      }
      EXPECT_EQ(warnings.count("b1.grad on rank"), when == 2 ? 0 : 1) << when;
    }
  });
}

struct ThrowsInBackward : torch::autograd::Function<ThrowsInBackward> {
  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) { return x.clone(); }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 const torch::autograd::variable_list& /*gradients*/) {
    throw std::runtime_error("out of memory");
  }
};

TEST_P(UserGradients, AfterAPlainBackwardThrewOnOneRankTheRanksCanAgreeToGoOn) {
  run([&](const World& world) {
    const std::array nets{std::make_shared<Net>(), std::make_shared<Net>()};
    for (const auto& net : nets) {
      NetEngine engine = wrap(net, world, loop.options);
      if (net == nets[0]) {
        Tensor hidden = net->route({0, 1}, engine.place(batch({})));
        if (world.rank() == 1) hidden = ThrowsInBackward::apply(hidden);
        bool threw = false;
        try {
          loss_of(net->route({2, 3}, hidden)).backward();
        } catch (const std::runtime_error&) {
          threw = true;
        }
        EXPECT_TRUE(world.any(threw));
        engine.optimizer().zero_grad();
      }
      train(engine, world.rank(), 0, 2);
    }
    expect_close(weights_of(*nets[0]), weights_of(*nets[1]), 0);
  });
}

class UserWeights : public Everywhere {};
RUN_EVERYWHERE(UserWeights, On::native, On::sim);

TEST_P(UserWeights, SwappedOutForAForwardAndASaveComeBackWhole) {
  const Scratch scratch;
  run([&](const World& world) {
    loop.options.precision = Precision::bf16;
    const std::array nets{std::make_shared<Net>(), std::make_shared<Net>()};
    std::vector<std::map<std::string, Tensor>> masters;
    for (const auto& net : nets) {
      NetEngine engine = wrap(net, world, loop.options);
      train(engine, world.rank(), 0, 2);
      if (net == nets[0]) {
        std::vector<Tensor> kept;
        for (const Tensor& parameter : net->parameters()) {
          kept.push_back(parameter.data());
          parameter.set_data(torch::zeros_like(parameter));
        }
        EXPECT_EQ(engine.forward(batch({})).item<float>(), 0.25);
        engine.save(scratch / "run");
        for (std::size_t p = 0; p < kept.size(); ++p) net->parameters()[p].set_data(kept[p]);
      }
      train(engine, world.rank(), 2, 4);
      masters.push_back(engine.master_weights());
    }
    expect_close(masters[0], masters[1], 0);
    EXPECT_EQ(masters[0]["w1"].scalar_type(), torch::kFloat);
    EXPECT_FALSE(masters[0]["w1"].equal(weights_of(*nets[0])["w1"].to(torch::kFloat)));
    EXPECT_TRUE(masters[0]["w1"].to(torch::kBFloat16).equal(weights_of(*nets[0])["w1"]));
  });
}

TEST_P(UserWeights, WrittenOtherwiseOnOneRankAreNamed) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>();
    NetEngine engine = wrap(net, world, loop.options);
    if (world.rank() == 1) (*net)["w2"].detach().mul_(2);
    expect_error<RankError>([&] { train(engine, world.rank(), 0, 1); }, {"w2", "rank 1"});
  });
}

TEST_P(UserWeights, ThatDifferOnlyInTheirOrderOrAtALaterWriteAreNamed) {
  run([&](const World& world) {
    for (const std::vector<int>& steps : {std::vector{0}, {0, 1, 2}, {0, 2, 4}}) {
      const auto net = std::make_shared<Net>(1, 0, steps.size() == 1 ? 64 : kWidth);
      NetEngine engine = wrap(net, world, loop.options);
      const Tensor weight = (*net)["w0"];
      for (int step = 0; step <= steps.back(); ++step) {
        engine.backward(weight.sum());
        const int shift = step == steps.back() ? world.rank() : 1;
        if (std::ranges::count(steps, step) > 0) weight.detach().copy_(weight.detach().roll(shift, 0));
        if (step < steps.back()) engine.step();
      }
      expect_error<RankError>([&] { finish_step(engine); }, {"w0 was written", "rank 1"});
    }
  });
}

TEST(Torch, DoesWhatWeAssumeAndAFailureNamesTheVersionsToUse) {
  in_processes(1, [](int /*rank*/) {
    const c10::InferenceMode users_mode;
    shardline::check_torch();
    const c10::impl::ExcludeDispatchKeyGuard broken(shardline::internals::kHookKey);
    expect_error<shardline::Error>(&shardline::check_torch, {"dispatcher hook", "Use torch 2.11 or 2.16"});
  });
}

TEST_P(UserWeights, GivenMemoryThatAnotherTensorHasAreRefusedUntilTheyGetACopy) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>();
    const Tensor large = net->register_buffer("large", torch::zeros({4 * kWidth}));
    net->register_buffer("inside", large.slice(0, 1, 2));
    net->register_parameter("frozen", torch::ones({kWidth}), false);
    std::vector<Tensor> trained = net->parameters();
    trained.pop_back();
    NetEngine engine(net, adamw(trained), world, small_buckets(loop.options));
    const Tensor bias = (*net)["b1"];
    for (const auto& [other, offset] : {std::pair("w2", 5), {"frozen", 0}, {"large", kWidth}}) {
      bias.set_data((*net)[other].detach().flatten().slice(0, offset, offset + kWidth));
      expect_error<std::invalid_argument>([&] { train(engine, world.rank(), 0, 1); },
                                          {"b1", other, "same memory"});
      bias.set_data(bias.detach().clone());
      EXPECT_TRUE(engine.step().applied());
    }
  });
}

TEST_P(UserWeights, ThatChangePlacesMatchOneProcess) {
  loop.after_step = [](Net& net, Optimizer&, int) {
    const Tensor first = net["w0"].data();
    net["w0"].set_data(net["w1"].data());
    net["w1"].set_data(first);
  };
  expect_match();
}

TEST_P(UserWeights, ABufferWrittenThroughDataGetsRankZerosValues) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>();
    const Tensor average = net->register_buffer("average", torch::zeros({3}));
    NetEngine engine = wrap(net, world, loop.options);
    for (int step = 1; step <= 2; ++step) {
      average.data().add_(1 + world.rank());
      train(engine, world.rank(), 0, 1);
      EXPECT_EQ(average.mean().item<float>(), step);
    }
  });
}

}  // namespace

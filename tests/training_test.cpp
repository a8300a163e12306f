// The promise: the same weights as one process of plain LibTorch.
#include "tests/support/everywhere.h"

namespace {

using shardline::World;
namespace optim = torch::optim;

class Training : public Everywhere {};
RUN_EVERYWHERE(Training, On::native, On::gloo, On::sim);

/// Activation checkpointing as Python's reentrant kind does it: a backward inside the backward.
struct Recompute : torch::autograd::Function<Recompute> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x, Net* net, int layer) {
    context->save_for_backward({x});
    context->saved_data["net"] = reinterpret_cast<std::int64_t>(net);
    context->saved_data["layer"] = layer;
    return net->layer(layer, x);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list gradients) {
    const torch::AutoGradMode differentiable(true);
    const Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    const auto* net =
        reinterpret_cast<Net*>(context->saved_data["net"].toInt());  // NOLINT(performance-no-int-to-ptr)
    net->layer(static_cast<int>(context->saved_data["layer"].toInt()), x).backward(gradients[0]);
    return {x.grad(), {}, {}};
  }
};

Tensor failing_in_backward(const Tensor& x) {
  const Tensor y = x * 1;
  y.register_hook([](const Tensor&) -> Tensor { throw std::runtime_error("out of memory"); });
  return y;
}

TEST_P(Training, ClippedOnOneToFourRanksMatchesOneProcess) {
  loop.options.max_grad_norm = 0.05;
  for (const int ranks : {1, 2, 3, 4}) expect_match(ranks);
}

TEST_P(Training, EveryOverlapMatchesOneProcess) {
  for (const auto overlap : {shardline::Overlap::none, shardline::Overlap::full}) {
    loop.options.overlap = overlap;
    expect_match();
  }
}

TEST_P(Training, GroupsAndASchedulerMatchOneProcess) {
  loop.optimizer = [](Net& net) {
    auto optimizer = std::make_unique<optim::AdamW>(adamw({net["w0"], net["w1"], net["w2"], net["w3"]}));
    optimizer->add_param_group(optim::OptimizerParamGroup(std::vector<Tensor>()));
    optimizer->add_param_group(
        {{net["b0"], net["b1"], net["b2"], net["b3"]},
         std::make_unique<optim::AdamWOptions>(optim::AdamWOptions(3e-2).eps(1e-2).weight_decay(0))});
    return optimizer;
  };
  loop.after_step = [](Net&, Optimizer& optimizer, int) {
    optim::StepLR halving(optimizer, 1, 0.5);
    halving.step();
    halving.step();
  };
  expect_match();
}

TEST_P(Training, AdamAndEveryKindOfSgdMatchOneProcess) {
  run([&](const World& world) {
    for (const auto& options : {optim::SGDOptions(0.3), optim::SGDOptions(0.3).momentum(0.9).dampening(0.2),
                                optim::SGDOptions(0.3).momentum(0.9).nesterov(true).weight_decay(0.1)}) {
      loop.optimizer = [&](Net& net) { return std::make_unique<optim::SGD>(net.parameters(), options); };
      loop.expect_matches_one_process(world);
    }
    loop.optimizer = [](Net& net) {
      return std::make_unique<optim::Adam>(net.parameters(),
                                           optim::AdamOptions(1e-2).eps(1e-2).weight_decay(0.1));
    };
    loop.expect_matches_one_process(world);
  });
}

TEST_P(Training, StateThatTheOptimizerHasIsAdopted) {
  loop.optimizer = [](Net& net) {
    auto optimizer = std::make_unique<optim::AdamW>(adamw(net.parameters()));
    net.forward(batch({9, 9})).backward();
    optimizer->step();
    optimizer->zero_grad();
    return optimizer;
  };
  expect_match(3);
}

TEST_P(Training, AccumulationCountsNothingTwiceWithOrWithoutTheHint) {
  loop.micros = [](int step) { return 1 + step; };
  for (const bool hint : {true, false}) {
    loop.hint = hint;
    expect_match();
  }
}

TEST_P(Training, WeightedLossesGiveTheGlobalMeanEvenWithAnEmptyBatch) {
  loop.weighted = true;
  loop.micros = [](int) { return 3; };
  loop.rows = [](const At& at) { return (7 * at.rank + 5 * at.micro + at.step) % 9; };
  expect_match(3);
}

TEST_P(Training, ThePlainLoopMatchesOneProcess) {
  loop.plain = true;
  loop.micros = [](int) { return 2; };
  expect_match();
}

TEST_P(Training, TiedWeightsMatchOneProcess) {
  use_body([](Net& net, const Tensor& x,
              const At&) { return loss_of(torch::linear(net.route({0, 1}, x), net["tied"])); },
           [](Net& net) {
             net.register_parameter("tied", net["w0"]);
             net.into_bucket = true;
           });
  loop.optimizer = [](Net& net) {
    return std::make_unique<optim::AdamW>(adamw({net["w0"], net["b0"], net["w1"], net["b1"]}));
  };
  loop.options.bucket_bytes = 1024;
  expect_match();
}

TEST_P(Training, LayersThatThawAndFreezeMatchOneProcess) {
  use_body({}, [](Net& net) { net["w1"].requires_grad_(false); });
  loop.steps = 6;
  loop.after_step = [](Net& net, Optimizer&, int step) {
    net["w1"].requires_grad_(step >= 1);
    net["w2"].requires_grad_(step < 2 || step > 3);
  };
  expect_match();
}

TEST_P(Training, LayerUnusedOnAllRanksGetsNoDecayAndNoMomentumStep) {
  use_body(
      [](Net& net, const Tensor& x, const At& at) { return loss_of(net.route({0, 1 + at.step % 2, 3}, x)); });
  expect_match();
}

TEST_P(Training, LayerUsedOnOneRankMatchesOneProcess) {
  use_body([](Net& net, const Tensor& x, const At& at) {
    return loss_of(net.route(at.rank == at.step % 2 ? std::vector{0, 1, 2, 3} : std::vector{0, 3}, x));
  });
  expect_match();
}

TEST_P(Training, LayersInAnotherOrderOnEachRankMatchOneProcess) {
  use_body([](Net& net, const Tensor& x, const At& at) {
    return loss_of(net.route({at.rank, (at.rank + 1) % 4, (at.rank + 3) % 4, (at.rank + 2) % 4}, x));
  });
  expect_match(3);
}

TEST_P(Training, SharedLayerRecomputedInBackwardMatchesOneProcess) {
  use_body([](Net& net, const Tensor& input, const At&) {
    Tensor x = input.detach().requires_grad_();
    for (const int layer : {0, 1, 2, 1, 3}) x = Recompute::apply(x, &net, layer);
    return loss_of(x);
  });
  for (const bool plain : {false, true}) {
    loop.plain = plain;
    expect_match();
  }
}

TEST_P(Training, DoubleBackwardMatchesOneProcess) {
  use_body(
      [](Net& net, const Tensor& input, const At&) {
        const Tensor x = input.detach().requires_grad_();
        const Tensor loss = loss_of(net.route({0, 1, 2, 3}, x));
        const auto slopes = torch::autograd::grad({loss}, {x, net["w1"]}, {}, true, true);
        return loss + slopes[0].square().sum() + slopes[1].square().sum();
      },
      [](Net& net) { net.into_bucket = true; });
  expect_match();
}

TEST_P(Training, WeightGradientsWrittenIntoTheBucketMatchOneProcess) {
  use_body([](Net& net, const Tensor& x,
              const At&) { return loss_of(net.route({0, 1, 1, 2, 3}, x.view({2, 2, kWidth}))); },
           [](Net& net) { net.into_bucket = true; });
  loop.micros = [](int) { return 2; };
  for (const std::int64_t bytes : {128, 1024}) {  // in the first, a weight spans buckets
    loop.options.bucket_bytes = bytes;
    expect_match();
  }
}

TEST_P(Training, OddShapesAndMixedDtypesMatchOneProcess) {
  loop.model = [] {
    auto net = std::make_shared<Net>(0);
    net->register_parameter("scalar", torch::tensor(2.0));
    net->register_parameter("nothing", torch::ones({0, kWidth}));
    net->register_parameter("precise", torch::randn({kWidth}, torch::kDouble));
    net->register_parameter("transposed", torch::randn({kWidth, 5}).t());
    net->register_parameter("strided", torch::randn({2 * kWidth}).slice(0, 0, 2 * kWidth, 2));
    net->register_parameter("kernel",
                            torch::randn({5, 3, 2, 2}).contiguous(torch::MemoryFormat::ChannelsLast));
    net->body = [](Net& n, const Tensor& x, const At&) {
      const Tensor y =
          n["scalar"] * x * n["strided"] + (x.to(torch::kDouble) * n["precise"]).to(torch::kFloat);
      const Tensor z =
          torch::conv2d(y.view({4, 3, 2, 2}), n["kernel"]).flatten(1) + torch::linear(y, n["transposed"]);
      return loss_of(z.tanh()) + torch::linear(x, n["nothing"]).sum();
    };
    return net;
  };
  expect_match(3);
}

TEST_P(Training, SparseGradientsMatchOneProcess) {
  if (std::get<0>(GetParam()) == On::sim) GTEST_SKIP() << "the simulator has no sparse tensors";
  use_body([](Net& net, const Tensor& x, const At& at) {
    const Tensor rows = torch::tensor({at.rank, at.step, 5, 5}).to(x.device());
    return loss_of(net.layer(1, x + torch::embedding(net["w0"], rows, -1, false, true)));
  });
  expect_match();
}

TEST_P(Training, WeightsClampedZeroedOrReplacedBetweenStepsMatchOneProcess) {
  loop.after_step = [](Net& net, Optimizer&, int step) {
    net["w0"].detach().clamp_(-0.2, 0.2);
    if (step == 1) net["b1"].detach().zero_();
    if (step == 2) net["w2"].set_data(net["w2"].detach() * 0.5);
  };
  for (const auto overlap : {shardline::Overlap::backward, shardline::Overlap::full}) {
    loop.options.overlap = overlap;
    expect_match();
  }
}

TEST_P(Training, DroppingOneGradientBeforeTheStepMatchesOneProcess) {
  loop.options.max_grad_norm = 0.05;
  loop.before_step = [](Net& net, int step) {
    if (step % 2 == 0) net["w1"].mutable_grad().reset();
    if (step == 1) net["w2"].grad().zero_();
  };
  expect_match();
}

TEST_P(Training, ZeroGradDiscardsABackward) {
  loop.after_step = [](Net& net, Optimizer& optimizer, int step) {
    net.forward(batch({7, 7}).to(net["w0"].device())).backward();
    step % 2 == 0 ? optimizer.zero_grad() : net.zero_grad(false);
  };
  expect_match();
}

TEST_P(Training, ASecondPlainOptimizerGetsAveragedGradients) {
  loop.optimizer = [](Net& net) {
    return std::make_unique<optim::AdamW>(adamw({net["w0"], net["b0"], net["w1"], net["b1"]}));
  };
  loop.micros = [](int) { return 2; };
  loop.after_step = [](Net& net, Optimizer&, int) {
    optim::SGD second(std::vector{net["w2"], net["b2"], net["w3"], net["b3"]}, 0.5);
    second.step();
    second.zero_grad();
  };
  expect_match(3);
}

/// Two models with an engine each, and their twins in plain LibTorch.
struct TwoEngines {
  using Nets = std::array<std::shared_ptr<Net>, 2>;

  TwoEngines(const std::function<std::shared_ptr<Net>(int seed)>& make, const World& world,
             const shardline::Options& options)
      : nets{make(0), make(1)},
        references{make(0), make(1)},
        engines{wrap(nets[0], world, options), wrap(nets[1], world, options)} {}

  /// `backward` differentiates a step's loss on both sides.
  void expect_match(const std::function<void(int step)>& backward) {
    std::array optimizers{adamw(references[0]->parameters()), adamw(references[1]->parameters())};
    for (int step = 0; step < 3; ++step) {
      backward(step);
      for (const int i : {0, 1}) {
        engines.at(i).step();
        optimizers.at(i).step();
        optimizers.at(i).zero_grad();
      }
    }
    for (const int i : {0, 1}) expect_close(weights_of(*nets.at(i)), weights_of(*references.at(i)), 2e-5);
  }

  Nets nets;
  Nets references;
  std::array<NetEngine, 2> engines;
};

TEST_P(Training, TwoEnginesInOneGraphMatchOneProcess) {
  run([&](const World& world) {
    const auto make = [](int seed) {
      auto net = std::make_shared<Net>(2, seed);
      net->body = [](Net& n, const Tensor& x, const At&) { return n.route({0, 1}, x); };
      return net;
    };
    TwoEngines two(make, world, loop.options);
    two.expect_match([&](int step) {
      const Tensor hidden = two.engines[0].forward(batch({world.rank(), step}, 1 + world.rank()));
      two.engines[1].backward(loss_of(two.engines[1].forward(hidden)), {.weight = 1 + world.rank()});
      const Tensor joined = torch::cat({batch({0, step}, 1), batch({1, step}, 2)});
      loss_of(two.references[1]->forward(two.references[0]->forward(joined))).backward();
    });
  });
}

TEST_P(Training, TwoEnginesWhoseLayersOneRankSkipsMatchOneProcess) {
  run([&](const World& world) {
    const auto loss = [](const TwoEngines::Nets& nets, const At& at) {
      // In the last step the ranks also reach the two engines in different orders.
      const int first = at.step == 2 ? at.rank : 0;
      const Tensor hidden =
          nets.at(first)->route({0, 1, 2, 3, 4, 5}, batch(at).to((*nets[0])["w0"].device()));
      return loss_of(nets.at(1 - first)->route(
          at.rank == 0 ? std::vector{0, 1, 2, 3, 4, 5} : std::vector{0, 1, 2, 3, 4}, hidden));
    };
    TwoEngines two([](int seed) { return std::make_shared<Net>(6, seed); }, world, loop.options);
    two.expect_match([&](int step) {
      const Tensor own = loss(two.nets, {world.rank(), step});
      step == 0 ? two.engines[1].backward(own) : own.backward();
      ((loss(two.references, {0, step}) + loss(two.references, {1, step})) / 2).backward();
    });
  });
}

TEST_P(Training, RanksStartFromRankZeroAndKeepItsBuffers) {
  run([&](const World& world) {
    const auto make = [](int seed) {
      auto net = std::make_shared<Net>(4, seed);
      net->register_buffer("table", torch::randn({5}));
      net->register_buffer("large", torch::randn({100'000}));
      return net;
    };
    const auto net = make(world.rank());
    NetEngine engine = wrap(net, world, loop.options);
    expect_close(weights_of(*net), weights_of(*make(0)), 0);
    (*net)["table"].fill_(10 + world.rank());
    train(engine, world.rank(), 0, 1);
    EXPECT_TRUE((*net)["table"].cpu().eq(10).all().item<bool>());
  });
}

TEST_P(Training, EvaluationOnOneRankAloneNeedsNoOther) {
  loop.options.overlap = shardline::Overlap::full;  // so that the forward meets gathers under way
  run([&](const World& world) {
    const std::array nets{std::make_shared<Net>(), std::make_shared<Net>()};
    std::array engines{wrap(nets[0], world, loop.options), wrap(nets[1], world, loop.options)};
    for (int step = 0; step < 3; ++step) {
      for (NetEngine& engine : engines) train(engine, world.rank(), step, step + 1);
      if (world.rank() != 1) continue;
      const torch::NoGradGuard evaluating;
      const Tensor loss = engines[0].forward(batch({}));
      EXPECT_EQ(loss.item<double>(), nets[1]->forward(batch({}).to(world.device())).item<double>());
    }
    expect_close(weights_of(*nets[0]), weights_of(*nets[1]), 0);
  });
}

TEST_P(Training, ABackwardThatThrowsOnOneRankSkipsTheStepOnAll) {
  run([&](const World& world) {
    for (const bool plain : {false, true}) {
      const auto net = std::make_shared<Net>();
      const auto undisturbed = std::make_shared<Net>();
      NetEngine engine = wrap(net, world, loop.options);
      NetEngine other = wrap(undisturbed, world, loop.options);
      const Tensor hidden = net->route({0, 1}, engine.place(batch({})));
      const Tensor loss =
          loss_of(net->route({2, 3}, world.rank() == 1 ? failing_in_backward(hidden) : hidden));
      const auto backward = [&] { plain ? loss.backward() : engine.backward(loss); };
      world.rank() == 1 ? expect_error<std::exception>(backward, {"out of memory"}) : backward();
      EXPECT_FALSE(engine.step().applied());
      train(engine, world.rank(), 0, 2);
      train(other, world.rank(), 0, 2);
      expect_close(weights_of(*net), weights_of(*undisturbed), 0);
    }
  });
}

TEST_P(Training, ANewEngineTakesOverAndADroppedOneLetsGo) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>();
    NetEngine first = wrap(net, world, loop.options);
    train(first, world.rank(), 0, 1);
    {
      NetEngine second = wrap(net, world, loop.options);
      expect_error<shardline::Error>([&] { first.step(); }, {"newer engine"});
      train(second, world.rank(), 0, 2);
    }
    net->forward(batch({}).to(world.device())).backward();
    EXPECT_GT((*net)["w0"].grad().norm().item<double>(), 0);
  });
}

TEST(Refusals, NameWhatIsNotSupportedAndLoseNothing) {
  on_ranks(2, On::native, [](const World& world) {
    const auto net = std::make_shared<Net>();
    const auto before = weights_of(*net);
    const auto refuses = [&](Optimizer&& optimizer, const shardline::Options& options,
                             const std::string& phrase) {
      expect_error<std::invalid_argument>(
          [&] { const NetEngine engine(net, std::move(optimizer), world, options); }, {phrase});
      EXPECT_FALSE(optimizer.param_groups().empty());
    };
    refuses(optim::LBFGS(net->parameters()), {}, "LBFGS");
    refuses(adamw(net->parameters()), {.stage = 4}, "stage");
    refuses(adamw(net->parameters()), {.max_grad_norm = -1}, "max_grad_norm");
    refuses(adamw(Net().parameters()), {}, "none of this model's");
    expect_close(weights_of(*net), before, 0);
    net->register_parameter("alias", (*net)["w0"].detach().t());
    refuses(adamw(net->parameters()), {}, "same memory");
  });
}

TEST(Frozen, AfterItsGradientWasZeroedInPlaceAWeightGoesOnAsInOneProcess) {
  on_ranks(3, On::native, [](const World& world) {
    for (const int stage : {1, 2, 3}) {
      const auto net = std::make_shared<Net>();
      Net plain;
      NetEngine engine = wrap(net, world, {.stage = stage});
      torch::optim::AdamW optimizer = adamw(plain.parameters());
      for (int step = 0; step < 5; ++step) {
        engine.forward(batch({world.rank(), step})).backward();
        for (int rank = 0; rank < 3; ++rank) (plain.forward(batch({rank, step})) / 3).backward();
        for (Optimizer* each : {&engine.optimizer(), static_cast<Optimizer*>(&optimizer)}) {
          each->step();
          each->zero_grad(false);
        }
        // Its zero gradient stays, so momentum and weight decay go on moving it.
        for (Net* each : {net.get(), &plain}) {
          for (const char* name : {"w1", "b3"}) (*each)[name].requires_grad_(step == 0 || step == 3);
        }
      }
      expect_close(weights_of(*net), weights_of(plain), 2e-5);
    }
  });
}

}  // namespace

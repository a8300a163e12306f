// Stage 3 and offload. The suites that run everywhere, and the differential test, cover them too.
#include <c10/core/StreamGuard.h>

#include "engine/weights/shared_blocks.h"
#include "engine/weights/use_order.h"
#include "tests/sim/accelerator.h"
#include "tests/support/everywhere.h"
#include "tests/support/warnings.h"

namespace {

using shardline::Memory;
using shardline::Offload;
using shardline::Options;
using shardline::Precision;
using shardline::World;

constexpr std::int64_t kWide = 64;
constexpr std::int64_t kLayerBytes = kWide * kWide * 4;

std::shared_ptr<Net> tower(int layers = 16) { return std::make_shared<Net>(layers, 0, kWide); }

std::int64_t bytes_of(const Net& net) {
  std::int64_t bytes = 0;
  for (const Tensor& parameter : net.parameters()) bytes += static_cast<std::int64_t>(parameter.nbytes());
  return bytes;
}

/// Makes the engine take the ranks for those of these hosts.
void place_on_hosts(const World& world, const std::vector<int>& hosts) {
  for (int rank = 0; rank < world.size(); ++rank) {
    shardline::Member& member = world.job()->members[rank];
    member.host = member.machine = "host" + std::to_string(hosts[rank]);
  }
}

class Partitioned : public testing::TestWithParam<std::tuple<On, Offload>> {
 protected:
  Partitioned() {
    loop.options = {.stage = 3, .bucket_bytes = 4 * width() * width(), .offload = std::get<1>(GetParam())};
  }
  /// A layer spans several pages of a mapping, which have 2 MiB on a GPU. Such layers are slow, so they are
  /// fewer.
  static std::int64_t width() {
    return std::get<0>(GetParam()) == On::native && testing_gpu() ? 1056 : kWide;
  }
  static int depth(int layers) { return width() == kWide ? layers : std::min(layers, 6); }
  static std::shared_ptr<Net> tower(int layers = 16) {
    return std::make_shared<Net>(depth(layers), 0, width());
  }
  static void run(int ranks, const std::function<void(const World&)>& body) {
    on_ranks(ranks, std::get<0>(GetParam()), body);
  }

  Loop loop;
};
INSTANTIATE_TEST_SUITE_P(, Partitioned,
                         testing::Combine(testing::Values(On::native, On::sim),
                                          testing::Values(Offload::none, Offload::all)),
                         [](const auto& info) {
                           return name_of(std::get<0>(info.param)) + "_offload_" +
                                  std::string(name_of(std::get<1>(info.param)));
                         });

TEST_P(Partitioned, RanksThatGenerateDifferentLengthsMatchOneProcess) {
  loop.model = [] { return tower(6); };
  loop.before_step = [](Net& net, int) {
    const torch::NoGradGuard no_grad;
    for (int token = 0; token < 3 * World::from_environment().rank(); ++token)
      net.route({0, 5, 2}, batch({}).to(net["w0"].device()));
  };
  run(3, [&](const World& world) { loop.expect_matches_one_process(world); });
}

TEST_P(Partitioned, TwoHostsOfTwoRanksMatchOneProcessInAnyNumbering) {
  const Scratch scratch;
  loop.model = [] { return tower(5); };
  loop.before_step = [](Net& net, int) { net.seen.push_back(net["w1"].grad().clone()); };
  loop.after_step = [](Net& net, Optimizer&, int) { net["w2"].detach().mul_(0.9); };
  run(4, [&](const World& world) {
    for (const std::vector<int>& hosts : {std::vector{0, 0, 1, 1}, {0, 1, 1, 0}}) {
      place_on_hosts(world, hosts);
      loop.expect_matches_one_process(world);
    }
    const auto saved = tower(5);
    NetEngine engine = wrap(saved, world, loop.options);
    train(engine, world.rank(), 0, 1);
    engine.save(scratch / "run");
    const auto loaded = tower(5);
    wrap(loaded, world, loop.options).load(scratch / "run");
    expect_close(weights_of(*loaded), weights_of(*saved), 0);

    place_on_hosts(world, {0, 0, 0, 1});
    expect_error<std::invalid_argument>([&] { wrap(tower(), world, loop.options); },
                                        {"host0 has 3", "host1 has 1"});
  });
}

TEST_P(Partitioned, WeightsOutliveTheEngineAndThePeers) {
  run(2, [&](const World& world) {
    auto net = tower(4);
    std::map<std::string, Tensor> trained;
    {
      NetEngine engine = wrap(net, world, loop.options);
      train(engine, world.rank(), 0, 2);
      trained = weights_of(*net);
    }
    if (world.rank() == 1) net.reset();
    world.barrier();
    if (world.rank() == 1) return;
    expect_close(weights_of(*net), trained, 0);
    (*net)["w1"].detach().zero_();
    trained["w1"].zero_();
    expect_close(weights_of(*net), trained, 0);
  });
}

TEST_P(Partitioned, FrozenWeightsArePartitionedEditedSavedAndLoaded) {
  const Scratch scratch;
  const auto adapted = [](std::uint64_t seed) {
    auto net = std::make_shared<Net>(depth(16), seed, width());
    for (const Tensor& parameter : net->parameters()) parameter.requires_grad_(false);
    net->register_parameter("codes", torch::randint(100, {1001}, torch::kInt8), false);
    (*net)["b0"].requires_grad_(true);
    return net;
  };
  const auto adapter = [](Net& net) { return std::make_unique<torch::optim::AdamW>(adamw({net["b0"]})); };
  loop.model = [&] { return adapted(0); };
  loop.optimizer = adapter;
  loop.after_step = [](Net& net, Optimizer&, int) { net["w3"].div_(net["w3"].norm(2, 0)); };
  run(4, [&](const World& world) {
    loop.expect_matches_one_process(world);
    const std::array nets{adapted(0), adapted(1)};
    for (const auto& net : nets) {
      NetEngine engine(net, std::move(*adapter(*net)), world, loop.options);
      net == nets[0] ? void(engine.save(scratch / "run")) : void(engine.load(scratch / "run"));
      const Memory held = engine.memory();
      EXPECT_LT(held.parameters + held.host, bytes_of(*net) / 2);
    }
    expect_close(weights_of(*nets[1]), weights_of(*nets[0]), 0);

    NetEngine engine(nets[0], std::move(*adapter(*nets[0])), world, loop.options);
    (*nets[0])["w5"].add_(world.rank());
    expect_error<shardline::RankError>([&] { train(engine, world.rank(), 0, 1); }, {"w5 was written"});
  });
}

TEST_P(Partitioned, AFrozenWeightWithNewMemoryIsPartitionedAgainUnlessAnyRankHoldsThatMemory) {
  run(2, [&](const World& world) {
    const auto net = tower(4);
    for (const Tensor& parameter : net->parameters())
      parameter.requires_grad_(parameter.is_same((*net)["b0"]));
    NetEngine engine(net, adamw({(*net)["b0"]}), world, loop.options);
    const std::int64_t held = engine.memory().parameters;
    const Tensor expected = (*net)["w1"].cpu() * 2;
    (*net)["w1"].set_data((*net)["w1"] * 2);
    Tensor kept = world.rank() == 0 ? (*net)["w1"].detach() : Tensor();
    const Warnings warnings;
    train(engine, world.rank(), 0, 2);
    EXPECT_EQ(warnings.count("w1 is frozen and was partitioned"), 1);
    EXPECT_GT(engine.memory().parameters, held);
    kept.reset();
    train(engine, world.rank(), 2, 3);
    EXPECT_EQ(engine.memory().parameters, held);
    EXPECT_TRUE((*net)["w1"].cpu().equal(expected));
  });
}

TEST_P(Partitioned, WeightsThatJoinTheOptimizerAreNotHeldTwice) {
  run(2, [&](const World& world) {
    const auto net = tower(3);
    std::vector<Tensor> thawed = net->parameters();
    const std::vector<Tensor> first{thawed.back()};
    thawed.pop_back();
    for (Tensor& weight : thawed) weight.requires_grad_(false);
    NetEngine engine(net, adamw(first), world, loop.options);
    train(engine, world.rank(), 0, 1);
    const auto held = [&] { return loop.options.offload == Offload::all ? 0 : engine.memory().parameters; };
    const std::int64_t before = held();
    const Tensor kept = thawed.front().detach();
    const Tensor values = kept.cpu().clone();
    for (Tensor& weight : thawed) weight.requires_grad_(true);
    engine.optimizer().add_param_group(torch::optim::OptimizerParamGroup(thawed));
    train(engine, world.rank(), 1, 3);
    EXPECT_LE(held(), 1.6 * static_cast<double>(before));
    EXPECT_TRUE(kept.add(0).cpu().equal(values));
  });
}

TEST_P(Partitioned, OneRankAloneMayOverwriteAllWeightsAndRestoreThem) {
  loop.model = [] { return tower(); };
  loop.after_step = [](Net& net, Optimizer&, int) {
    if (World::from_environment().rank() != 0) return;
    const auto kept = weights_of(net);
    for (const Tensor& parameter : net.parameters()) parameter.detach().zero_();
    net.seen.push_back(net.forward(batch({}).to(net["w0"].device())).detach());
    for (const auto& [name, values] : kept) net[name].detach().copy_(values);
  };
  run(2, [&](const World& world) { loop.expect_matches_one_process(world); });
}

TEST_P(Partitioned, AModelOnMetaIsFilledFromFilesAndInitialisedAlikeOnAnyRanks) {
  const Scratch scratch;
  const auto on_meta = [] {
    auto net = std::make_shared<Net>(0);
    const auto real = tower(3);
    for (const auto& item : real->named_parameters())
      net->register_parameter(item.key(), item.value().detach().to(torch::kMeta));
    net->register_parameter("tied", (*net)["w1"]);
    net->register_buffer("table", torch::empty({5}, torch::kMeta));
    return net;
  };
  const auto wrapped = [&](const World& world, const Options& options) {
    const auto net = on_meta();
    NetEngine engine(net, adamw({(*net)["w0"], (*net)["w1"], (*net)["b1"]}), world, options);
    EXPECT_TRUE((*net)["tied"].is_same((*net)["w1"]));
    return engine.master_weights();
  };
  const auto fill = [](const std::string& /*name*/, const Tensor& tensor) { tensor.normal_(); };
  loop.options.precision = Precision::bf16;
  for (const int ranks : {1, 3}) {
    run(ranks, [&](const World& world) {
      Options options = loop.options;
      options.init = fill;
      const auto initialised = wrapped(world, options);
      const Tensor some = torch::cat({initialised.at("w1").flatten(), initialised.at("w2").flatten()});
      if (ranks == 1) return torch::save(some, scratch / "first");
      Tensor first;
      torch::load(first, scratch / "first");
      EXPECT_TRUE(first.equal(some) && !initialised.at("w1").equal(initialised.at("w2")));

      wrap(tower(3), world).export_weights(scratch / "model.safetensors");
      options.weights = scratch / "model.safetensors";
      EXPECT_TRUE(wrapped(world, options).at("w0").allclose((*tower(3))["w0"], 1e-6, 0));
      options.init = nullptr;
      expect_error<shardline::PlacementError>([&] { wrapped(world, options); },
                                              {"model.table is on meta", "init"});
    });
  }
}

TEST(Cache, AStepFetchesLittleMoreThanTwiceTheModelAndNoKernelReadsAPeer) {
  on_ranks(2, On::sim, [](const World& world) {
    for (const Offload offload : {Offload::none, Offload::all}) {
      const auto net = tower(24);
      NetEngine engine = wrap(net, world, {.stage = 3, .bucket_bytes = kLayerBytes, .offload = offload});
      train(engine, world.rank(), 0, 2);
      const std::int64_t slow = sim::slow_accesses();
      const std::int64_t waits = sim::host_waits();
      train(engine, world.rank(), 2, 4);
      EXPECT_EQ(sim::slow_accesses(), slow);
      EXPECT_EQ(sim::host_waits(), waits);
      EXPECT_LE(sim::allocated_bytes(), engine.memory().total + 1024);
      if (offload != Offload::none) continue;
      const double fetched =
          engine.profile([&] { train(engine, world.rank(), 4, 6); }).summary().uploaded_bytes;
      EXPECT_NEAR(fetched / static_cast<double>(bytes_of(*net)), 1.8, 0.2);
    }
  });
}

TEST(Cache, WithRoomItFetchesOnceForAllMicroBatches) {
  on_ranks(2, On::sim, [](const World& world) {
    const auto net = tower();
    NetEngine engine =
        wrap(net, world, {.stage = 3, .bucket_bytes = kLayerBytes, .cache_bytes = 32 * kLayerBytes});
    train(engine, world.rank(), 0, 2);
    const auto step = [&] {
      for (int micro = 0; micro < 3; ++micro) engine.backward(engine.forward(batch({})));
      engine.step();
    };
    EXPECT_NEAR(engine.profile(step).summary().uploaded_bytes / static_cast<double>(bytes_of(*net)), 1, 0.01);
  });
}

TEST(Cache, AnExpertThatNoTokenChoseIsNotFetchedThoughItSharesABucket) {
  on_ranks(2, On::sim, [](const World& world) {
    constexpr int kExperts = 12;
    Loop loop{.options = {.stage = 3, .bucket_bytes = 4 * kLayerBytes}};
    loop.model = [] {
      auto net = tower(1 + kExperts);
      net->body = [](Net& n, const Tensor& x, const At& at) {
        const Tensor hidden = n.layer(0, x);
        std::vector<Tensor> outputs;
        for (int e = 0; e < kExperts; ++e) {
          // Some models call an expert without tokens, and others skip it.
          const bool chosen = e == (at.rank + 5 * at.step) % kExperts;
          if (chosen || e % 2 == 0)
            outputs.push_back(n.layer(1 + e, chosen ? hidden : hidden.narrow(0, 0, 0)));
        }
        return loss_of(torch::cat(outputs));
      };
      return net;
    };
    loop.expect_matches_one_process(world);
    NetEngine engine = wrap(loop.model(), world, loop.options);
    train(engine, world.rank(), 0, 2);
    const double fetched =
        engine.profile([&] { train(engine, world.rank(), 2, 6); }).summary().uploaded_bytes;
    EXPECT_NEAR(fetched / kLayerBytes, 1 + 1.0 * kWidth / kWide, 0.1);
  });
}

TEST(Cache, WeightsMayBeReadOnAnotherStreamThanFetchedThem) {
  on_ranks(2, On::sim, [](const World& world) {
    const auto net = tower();
    NetEngine engine = wrap(net, world, {.stage = 3, .bucket_bytes = kLayerBytes});
    train(engine, world.rank(), 0, 2);
    sim::synchronize(world.device());
    const c10::StreamGuard on_side(sim::new_stream(world.device()));
    const torch::NoGradGuard no_grad;
    net->forward(batch({}).to(world.device())).item<float>();
  });
}

TEST(Cache, WeightsMayBeEditedOnAnotherStreamThanStoresThem) {
  on_ranks(2, On::sim, [](const World& world) {
    const auto net = tower(2);
    NetEngine engine = wrap(net, world, {.stage = 3});
    sim::synchronize(world.device());
    {
      const c10::StreamGuard on_side(sim::new_stream(world.device()));
      (*net)["w1"].detach().zero_();
      sim::synchronize(world.device());
    }
    train(engine, world.rank(), 0, 1);
  });
}

TEST(Cache, AnUpdateWaitsForFetchesThatNobodyUsed) {
  on_ranks(2, On::sim, [](const World& world) {
    const auto net = tower();
    NetEngine engine = wrap(net, world, {.stage = 3, .bucket_bytes = kLayerBytes});
    for (int step = 0; step < 3; ++step) {
      engine.backward(engine.forward(batch({world.rank(), step})));
      net->layer(0, batch({}).to(world.device()));  // looks like the start of a forward
      engine.step();
    }
  });
}

TEST(Cache, ReadsAreNoWritesSoALateWriteOnOneRankIsNamed) {
  on_ranks(2, On::sim, [](const World& world) {
    const auto net = tower(2);
    NetEngine engine = wrap(net, world, {.stage = 3});
    train(engine, world.rank(), 0, 5);
    if (world.rank() == 0) (*net)["w1"].detach().mul_(2);
    expect_error<shardline::RankError>([&] { train(engine, world.rank(), 5, 6); }, {"w1 was written"});
  });
}

TEST(UseOrder, FindsItsPlaceAgainAfterAnEvaluation) {
  shardline::UseOrder order;
  for (const int block : {0, 1, 2, 0, 1, 2, 0, 1, 2, 1, 0}) order.use(block);
  order.next_step();
  for (const int block : {0, 1, 2, 2, 1}) order.use(block);
  EXPECT_EQ(std::vector(order.ahead().begin(), order.ahead().end()), std::vector{0});
  EXPECT_LT(order.distance(0), order.distance(2));
}

TEST(Simulator, ReportsAReadThatRacesAPeersWriteUnlessAFenceIsBetween) {
  on_ranks(2, On::sim, [](const World& world) {
    shardline::Job& job = *world.job();
    shardline::DeviceContext device(job);
    shardline::Communicator comm(job, job.team, device, {}, 0);
    shardline::SharedBlocks blocks(job, job.team, false, comm);
    for (const bool fenced : {false, true}) {
      const shardline::SharedBlock block = blocks.allocate({64});
      if (world.rank() == 0) block.readable.tensor().sum();
      fenced ? comm.fence() : world.barrier();
      if (world.rank() == 1) block.writable.tensor().fill_(1);
      EXPECT_EQ(world.any(!sim::take_races().empty()), !fenced);
    }
  });
}

TEST(Refusals, OfStageThreeAndOffloadNameTheCauseAndChangeNothing) {
  on_ranks(2, On::sim, [](const World& world) {
    const auto net = tower();
    sim::set_host_memory(world.rank() == 0 ? 1 << 30 : bytes_of(*net));
    expect_error<shardline::Error>([&] { wrap(net, world, {.offload = Offload::optimizer}); },
                                   {"host memory", "for its 2 ranks"});
    sim::set_peer_access(world.rank() == 0);
    sim::set_host_memory(bytes_of(*net) / 2);
    expect_error<shardline::Error>([&] { wrap(net, world, {.stage = 3}); },
                                   {"without peer access", "host memory"});
    EXPECT_TRUE((*net)["w1"].is_cpu());
    sim::set_host_memory(1 << 30);
    NetEngine engine = wrap(net, world, {.stage = 3, .bucket_bytes = kLayerBytes, .offload = Offload::all});
    train(engine, world.rank(), 0, 1);
  });
}

TEST(WithoutPeerAccess, TheWeightsAloneGoToTheHostAndEveryRuleAndOffloadMatchesOneProcess) {
  on_ranks(4, On::sim, [](const World& world) {
    sim::set_peer_access(world.rank() == 0);
    for (const Offload offload : {Offload::none, Offload::optimizer}) {
      Loop loop{.options = {.stage = 3, .bucket_bytes = kLayerBytes, .offload = offload},
                .model = [] { return tower(5); }};
      loop.expect_matches_one_process(world);
      place_on_hosts(world, {0, 1, 0, 1});
      loop.optimizer = [](Net& net) {
        return std::make_unique<torch::optim::Adagrad>(net.parameters(),
                                                       torch::optim::AdagradOptions(1e-2).eps(1e-2));
      };
      loop.expect_matches_one_process(world);
    }
    NetEngine engine = wrap(tower(), world, {.stage = 3, .bucket_bytes = kLayerBytes});
    train(engine, world.rank(), 0, 2);
    const std::int64_t slow = sim::slow_accesses();
    train(engine, world.rank(), 2, 3);
    EXPECT_EQ(sim::slow_accesses(), slow);
    EXPECT_EQ(engine.memory().parameters, 0);
    EXPECT_GT(engine.memory().optimizer, 0);
  });
}

TEST(OneRankOnEachHost, IsToldThatStageThreeLeavesItsWeightsWhole) {
  on_ranks(2, On::sim, [](const World& world) {
    const Warnings warnings;
    wrap(tower(2), world, {.stage = 3});
    place_on_hosts(world, {0, 1});
    wrap(tower(2), world, {.stage = 3, .offload = Offload::all});
    EXPECT_EQ(warnings.count("as in stage 2"), 0);
    wrap(tower(2), world, {.stage = 3});
    EXPECT_EQ(warnings.count("kB of them, as in stage 2. Start several ranks"), world.rank() == 0 ? 1 : 0);
  });
}

class Offloaded : public Everywhere {};
RUN_EVERYWHERE(Offloaded, On::native, On::sim);

TEST_P(Offloaded, GivesTheSameBitsAndHoldsWhatTheEstimateSays) {
  run([&](const World& world) {
    std::map<std::string, Tensor> expected;
    for (const Offload offload : {Offload::none, Offload::optimizer, Offload::all}) {
      const auto net = tower(12);
      const std::int64_t count = bytes_of(*net) / 4;
      NetEngine engine = wrap(net, world,
                              {.stage = loop.options.stage,
                               .precision = Precision::bf16,
                               .bucket_bytes = 2 * kLayerBytes,
                               .offload = offload});
      for (int step = 0; step < 3; ++step) {
        for (int micro = 0; micro < 2; ++micro)
          engine.backward(engine.forward(batch({world.rank(), step, micro})));
        engine.step();
      }
      const Memory guess = shardline::estimate(count, {.ranks = 2,
                                                       .stage = loop.options.stage,
                                                       .precision = Precision::bf16,
                                                       .offload = offload,
                                                       .on_cpu = world.device().is_cpu()});
      // Shards fill whole pages, and a GPU maps weights in pages that are larger than this model.
      if (!testing_gpu() || loop.options.stage < 3 || offload != Offload::all) {
        EXPECT_NEAR(engine.memory().host, guess.host, 0.2 * guess.host);
      }
      if (offload == Offload::none) expected = engine.master_weights();
      expect_close(engine.master_weights(), expected, 0);
    }
  });
}

TEST_P(Offloaded, OneBucketThatAccumulatesAndALargerGroupThatJoinsMatchOneProcess) {
  loop.options.offload = Offload::all;
  loop.options.bucket_bytes = 1 << 20;
  loop.micros = [](int) { return 3; };
  use_body({}, [](Net& net) {
    for (const auto& item : net.named_parameters()) item.value().requires_grad_(item.key() == "b0");
  });
  loop.optimizer = [](Net& net) { return std::make_unique<torch::optim::AdamW>(adamw({net["b0"]})); };
  loop.after_step = [](Net& net, Optimizer& optimizer, int step) {
    if (step == 1) optimizer.add_param_group(std::vector{net["w1"].requires_grad_(true)});
  };
  expect_match();
}

TEST(LargerModel, EachStepUpTrainsNineTenthsOfItsPlannedSizeWhichTheOneBeforeCannot) {
  on_ranks(4, On::sim, [](const World& world) {
    constexpr std::int64_t kCapacity = 4'000'000;
    constexpr std::int64_t kSide = 128;
    sim::set_capacity(kCapacity);
    const auto trains = [&](const Options& options, std::int64_t count) {
      const auto net = std::make_shared<Net>(static_cast<int>(count / (kSide * kSide + kSide)) + 2, 0, kSide);
      NetEngine engine = wrap(net, world, options);
      for (int step = 0; step < 2; ++step) {
        engine.backward(engine.forward(batch({world.rank(), step}, 1)));
        EXPECT_TRUE(engine.step().applied());
      }
    };
    const auto planned = [&](const Options& options) {
      std::int64_t count = 0;
      const shardline::EstimateOptions asked{.ranks = 4,
                                             .stage = options.stage,
                                             .bucket_bytes = options.bucket_bytes,
                                             .offload = options.offload};
      while (shardline::estimate(count + 10'000, asked).total <= kCapacity) count += 10'000;
      return count;
    };
    Options options{.stage = 2, .bucket_bytes = 4 * kSide * kSide};
    std::int64_t smaller = planned(options);
    options.stage = 3;
    for (const Offload offload : {Offload::none, Offload::optimizer}) {
      options.offload = offload;
      EXPECT_GT(planned(options) * 9 / 10, smaller);
      smaller = planned(options);
      trains(options, smaller * 9 / 10);
    }
    options.offload = Offload::all;
    trains(options, 2 * smaller);
    // Last, since running out of memory in the middle of wrapping ends the job.
    options.offload = Offload::none;
    EXPECT_ANY_THROW(trains({.stage = 2, .bucket_bytes = options.bucket_bytes}, planned(options) * 9 / 10));
  });
}

}  // namespace

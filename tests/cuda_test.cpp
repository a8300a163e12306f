// What the CUDA back end does to the cards, as stand-in cards count it. The suites that run everywhere check
// its results.
#include <ATen/detail/CUDAHooksInterface.h>

#include <csignal>

#include "engine/weights/shared_blocks.h"
#include "tests/support/cards.h"
#include "tests/support/warnings.h"

namespace {

using Cuda = OnStandInCards;
using cards::kHost;
using shardline::Offload;
using shardline::World;

/// A layer is four pages of a card's mappings.
constexpr std::int64_t kAcross = 1440;
constexpr std::int64_t kPageBytes = 2 << 20;
constexpr std::int64_t kLayer = 4 * kPageBytes;

std::shared_ptr<Net> wide_net(int layers) { return std::make_shared<Net>(1 + layers, 0, kAcross); }

/// How much `read` grows while all ranks do `work`.
std::int64_t growth(const World& world, const std::function<std::int64_t()>& read,
                    const std::function<void()>& work) {
  const auto at_rest = [&] {
    torch::cuda::synchronize();
    world.barrier();
    const std::int64_t value = read();
    world.barrier();
    return value;
  };
  const std::int64_t before = at_rest();
  work();
  return at_rest() - before;
}

TEST_F(Cuda, ReversedSparseAndMaskedDeviceListsTrainAndTouchNoOtherCard) {
  ASSERT_GE(machine().cards, 4);
  struct Case {
    const char* mask;
    const char* list;
    std::vector<int> cards;
  };
  for (const Case& given :
       {Case{"0,1", "1,0", {1, 0}}, {"0,1,2,3", "0,2,3", {0, 2, 3}}, {"3,1", "cuda", {3, 1}}}) {
    in_processes(static_cast<int>(given.cards.size()), [&](int rank) {
      ::setenv("CUDA_VISIBLE_DEVICES", given.mask, 1);
      const World world = World::from_environment({.devices = given.list});
      EXPECT_EQ(world.job()->members[rank].uuid.substr(10, 2), "0" + std::to_string(given.cards[rank]));
      for (const Offload offload : {Offload::none, Offload::all})
        Loop{.options = {.stage = 3, .offload = offload}}.expect_matches_one_process(world);
      for (c10::DeviceIndex device = 0; std::cmp_less(static_cast<int>(device), torch::cuda::device_count());
           ++device)
        EXPECT_EQ(at::detail::getCUDAHooks().hasPrimaryContext(device), device == world.device().index());
    });
  }
}

TEST_F(Cuda, AStepConnectsNothingStartsNoThreadAndCopiesFromOneOwnerAtATime) {
  on_ranks(2, On::native, [](const World& world) {
    const cards::Counts& counts = machine().counts;
    NetEngine engine =
        wrap(wide_net(4), world, {.stage = 3, .bucket_bytes = kLayer, .cache_bytes = 2 * kLayer});
    const auto unwanted = [&] { return counts.connections + counts.launch_threads + counts.mixed_copies; };
    EXPECT_EQ(growth(world, unwanted, [&] { train(engine, world.rank(), 0, 3); }), 0);

    const auto step = [&] { train(engine, world.rank(), 3, 4); };
    const auto host_waits = [&] { return counts.host_waits.load(); };
    const std::int64_t of_measuring = growth(world, host_waits, [] {});
    // Each rank reads the decision of the step before, which the device made long ago.
    EXPECT_EQ(growth(world, host_waits, step), of_measuring + world.size());
    // Half of the gradients, and its half of the weights once or twice.
    const double sent = static_cast<double>(growth(world, [&] { return counts.moved[0][1].load(); }, step));
    EXPECT_NEAR(sent / (4 * kLayer), 1.25, 0.26);
  });
}

TEST_F(Cuda, TheEnginesCallsToTheDriverDoNotGrowWithEachTensor) {
  on_ranks(2, On::native, [](const World& world) {
    const cards::Counts& counts = machine().counts;
    const auto calls = [&] {
      return counts.kernels + counts.copies + counts.event_calls + counts.allocations;
    };
    const auto beyond_the_model = [&](int stage, int layers) {
      const auto net = std::make_shared<Net>(layers);
      net->to(world.device());
      const Tensor x = batch({}).to(world.device());
      const std::int64_t own = growth(world, calls, [&] { net->forward(x).backward(); });
      NetEngine engine = wrap(net, world, {.stage = stage, .bucket_bytes = 1 << 20});
      train(engine, world.rank(), 0, 3);
      return growth(world, calls, [&] { train(engine, world.rank(), 3, 4); }) - own;
    };
    for (const int stage : {2, 3})
      EXPECT_LT(beyond_the_model(stage, 150) - beyond_the_model(stage, 15), 20) << stage;
  });
}

TEST_F(Cuda, OffloadMovesTheBytesThatTheDocsSay) {
  struct Case {
    shardline::Options options;
    int micros;
    double up;  ///< Bytes for each parameter, in a step.
    double down;
  };
  constexpr auto kAll = Offload::all;
  constexpr auto kState = Offload::optimizer;
  constexpr auto kNarrow = shardline::Precision::bf16;
  for (const Case& each : {Case{{.precision = kNarrow, .offload = kState}, 1, 10, 10},
                           {{.precision = kNarrow, .offload = kState, .state_bits = 8}, 1, 3.125, 3.125},
                           {{.precision = kNarrow, .offload = kAll}, 3, 10 + 3 * 4, 10 + 3 * 4},
                           {{.stage = 3,
                             .precision = kNarrow,
                             .offload = kAll,
                             .cache_bytes = 1 << 30,
                             .state_bits = 8,
                             .gradient_bits = 16},
                            2,
                            5.125 + 2 * 2 + 2 * 2,
                            5.125 + 2 * 2}}) {
    on_ranks(2, On::native, [&](const World& world) {
      constexpr std::int64_t kSide = 256;
      const auto net = std::make_shared<Net>(8, 0, kSide);
      double count = 0;
      for (const Tensor& parameter : net->parameters()) count += static_cast<double>(parameter.numel());
      shardline::Options options = each.options;
      options.bucket_bytes = 1 << 18;
      NetEngine engine = wrap(net, world, options);
      const Tensor x = engine.place(batch({}));
      const auto step = [&] {
        for (int micro = 0; micro < each.micros; ++micro) engine.backward(engine.forward(x));
        engine.step();
      };
      step();
      const auto& moved = machine().counts.moved;
      const auto per_parameter = [&](const std::function<std::int64_t()>& read) {
        return static_cast<double>(growth(world, read, step)) / count;
      };
      EXPECT_NEAR(per_parameter([&] { return moved[kHost][0] + moved[kHost][1]; }), each.up, 0.01 * each.up);
      EXPECT_NEAR(per_parameter([&] { return moved[0][kHost] + moved[1][kHost]; }), each.down,
                  0.01 * each.down);
    });
  }
}

TEST_F(Cuda, EveryOptionsCollectivesAreConnectedAtWrapping) {
  on_ranks(2, On::native, [](const World& world) {
    NetEngine engine = wrap(std::make_shared<Net>(), world,
                            {.precision = shardline::Precision::bf16, .reduce_in_fp32 = true});
    EXPECT_EQ(growth(
                  world, [] { return machine().counts.connections.load(); },
                  [&] { train(engine, world.rank(), 0, 1); }),
              0);
  });
}

TEST_F(Cuda, EachRankCopiesItsOwnRunFirst) {
  on_ranks(3, On::native, [](const World& world) {
    shardline::Job& job = *world.job();
    shardline::DeviceContext device(job);
    shardline::Communicator comm(job, job.team, device, {}, 0);
    const auto runs = shardline::SharedBlocks(job, job.team, false, comm).allocate({6 * kPageBytes}).runs;
    ASSERT_EQ(runs.size(), 3);
    for (int turn = 0; turn < 3; ++turn)
      EXPECT_EQ(runs[turn].begin, (world.rank() + turn) % 3 * 2 * kPageBytes);
  });
}

TEST_F(Cuda, AFrameworksEarlierCollectiveFindsTheLaunchOrderSet) {
  in_processes(2, [](int rank) {
    const World world = join_on(On::gloo);
    const Tensor value = torch::ones({1}, c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(rank)));
    const c10::DeviceGuard on_device(value.device());
    ncclComm_t comm = nullptr;
    ASSERT_EQ(start_nccl(world, comm), ncclSuccess);
    const std::int64_t before = machine().counts.unordered_launches;
    ncclAllReduce(value.data_ptr(), value.data_ptr(), 1, ncclFloat32, ncclSum, comm, nullptr);
    EXPECT_EQ(value.item<float>(), 2);
    EXPECT_EQ(machine().counts.unordered_launches, before);
  });
}

TEST_F(Cuda, WithoutPeerAccessOrSightTheWeightsAloneGoToTheHost) {
  for (const bool masked : {false, true}) {
    machine().peer_access = masked;
    machine().host_allocations = !masked;
    in_processes(2, [&](int rank) {
      if (masked) ::setenv("CUDA_VISIBLE_DEVICES", std::to_string(rank).c_str(), 1);
      const World world = join_on(On::native);
      Loop loop{.options = {.stage = 3, .bucket_bytes = kLayer}, .model = [] { return wide_net(2); }};
      loop.after_step = [](Net& net, Optimizer&, int) { net["w1"].detach().mul_(0.9); };
      loop.expect_matches_one_process(world);

      const Warnings warnings;
      NetEngine engine = wrap(wide_net(2), world, loop.options);
      EXPECT_EQ(warnings.count("weights of stage 3 in pinned host memory"), rank == 0 ? 1 : 0);
      train(engine, rank, 0, 1);
      const shardline::Memory held = engine.memory();
      EXPECT_EQ(held.parameters, 0);
      EXPECT_NEAR(held.host, kLayer, kPageBytes);
      EXPECT_GT(held.optimizer, 1.9 * kLayer);
    });
  }
}

TEST_F(Cuda, OffloadedWeightsArePinnedOnceForTheHost) {
  on_ranks(3, On::native, [](const World& world) {
    const auto net = wide_net(4);
    for (const auto& item : net->named_parameters()) item.value().requires_grad_(item.key() == "b0");
    std::optional<NetEngine> engine;
    const shardline::Options options{.stage = 3, .bucket_bytes = kLayer, .offload = Offload::all};
    const std::int64_t pinned = growth(
        world, [] { return machine().used(kHost); },
        [&] { engine.emplace(net, adamw({(*net)["b0"]}), world, options); });
    EXPECT_NEAR(static_cast<double>(pinned) / (4 * kLayer), 1.1, 0.15);
  });
}

TEST_F(Cuda, RunningOutOfMemoryTellsAllRanksWhoWhatIsHeldAndWhatToTry) {
  machine().memory = 20 * kLayer;
  // Too little for NCCL's first uses, for the state, and for the activations.
  for (const int taken : {19, 16, 5}) {
    const bool wrapping = taken > 5;
    const auto body = [&](const World& world) {
      // Only rank 1 is short of memory.
      Tensor other;
      if (world.rank() == 1)
        other = torch::empty({taken * kLayer}, at::TensorOptions(world.device()).dtype(c10::kByte));
      const auto run = [&] {
        NetEngine engine = wrap(wide_net(4), world, {.stage = 2, .bucket_bytes = kLayer});
        EXPECT_FALSE(wrapping);
        engine.backward(engine.forward(batch({}, world.rank() == 1 ? 4000 : 4)));
        engine.step();
      };
      const std::vector<std::string> phrases{"out of memory", "shardline holds", "on cuda:1",
                                             "a card of 167.8 MB", "offload=\"all\""};
      if (world.rank() == 1) return expect_error<c10::OutOfMemoryError>(run, phrases);
      auto naming = phrases;
      naming.emplace_back("rank 1");
      expect_error<shardline::RankError>(run, naming);
    };
    on_ranks(2, On::native, body);
  }
}

TEST_F(Cuda, APeerThatDiesWhileNcclConnectsIsNamedAndNothingIsFreedUnderTheCaller) {
  for (const char* blocking : {"1", "0"}) {
    const std::int64_t before = machine().counts.unsafe_aborts;
    const auto body = [&](const World& world) {
      ::setenv("NCCL_COMM_BLOCKING", blocking, 1);
      shardline::Job& job = *world.job();
      shardline::DeviceContext device(job);
      shardline::Communicator comm(job, job.team, device, {}, 0);
      comm.drain();
      world.barrier();
      if (world.rank() == 1) ::usleep(200'000), ::raise(SIGKILL);
      expect_error<shardline::RankError>([&] { comm.connect_pairs(), world.barrier(); }, {"rank 1 died"});
    };
    on_ranks(2, On::native, body, {1});
    EXPECT_EQ(machine().counts.unsafe_aborts, before);
  }
}

TEST_F(Cuda, TeardownEndsThoughAnotherCommunicatorsKernelNeverDoes) {
  const auto body = [](const World& world) {
    auto net = std::make_shared<Net>();
    ncclComm_t comm = nullptr;
    ASSERT_EQ(start_nccl(world, comm), ncclSuccess);
    const Tensor value = torch::ones({1}, world.device());
    ncclAllReduce(value.data_ptr(), value.data_ptr(), 1, ncclFloat32, ncclSum, comm, nullptr);  // connects
    {
      NetEngine engine = wrap(net, world, {.stage = 3});
      train(engine, world.rank(), 0, 1);
      torch::cuda::synchronize();
      world.barrier();
      if (world.rank() == 1) ::raise(SIGKILL);
      ncclAllReduce(value.data_ptr(), value.data_ptr(), 1, ncclFloat32, ncclSum, comm, nullptr);
      expect_error<shardline::RankError>([&] { world.barrier(); }, {"rank 1 died"});
      ::alarm(60);
    }
    net.reset();
  };
  on_ranks(2, On::native, body, {1});
}

}  // namespace

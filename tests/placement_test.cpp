// The mistakes of docs/reference/errors.md, on the simulated accelerator.
#include "engine/host/link.h"
#include "engine/world/job.h"
#include "tests/sim/accelerator.h"
#include "tests/support/loop.h"

namespace {

using shardline::PlacementError;
using shardline::RankError;
using shardline::World;

/// One rank, on the second device, so that the first is somebody else's.
void on_second_device(const std::function<void(const World&)>& body) {
  in_processes(1, [&](int) { body(join_on(On::sim, {.devices = "1"})); });
}

TEST(FoundingCase, ClosureBoundToTheOriginalModuleIsStoppedBeforeItsKernel) {
  on_second_device([](const World& world) {
    const auto original = std::make_shared<Net>();
    original->to(sim::device(0));
    const auto replica = std::make_shared<Net>();
    NetEngine engine = wrap(replica, world);
    const std::int64_t launches = sim::launches(sim::device(0));
    replica->body = [&](Net&, const Tensor& x, const At&) { return loss_of(original->layer(0, x)); };
    expect_error<PlacementError>([&] { engine.forward(batch({})); },
                                 {"rank 0 (sim:1)", "sim:0", "aten::linear", "'weight'", "closure"});
    replica->body = [cached = sim::device(0)](Net&, const Tensor& x, const At&) {
      return loss_of(x + torch::ones({1}, cached));
    };
    expect_error<PlacementError>([&] { engine.forward(batch({})); },
                                 {"aten::ones", "sim:0", "cached device"});
    EXPECT_EQ(sim::launches(sim::device(0)), launches);
  });
}

TEST(FoundingCase, EmbeddingInAPlainContainerIsFoundOnAnyDevice) {
  on_second_device([](const World& world) {
    for (const auto& [device, phrase] : {std::pair(sim::device(0), "sim:0"),
                                         {c10::kCPU, "is on cpu"},
                                         {world.device(), "never be trained"}}) {
      const std::map<std::string, Tensor> lookup{{"user", torch::ones({9, kWidth}, device).requires_grad_()}};
      const auto net = std::make_shared<Net>();
      net->body = [&](Net& n, const Tensor& x, const At&) {
        return loss_of(torch::linear(n.layer(0, x), lookup.at("user")));
      };
      NetEngine engine = wrap(net, world);
      expect_error<PlacementError>([&] { train(engine, 0, 0, 2); },
                                   {"trainable tensor of shape [9, 12]", phrase, "register"});
    }
  });
}

TEST(FoundingCase, AnyDeviceListWorksAndAWrongOneListsWhatExists) {
  for (const auto& [list, indices] : {std::pair("1,2,3", std::array{1, 2, 3}), {"0,2,3", {0, 2, 3}}}) {
    in_processes(3, [&](int rank) {
      ::setenv("SHARDLINE_DEVICES", list, 1);
      const World world = join_on(On::sim);
      EXPECT_EQ(world.device(), sim::device(indices.at(rank)));
      Loop().expect_matches_one_process(world);
      for (int other = 0; other < sim::kDevices; ++other) {
        EXPECT_EQ(sim::launches(sim::device(other)) > 0, other == indices.at(rank));
      }
    });
  }
  in_processes(2, [](int) {
    expect_error<PlacementError>([] { join_on(On::sim, {.devices = "3,4"}); }, {"'4'", "3 (GPU-3333)"});
  });
}

TEST(FoundingCase, PlainDeviceIsTheRanksOwnUnderPbsAndAMisplacedModelIsMoved) {
  in_processes(2, [](int rank) {
    for (const char* name : {"RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"}) ::unsetenv(name);
    for (const char* name : {"PALS_RANKID", "PALS_LOCAL_RANKID"}) {
      ::setenv(name, std::to_string(rank).c_str(), 1);
    }
    const World world = join_on(On::sim);
    EXPECT_EQ(torch::ones({1}, sim::kType).device(), sim::device(rank));
    const auto net = std::make_shared<Net>();
    auto norm = net->register_module(
        "norm", torch::nn::InstanceNorm1d(
                    torch::nn::InstanceNorm1dOptions(4).affine(true).track_running_stats(true)));
    net->body = [&](Net& n, const Tensor& x, const At&) {
      return loss_of(norm->forward(n.layer(0, x).unsqueeze(0)));
    };
    net->to(sim::device(0));
    NetEngine engine = wrap(net, world);
    for (const auto& tensors : {net->parameters(), net->buffers()}) {
      for (const Tensor& tensor : tensors) EXPECT_EQ(tensor.device(), world.device());
    }
    train(engine, rank, 0, 2);
  });
}

struct Indices : torch::data::datasets::BatchDataset<Indices, std::vector<std::size_t>> {
  std::vector<std::size_t> get_batch(torch::ArrayRef<std::size_t> indices) override { return indices.vec(); }
  [[nodiscard]] std::optional<std::size_t> size() const override { return 100; }
};

std::vector<std::size_t> epochs_of(const shardline::DistributedSampler& sampler, int epochs) {
  const auto loader = torch::data::make_data_loader(Indices(), sampler, 4);
  std::vector<std::size_t> drawn;
  for (int epoch = 0; epoch < epochs; ++epoch) {
    for (const auto& indices : *loader) drawn.insert(drawn.end(), indices.begin(), indices.end());
  }
  return drawn;
}

TEST(FoundingCase, DataIsFetchedOnceAndSharedOutDisjointly) {
  const Scratch scratch;
  on_ranks(3, On::sim, [&](const World& world) {
    for (const bool per_node : {false, true}) {
      const auto file = scratch / (per_node ? "node" : "job");
      world.run_once([&] { write_file(file, read_file(file) + std::to_string(world.rank())); },
                     {.per_node = per_node});
      EXPECT_EQ(read_file(file), "0");
    }
    const auto failing = [&] { world.run_once([] { throw std::runtime_error("no network"); }); };
    world.rank() == 0 ? expect_error<std::runtime_error>(failing, {"no network"})
                      : expect_error<RankError>(failing, {"rank 0", "no network"});

    const auto drawn = epochs_of({100, world}, 2);
    ASSERT_EQ(drawn.size(), 66);
    EXPECT_FALSE(std::is_permutation(drawn.begin(), drawn.begin() + 33, drawn.begin() + 33));
    std::set<std::size_t> first_epoch;
    for (const auto& share : world.job()->team.all_gather({"test", 60}, drawn)) {
      first_epoch.insert(share.begin(), share.begin() + 33);
    }
    EXPECT_EQ(first_epoch.size(), 99);
    EXPECT_EQ(epochs_of({100, world, {.consumed = 24}}, 2), std::vector(drawn.begin() + 8, drawn.end()));
  });
}

TEST(Placement, TwoRanksOnOneGpuAreRefusedUnlessAskedFor) {
  in_processes(2, [](int) {
    expect_error<PlacementError>([] { join_on(On::sim, {.devices = "2"}); },
                                 {"rank 0", "rank 1", "GPU-2222", "share_devices"});
  });
  in_processes(2, [](int) {
    Loop().expect_matches_one_process(join_on(On::sim, {.devices = "2", .share_devices = true}));
  });
}

TEST(Placement, AMovedReplacedOrConvertedTensorIsNamed) {
  on_second_device([](const World& world) {
    const auto expect_named = [&](const std::function<void(Net&)>& change,
                                  const std::vector<std::string>& phrases) {
      const auto net = std::make_shared<Net>();
      net->register_buffer("table", torch::ones({3}));
      net->register_module("head", torch::nn::Linear(2, 2));
      NetEngine engine = wrap(net, world, {.audit_steps = 0});
      train(engine, 0, 0, 1);
      change(*net);
      expect_error<PlacementError>([&] { train(engine, 0, 1, 2); }, phrases);
    };
    expect_named([](Net& net) { net["table"].set_data(net["table"].to(sim::device(0))); },
                 {"model.table", "sim:0", "sim:1"});
    expect_named([](Net& net) { net.to(c10::kCPU); }, {"model.w0", "cpu"});
    expect_named([](Net& net) { net.to(torch::kDouble); }, {"model.w0", "Double"});
    expect_named([](Net& net) { net.replace_module("head", torch::nn::Linear(2, 2)); },
                 {"model.head.weight", "replaced"});
    expect_named([](Net& net) { net.register_parameter("late", torch::ones({1})); },
                 {"model.late", "never be trained"});
  });
}

TEST(Placement, TheAuditCoversBackwardAndCanStayOn) {
  on_second_device([](const World& world) {
    const auto net = std::make_shared<Net>();
    NetEngine engine = wrap(net, world, {.audit_steps = -1});
    train(engine, 0, 0, 5);
    const Tensor foreign = torch::ones({kWidth}, sim::device(2));
    const Tensor hidden = net->layer(0, engine.place(batch({})));
    hidden.register_hook([&](const Tensor& gradient) { return gradient * foreign; });
    expect_error<PlacementError>([&] { engine.backward(loss_of(hidden)); }, {"aten::mul", "sim:2"});
  });
}

TEST(Placement, LegitimateOperandsAndLeavesRaiseNoAlarm) {
  on_second_device([](const World& world) {
    const auto net = std::make_shared<Net>();
    const Tensor elsewhere = net->register_buffer("elsewhere", torch::ones({kWidth}, sim::device(3)));
    const Tensor input = batch({}).to(world.device()).requires_grad_();
    const Tensor temperature = torch::ones({}, world.device()).requires_grad_();
    const Tensor fixed = torch::ones({}, world.device()).requires_grad_();
    torch::optim::SGD second(std::vector{temperature}, 0.1);
    net->body = [&](Net& n, const Tensor& x, const At&) {
      const Tensor on_cpu = torch::rand({kWidth}).softmax(0);
      const Tensor shape_only = torch::ones({2}, c10::kMeta) + 1;
      const Tensor picked = n.layer(0, x).index({torch::tensor({0, 2})}) * torch::tensor(shape_only.size(0));
      return loss_of(picked + on_cpu.to(x.device()) + (elsewhere * 2).to(x.device())) * temperature * fixed;
    };
    NetEngine engine = wrap(net, world, {.ignore = {"elsewhere"}, .audit_steps = -1});
    engine.ignore(fixed);
    for (int step = 0; step < 4; ++step) {
      engine.backward(engine.forward(input * 2));
      EXPECT_TRUE(engine.step().applied());
      second.step();
    }
    EXPECT_EQ(elsewhere.device(), sim::device(3));
  });
}

TEST(Placement, NestedBatchesArePlacedAndKeepTheirTypes) {
  on_second_device([](const World& world) {
    NetEngine engine = wrap(std::make_shared<Net>(), world,
                            {.precision = shardline::Precision::bf16, .ignore = {"lengths"}});
    const Tensor ids = torch::arange(3);
    using Fields = std::map<std::string, std::vector<Tensor>>;
    const auto [fields, label, maybe, example] =
        engine.place(std::tuple(Fields{{"ids", {ids}}, {"lengths", {ids}}}, std::string("cat"),
                                std::optional<Tensor>(), torch::data::Example<>(batch({}), ids)));
    EXPECT_EQ(fields.at("ids")[0].device(), world.device());
    EXPECT_EQ(fields.at("ids")[0].scalar_type(), torch::kLong);
    EXPECT_TRUE(fields.at("lengths")[0].is_cpu());
    EXPECT_EQ(label, "cat");
    EXPECT_FALSE(maybe);
    EXPECT_EQ(example.data.scalar_type(), torch::kBFloat16);
    EXPECT_EQ(example.target.device(), world.device());
  });
}

TEST(Placement, OurOwnKernelsCheckTheirOperands) {
  on_second_device([](const World& world) {
    const auto kernels = world.job()->backend->make_kernels(world.device(), world.rank());
    const auto foreign = shardline::View::allocate(sim::device(0), shardline::DType::f32, 8);
    expect_error<PlacementError>([&] { kernels->zero(foreign); }, {"pack", "sim:0"});
    EXPECT_EQ(sim::launches(sim::device(0)), 0);
  });
}

TEST(Placement, OtherRanksStopWithTheSameCause) {
  on_ranks(2, On::sim, [](const World& world) {
    const auto net = std::make_shared<Net>();
    const Tensor table = net->register_buffer("table", torch::ones({3}));
    NetEngine engine = wrap(net, world);
    if (world.rank() == 1) table.set_data(table.cpu());
    expect_error<shardline::Error>([&] { train(engine, world.rank(), 0, 1); },
                                   {"PlacementError on rank 1", "model.table"});
  });
}

TEST(Rendezvous, SaysWhoIsMissingAndWhichAddressWasTried) {
  in_processes(3, [](int rank) {
    if (rank == 2) return;
    const std::string address = std::string("127.0.0.1:") + std::getenv("MASTER_PORT");
    expect_error<RankError>([] { join_on(On::gloo, {.timeout = 2}); },
                            {"rank 2 of 3 did not arrive", address});
  });
  in_processes(1, [](int) {
    const std::string port = std::to_string(shardline::port_of(shardline::listen_on(0, true)));
    for (const auto& [name, value] : {std::pair("RANK", "1"),
                                      {"WORLD_SIZE", "2"},
                                      {"MASTER_ADDR", "127.0.0.1"},
                                      {"MASTER_PORT", port.c_str()}}) {
      ::setenv(name, value, 1);
    }
    expect_error<RankError>([] { join_on(On::gloo, {.timeout = 0.3}); },
                            {"rank 0 did not answer at 127.0.0.1:" + port});
  });
}

}  // namespace

// Weights alone: the files that users bring, and exports.
#include "tests/support/model_files.h"

#include "engine/checkpoint/state_dict.h"
#include "engine/cli/model_size.h"
#include "engine/util/files.h"
#include "engine/util/paths.h"
#include "tests/sim/accelerator.h"
#include "tests/support/file_faults.h"
#include "tests/support/loop.h"
#include "tests/support/warnings.h"

namespace {

namespace fs = std::filesystem;
using shardline::CheckpointError;
using shardline::FileError;
using shardline::load_weights;
using shardline::ModelSize;
using shardline::World;
using Names = std::vector<std::string>;

/// Two layers' weights do not fit in a part of this size.
constexpr shardline::ExportOptions kSplit{.max_shard_size = 700};

void alone(const std::function<void(const World&)>& body) { on_ranks(1, On::gloo, body); }

void expect_holds(const fs::path& source, const Net& expected) {
  Net loaded(4, 99);
  load_weights(loaded, source);
  expect_close(weights_of(loaded), weights_of(expected), 0);
}

TEST(ModelFiles, ASplitExportIsReadByItsFolderItsIndexOrLinksAsInTheHubsCache) {
  const Scratch scratch;
  alone([&](const World& world) {
    const auto net = std::make_shared<Net>();
    NetEngine engine = wrap(net, world);
    engine.export_weights(scratch / "split", kSplit);
    engine.save(scratch / "saved");
    const Names files = shardline::names_in(scratch / "split");
    ASSERT_GE(files.size(), 5);
    const fs::path snapshot = scratch / "hub/snapshots/0a1b";
    for (const fs::path& folder : {snapshot, scratch / "hub/refs"}) fs::create_directories(folder);
    write_file(scratch / "hub/refs/main", "0a1b");
    for (const std::string& file : files) fs::create_symlink("../../../split/" + file, snapshot / file);
    const std::string data = shardline::Manifest::read(scratch / "saved").folder;
    fs::create_directories(scratch / "linked" / data);
    for (const std::string& file : {std::string("manifest.json"), data + "/rank-00000.safetensors"}) {
      fs::create_symlink(scratch / "saved" / file, scratch / "linked" / file);
    }
    for (const fs::path& source :
         {scratch / "split", scratch / "split/model.safetensors.index.json", snapshot, scratch / "hub",
          scratch / "linked", scratch / "saved/manifest.json"}) {
      expect_holds(source, *net);
      EXPECT_EQ(ModelSize::parse(source).count(), 4 * (kWidth * kWidth + kWidth)) << source;
    }
    engine.load(scratch / "linked");
    EXPECT_EQ(ModelSize::parse(scratch / "split" / files[1]).count(), 4 * (kWidth * kWidth + kWidth));
    fs::remove(scratch / "split" / files[1]);
    expect_error<CheckpointError>([&] { load_weights(*net, snapshot); },
                                  {files[1], "link to a file that is missing"});
  });
}

TEST(ModelFiles, ANonStrictLoadTakesWhatMatchesAndReturnsTheRest) {
  const Scratch scratch;
  alone([&](const World& world) {
    const auto net = std::make_shared<Net>(1);
    net->register_parameter("old_head", torch::ones(3));
    wrap(net, world).export_weights(scratch / "model.safetensors");
    Net other(2, 1);
    auto expected = weights_of(other);
    expect_error<CheckpointError>([&] { load_weights(other, scratch / "model.safetensors"); },
                                  {"lacks b1", "strict"});
    expect_close(weights_of(other), expected, 0);
    const auto [missing, unexpected] = load_weights(other, scratch / "model.safetensors", {.strict = false});
    EXPECT_EQ(missing, (Names{"w1", "b1"}));
    EXPECT_EQ(unexpected, Names{"old_head"});
    for (const char* name : {"w0", "b0"}) expected[name] = weights_of(*net).at(name);
    expect_close(weights_of(other), expected, 0);
    Net wider(1, 0, 13);
    expect_error<CheckpointError>(
        [&] { load_weights(wider, scratch / "model.safetensors", {.strict = false}); },
        {"b0 is [12] there and [13] here"});
  });
}

TEST(ModelFiles, WhatCannotBeReadIsRefusedWithItsCause) {
  const auto one = [](const std::string& name, const std::string& dtype) {
    return safetensors_bytes(
        "{\"" + name + R"(":{"dtype":")" + dtype + R"(","shape":[4],"data_offsets":[0,4]}})", 4);
  };
  const std::string index = "model.safetensors.index.json";
  const std::vector<std::pair<std::map<std::string, std::string>, Names>> cases{
      {{{"model.safetensors", one("w", "F5_E9")}}, {"w in the dtype F5_E9"}},
      {{{"model.safetensors", "version https://git-lfs.github.com/spec/v1\n"}}, {"git lfs pull"}},
      {{{"model.safetensors", "PK\3\4 an archive"}}, {"torch.save"}},
      {{{"model.safetensors",
         safetensors_bytes(R"({"a.weight":{"dtype":"F8_E4M3","shape":[2,2],"data_offsets":[0,4]},
                               "a.weight_scale_inv":{"dtype":"F32","shape":[1],"data_offsets":[4,8]}})",
                           8)}},
       {"is quantised", "a.weight_scale_inv"}},
      {{{"pytorch_model.bin", ""}}, {"pickles"}},
      {{{"a.safetensors", ""}, {"b.safetensors", ""}}, {"both a.safetensors and b.safetensors"}},
      {{{"m-00001-of-00002.safetensors", one("w", "U8")}}, {"m-00002-of-00002.safetensors is missing"}},
      {{{index, R"({"weight_map": {"w": "../outside"}})"}}, {"no file inside its folder"}},
      {{{index, R"({"weight_map": {"w": "/outside"}})"}}, {"no file inside its folder"}},
      {{{index, R"({"weight_map": {"w": "1"}})"}, {"1", one("v", "U8")}}, {"1 lacks w"}},
      {{{index, R"({"model_type": "gpt2"})"}}, {"no weight_map"}},
      {{{index, std::string(100'000, '[')}}, {"nested"}},
  };
  alone([&](const World&) {
    Net net(0);
    net.register_parameter("w", torch::zeros(4));
    for (const auto& [files, phrases] : cases) {
      const Scratch scratch;
      for (const auto& [name, content] : files) write_file(scratch / name, content);
      expect_error<CheckpointError>([&] { load_weights(net, scratch / ""); }, phrases);
    }
  });
}

TEST(ModelFiles, TwoValuesForATiedWeightAreRefusedByName) {
  const Scratch scratch;
  alone([&](const World& world) {
    const auto with_head = [](const std::function<Tensor(Net&)>& head) {
      auto net = std::make_shared<Net>();
      net->register_parameter("head", head(*net));
      return net;
    };
    const auto tied = with_head([](Net& net) { return net["w0"]; });
    wrap(with_head([](Net& net) { return net["w0"].detach().clone(); }), world)
        .export_weights(scratch / "same");
    wrap(with_head([](Net& net) { return net["w0"].detach() + 1; }), world).export_weights(scratch / "other");
    load_weights(*tied, scratch / "same");
    expect_error<CheckpointError>([&] { load_weights(*tied, scratch / "other"); },
                                  {"different values for w0 and head"});
  });
}

TEST(ModelFiles, OfSeveralSourcesTheLastWinsAndAnAdaptersBaseIsChecked) {
  const Scratch scratch;
  on_ranks(2, On::native, [&](const World& world) {
    const auto tuned = std::make_shared<Net>(4, 1);
    wrap(tuned, world).export_weights(scratch / "base");
    wrap(std::make_shared<Net>(4, 2), world).export_weights(scratch / "other");
    (*tuned)["w0"].requires_grad_(false);
    NetEngine engine = wrap(tuned, world);
    train(engine, world.rank(), 0, 2);
    engine.save(scratch / "tuned", "null", {.frozen = false});

    const auto net = std::make_shared<Net>(4, 3);
    const Warnings warnings;
    wrap(net, world, {.weights = scratch / "other", .more_weights = {scratch / "base", scratch / "tuned"}});
    expect_close(weights_of(*net), weights_of(*tuned), 0);
    EXPECT_EQ(warnings.count("lacks"), 0);
    expect_error<shardline::Error>(
        [&] { wrap(net, world, {.weights = scratch / "other", .more_weights = {scratch / "tuned"}}); },
        {"w0 is not the one that was trained on"});
  });
}

TEST(ModelFiles, AnExportKeepsThePermissionsOfTheOneThatItReplaces) {
  const Scratch scratch;
  alone([&](const World& world) {
    constexpr fs::perms kPrivate = fs::perms::owner_read | fs::perms::owner_write;
    NetEngine engine = wrap(std::make_shared<Net>(), world);
    engine.export_weights(scratch / "");
    fs::permissions(scratch / "model.safetensors", kPrivate);
    for (const shardline::ExportOptions& form : {shardline::ExportOptions(), kSplit, kSplit, {}}) {
      engine.export_weights(scratch / "", form);
      for (const fs::path& file : fs::directory_iterator(scratch / "")) {
        if (file.extension() != ".safetensors") continue;
        EXPECT_EQ(fs::status(file).permissions(), kPrivate) << file;
      }
    }
  });
}

TEST(ModelFiles, AnExportKilledAtEveryFileOperationLeavesTheOldModelOrTheNew) {
  const std::array<shardline::ExportOptions, 2> forms{
      {{.max_shard_size = 2000}, {.max_shard_size = 1 << 20}}};
  // From split to split, from one file to split, and from split to one file.
  for (const auto& [before, after] : {std::pair(0, 0), {1, 0}, {0, 1}}) {
    const Scratch attempts;
    int operations = 0;
    for (; !fs::exists(attempts / "survived") && !HasFailure(); ++operations) {
      in_processes(1,
                   [&, from = before, to = after](int) {
                     const World world = join_on(On::gloo);
                     wrap(std::make_shared<Net>(4, 0), world)
                         .export_weights(attempts / std::to_string(operations), forms.at(from));
                     NetEngine engine = wrap(std::make_shared<Net>(4, 1), world);
                     arm_file_fault(FileFault::kill, operations);
                     engine.export_weights(attempts / std::to_string(operations), forms.at(to));
                     arm_file_fault(FileFault::none, 0);
                     write_file(attempts / "survived", "");
                   },
                   {0});
    }
    alone([&, to = after](const World& world) {
      NetEngine engine = wrap(std::make_shared<Net>(), world);
      for (int i = 0; i < operations; ++i) {
        const fs::path folder = attempts / std::to_string(i);
        Net loaded(4, 2);
        load_weights(loaded, folder);
        const bool is_new = i + 1 == operations || !loaded["w0"].equal(Net(4, 0)["w0"]);
        expect_close(weights_of(loaded), weights_of(Net(4, is_new ? 1 : 0)), 0);
        engine.export_weights(folder, forms.at(1 - to));
        EXPECT_EQ(shardline::names_in(folder).size(), to == 0 ? 1 : 3) << "leftovers stayed";
      }
    });
  }
}

TEST(Paths, UrlsAreRefusedAndTheHomeFolderIsExpanded) {
  const Scratch scratch;
  alone([&](const World& world) {
    for (const char* folder : {"home", "work"}) fs::create_directory(scratch / folder);
    ::setenv("HOME", (scratch / "home").c_str(), 1);
    fs::current_path(scratch / "work");
    const auto net = std::make_shared<Net>();
    NetEngine engine = wrap(net, world);
    for (const char* url : {"s3://bucket/run", "gs:/bucket/run", "simplecache::s3://bucket/run"}) {
      expect_error<CheckpointError>([&] { engine.save(url); }, {url, "URL"});
      expect_error<CheckpointError>([&] { engine.export_weights(url); }, {url, "URL"});
      expect_error<CheckpointError>([&] { engine.load(url); }, {url, "URL"});
    }
    engine.save("~/run");
    engine.load("~/run");
    engine.export_weights("file://" + (scratch / "home/model.safetensors").string());
    EXPECT_TRUE(fs::is_empty("."));
    for (const fs::path& source : {scratch / "home/run", fs::path("~/model.safetensors")})
      expect_holds(source, *net);

    engine.save("./~/released");  // where the first release put "~/released"
    expect_holds("~/released", *net);
  });
}

TEST(ModelSize, PredictsThePeakOfAModelWithALargeEmbeddingTiedOrNot) {
  const Scratch scratch;
  on_ranks(1, On::sim, [&](const World& world) {
    for (const bool tied : {false, true}) {
      const auto net = std::make_shared<Net>(0);
      const Tensor table = net->register_parameter("table", torch::randn({4000, 256}));
      if (tied) net->register_parameter("head", table);
      net->register_buffer("statistics", torch::zeros(100));
      net->body = [tied](Net& n, const Tensor&, const At&) {
        const Tensor rows = n["table"].narrow(0, 0, 2);
        return loss_of(tied ? rows.matmul(n["head"].t()) : rows);
      };
      NetEngine engine(net, adamw({table}), world, {.bucket_bytes = 128 << 10});
      engine.export_weights(scratch / "model.safetensors");
      const ModelSize size = ModelSize::parse(scratch / "model.safetensors");
      EXPECT_EQ(size.count(), 4000 * 256);
      const std::int64_t planned = size.footprint({.bucket_bytes = 128 << 10}).peak();
      sim::set_capacity(planned * 103 / 100);
      train(engine, 0, 0, 3);
      sim::set_capacity(planned * 97 / 100);
      EXPECT_THROW(engine.backward(engine.forward(batch({}))), c10::OutOfMemoryError) << "tied: " << tied;
      sim::set_capacity(INT64_MAX);
    }
  });
}

TEST(ModelSize, CountsACacheThatHoldsALayerAsItIsStored) {
  constexpr std::int64_t kSide = 1024;
  constexpr std::int64_t kBucket = 1 << 20;
  shardline::StateDict state;
  for (int layer = 0; layer < 8; ++layer) {
    for (const char* part : {".up.weight", ".gate.weight", ".down.weight"})
      state.tensors["layers." + std::to_string(layer) + part] = {c10::kFloat, {kSide, kSide}, {}};
  }
  const ModelSize size = ModelSize::of(state);
  const auto cache_of = [&](shardline::EstimateOptions options) {
    const std::int64_t by_default = size.footprint(options).held.scratch;
    options.cache_bytes = 1;
    return by_default - size.footprint(options).held.scratch + 1;
  };
  shardline::EstimateOptions options{.ranks = 2, .stage = 3, .bucket_bytes = kBucket};
  const std::int64_t layer_bytes = 3 * kSide * kSide * 4;
  EXPECT_EQ(cache_of(options), layer_bytes + 3 * kBucket);
  options.trainable = 0.001;
  options.quantize = shardline::Quantize::nf4;
  EXPECT_EQ(layer_bytes / (cache_of(options) - 3 * kBucket), 7);  // at a little over four bits
}

}  // namespace

#include <sys/stat.h>

#include "engine/checkpoint/stored.h"
#include "engine/checkpoint/weights.h"
#include "engine/plan/plan.h"
#include "engine/util/paths.h"
#include "tests/support/everywhere.h"

namespace {

namespace fs = std::filesystem;
using shardline::CheckpointError;
using shardline::Precision;
using shardline::World;

/// With a tied, a frozen and a transposed weight, one outside the optimizer, and a buffer.
std::shared_ptr<Net> varied_net(int seed, bool transposed = true) {
  auto net = std::make_shared<Net>(4, seed);
  net->register_parameter("tied", (*net)["w0"]);
  net->register_parameter("outside", torch::randn({5}), false);
  net->register_buffer("counts", torch::randint(100, {3}, torch::kLong));
  (*net)["w1"].requires_grad_(false);
  if (transposed) (*net)["w2"].set_data((*net)["w2"].detach().t().contiguous().t());
  return net;
}

std::vector<Tensor> trained_in(const Net& net) {
  std::vector<Tensor> parameters = net.parameters();
  parameters.resize(8);
  return parameters;
}

NetEngine wrap_varied(const std::shared_ptr<Net>& net, const World& world,
                      const shardline::Options& options = {}) {
  return {net, adamw(trained_in(*net)), world, small_buckets(options)};
}

fs::path rank_file(const fs::path& checkpoint, int rank) {
  return checkpoint / shardline::Manifest::read(checkpoint).folder / shardline::rank_file_name(rank);
}

class Resume : public Everywhere {
 protected:
  Scratch scratch;
};
RUN_EVERYWHERE(Resume, On::native, On::sim);

TEST_P(Resume, IsBitExactWithDropoutASchedulerAndALossScale) {
  run([&](const World& world) {
    for (const Precision precision : {Precision::fp32, Precision::bf16, Precision::fp16}) {
      loop.options.precision = precision;
      loop.options.overlap = shardline::Overlap::full;
      const auto run_on = [&](int seed, const std::function<void(NetEngine&)>& prepare) {
        const auto net = varied_net(seed);
        net->body = [](Net& n, const Tensor& x, const At&) {
          return 30 * loss_of(torch::dropout(n.route({0, 1, 2, 3}, x), 0.5, true));
        };
        NetEngine engine = wrap_varied(net, world, loop.options);
        torch::manual_seed(seed + 10 * world.rank());
        prepare(engine);
        train(engine, world.rank(), 5, 8);
        return weights_of(*net);
      };
      const auto uninterrupted = run_on(0, [&](NetEngine& engine) {
        train(engine, world.rank(), 0, 5);
        engine.optimizer().param_groups()[0].options().set_lr(3e-3);
        engine.save(scratch / "saved", R"({"epoch": 7})");
      });
      expect_close(run_on(1,
                          [&](NetEngine& engine) {
                            train(engine, world.rank(), 0, 1);
                            engine.backward(engine.forward(batch({})));
                            EXPECT_EQ(engine.load(scratch / "saved"), R"({"epoch": 7})");
                          }),
                   uninterrupted, 0);
    }
  });
}

TEST_P(Resume, WorksOnOtherRanksStagesBucketsAndLayouts) {
  const std::array ranks{2, 3, 1, 4};
  for (int leg = 0; leg < 4; ++leg) {
    run(
        [&](const World& world) {
          const auto net = varied_net(leg, leg % 2 == 0);
          NetEngine engine = wrap_varied(
              net, world, {.stage = 1 + (loop.options.stage + leg) % 2, .bucket_bytes = 128 << leg});
          if (leg > 0) engine.load(scratch / "saved");
          train(engine, 0, 2 * leg, 2 * leg + 2);
          engine.save(scratch / "saved");
          const auto reference = varied_net(0);
          auto optimizer = adamw(trained_in(*reference));
          for (int step = 0; step < 2 * leg + 2; ++step) {
            optimizer.zero_grad();
            reference->forward(batch({0, step})).backward();
            optimizer.step();
          }
          expect_close(weights_of(*net), weights_of(*reference), 2e-5);
        },
        ranks.at(leg));
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch / "saved"), {}), 2);
}

TEST_P(Resume, OfSeveralOptimizersWorksOnOtherRanks) {
  namespace optim = torch::optim;
  const auto optimizers_of = [](const Net& net) {
    const auto layer = [&](const std::string& index) {
      return std::vector{net["w" + index], net["b" + index]};
    };
    return std::tuple(optim::RMSprop(layer("0"), optim::RMSpropOptions(1e-3).momentum(0.5).centered(true)),
                      optim::Adagrad(layer("1"), optim::AdagradOptions(1e-2).eps(1e-2)), adamw(layer("2")));
  };
  const std::array ranks{3, 2};
  for (int leg = 0; leg < 2; ++leg) {
    run(
        [&](const World& world) {
          const auto net = std::make_shared<Net>(3, leg);
          auto [first, second, third] = optimizers_of(*net);
          NetEngine engine(net, {std::move(first), std::move(second), std::move(third)}, world,
                           small_buckets(loop.options));
          if (leg > 0) engine.load(scratch / "saved");
          train(engine, 0, 2 * leg, 2 * leg + 2);
          engine.save(scratch / "saved");
          Net reference(3, 0);
          auto plain = optimizers_of(reference);
          for (int step = 0; step < 2 * leg + 2; ++step) {
            reference.zero_grad();
            reference.forward(batch({0, step})).backward();
            std::apply([](auto&... each) { (each.step(), ...); }, plain);
          }
          expect_close(weights_of(*net), weights_of(reference), 2e-5);
        },
        ranks.at(leg));
  }
}

TEST_P(Resume, ThroughSixteenBitsKeepsTheMasterWeights) {
  run([&](const World& world) {
    const auto first = std::make_shared<Net>();
    NetEngine engine = wrap(first, world, loop.options);
    train(engine, world.rank(), 0, 2);
    engine.save(scratch / "saved");
    for (const Precision precision : {Precision::bf16, Precision::fp16}) {
      NetEngine between = wrap(std::make_shared<Net>(4, 1), world, {.precision = precision});
      between.load(scratch / "saved");
      between.save(scratch / "saved");
    }
    const auto last = std::make_shared<Net>(4, 2);
    NetEngine again = wrap(last, world, loop.options);
    again.load(scratch / "saved");
    for (NetEngine* each : {&engine, &again}) train(*each, world.rank(), 2, 4);
    expect_close(weights_of(*last), weights_of(*first), 1e-6);
  });
}

TEST_P(Resume, ExportHoldsEveryNameAndLoadsIntoAPlainModel) {
  run([&](const World& world) {
    const auto net = varied_net(0);
    loop.options.precision = Precision::bf16;
    NetEngine engine = wrap_varied(net, world, loop.options);
    train(engine, world.rank(), 0, 2);
    engine.export_weights(scratch / "new" / "model.safetensors");
    engine.save(scratch / "saved");
    if (world.rank() == 0) {
      shardline::write_state_dict(shardline::read_state_dict(scratch / "saved"),
                                  scratch / "offline.safetensors");
    }
    world.barrier();
    EXPECT_TRUE(read_file(scratch / "offline.safetensors") ==
                read_file(scratch / "new" / "model.safetensors"));
    const auto plain = varied_net(1, false);
    shardline::load_weights(*plain, scratch / "new" / "model.safetensors");
    expect_close(weights_of(*plain), weights_of(*net), 0);
    Net other(4, 0, 13);
    expect_error<CheckpointError>([&] { shardline::load_weights(other, scratch / "saved"); },
                                  {"b0 is [12] there and [13] here"});
  });
}

TEST_P(Resume, ABackgroundSaveHoldsTheStepThatItBeganAtAndNeedsNoWait) {
  run([&](const World& world) {
    loop.options.precision = Precision::bf16;
    loop.options.overlap = shardline::Overlap::full;
    const std::array nets{varied_net(0), varied_net(1)};
    NetEngine engine = wrap_varied(nets[0], world, loop.options);
    engine.save(scratch / "earlier", "0", {.wait = false});  // its smaller snapshot is reused
    train(engine, world.rank(), 0, 2);
    const Tensor average = torch::arange(6.0).view({2, 3}).to(world.device()).t();
    const auto saving =
        engine.save(scratch / "saved", "2", {.wait = false, .tensors = {{"average", average}}});
    average.zero_();
    train(engine, world.rank(), 2, 5);
    EXPECT_TRUE(shardline::poll_until(60, [&] { return fs::exists(scratch / "saved" / "manifest.json"); }));
    saving.wait();

    NetEngine resumed = wrap_varied(nets[1], world, loop.options);
    std::map<std::string, Tensor> tensors;
    EXPECT_EQ(resumed.load(scratch / "saved", &tensors), "2");
    expect_close(tensors, {{"average", torch::arange(6.0).view({2, 3}).t()}}, 0);
    train(resumed, world.rank(), 2, 5);
    for (NetEngine* each : {&engine, &resumed}) each->wait_for_parameters();
    expect_close(weights_of(*nets[1]), weights_of(*nets[0]), 0);
  });
}

TEST_P(Resume, WithoutFrozenWeightsKeepsOneThatPlainSgdTrainedInAnEarlierRun) {
  run([&](const World& world) {
    std::map<std::string, Tensor> trained;
    for (int run = 0; run < 3; ++run) {
      const auto net = std::make_shared<Net>();
      (*net)["w1"].requires_grad_(run == 0);
      NetEngine engine(net, torch::optim::SGD(net->parameters(), 0.5), world, loop.options);
      run == 0 ? train(engine, world.rank(), 0, 2) : void(engine.load(scratch / "saved"));
      if (run == 0) trained = weights_of(*net);
      expect_close(weights_of(*net), trained, 0);
      (*net)["w1"].requires_grad_(false);
      engine.save(scratch / "saved", "null", {.frozen = false});
    }
  });
}

TEST_P(Resume, WithoutFrozenWeightsNeedsTheOnesThatWereTrainedOn) {
  run([&](const World& world) {
    const auto net = varied_net(0);
    NetEngine engine = wrap_varied(net, world, loop.options);
    train(engine, world.rank(), 0, 2);
    (*net)["w3"].requires_grad_(false);  // frozen by now, but no longer the base model's
    engine.save(scratch / "saved", "null", {.frozen = false});
    for (const auto& [name, tensor] : shardline::Manifest::read(scratch / "saved").tensors) {
      EXPECT_EQ(tensor.weight.has_value(), name != "w1" && name != "outside") << name;
    }
    const auto plain = varied_net(0, false);
    shardline::load_weights(*plain, scratch / "saved");
    expect_close(weights_of(*plain), weights_of(*net), 0);
    wrap_varied(varied_net(0), world, {.precision = Precision::bf16}).load(scratch / "saved");

    const auto same = varied_net(0, false);
    (*same)["w3"].requires_grad_(false);
    NetEngine resumed = wrap_varied(same, world);
    resumed.load(scratch / "saved");
    for (NetEngine* each : {&engine, &resumed}) train(*each, world.rank(), 2, 4);
    expect_close(weights_of(*same), weights_of(*net), 1e-6);

    for (const std::string name : {"w1", "outside"}) {
      const auto other = varied_net(0);
      (*other)[name].view(-1)[0] += 1e-6;
      expect_error<CheckpointError>([&] { shardline::load_weights(*other, scratch / "saved"); },
                                    {name, "trained on"});
      expect_error<CheckpointError>([&] { wrap_varied(other, world).load(scratch / "saved"); },
                                    {name, "trained on"});
    }
  });
}

TEST(Checkpoint, DamageIsRefusedByNameAndNothingChanges) {
  const Scratch scratch;
  const fs::path saved = scratch / "saved";
  const fs::path manifest = saved / "manifest.json";
  const auto edit = [](const fs::path& file, const std::function<void(std::string&)>& change) {
    std::string content = read_file(file);
    change(content);
    write_file(file, content);
  };
  const std::vector<std::pair<std::function<void()>, std::vector<std::string>>> damages{
      {[&] { edit(rank_file(saved, 1), [](std::string& c) { c[c.size() - 6000] ^= 1; }); },
       {"rank-00001.safetensors", "checksum"}},
      {[&] { edit(rank_file(saved, 1), [](std::string& c) { c.back() ^= 1; }); },
       {"rank-00001.safetensors", "checksum"}},
      {[&] { edit(rank_file(saved, 0), [](std::string& c) { c[40] ^= 1; }); },
       {"rank-00000.safetensors", "checksum"}},
      {[&] { fs::resize_file(rank_file(saved, 1), 1000); }, {"rank-00001.safetensors", "cut short"}},
      {[&] { fs::remove(rank_file(saved, 1)); }, {"rank-00001.safetensors", "missing"}},
      {[&] { fs::remove(rank_file(saved, 1)), ::mkfifo(rank_file(saved, 1).c_str(), 0600); },
       {"not a regular file"}},
      {[&] { edit(manifest, [](std::string& c) { c[c.find("0.01") + 3] = '3'; }); },
       {"manifest.json", "checksum"}},
      {[&] { edit(manifest, [](std::string& c) { c[c.find("\"version\": 2") + 11] = '9'; }); },
       {"version 9", "Upgrade"}},
      {[&] { write_file(manifest, std::string(100'000, '[')); }, {"manifest.json", "nested"}},
      {[&] { fs::resize_file(manifest, 65 << 20); }, {"manifest.json", "limit"}},
      {[&] { fs::remove(manifest); }, {"holds no checkpoint"}},
  };
  on_ranks(2, On::native, [&](const World& world) {
    const std::array nets{std::make_shared<Net>(), std::make_shared<Net>()};
    std::array engines{wrap(nets[0], world), wrap(nets[1], world)};
    NetEngine saver = wrap(std::make_shared<Net>(4, 1), world);
    for (NetEngine* engine : {&engines[0], &engines[1], &saver}) train(*engine, world.rank(), 0, 1);
    for (const auto& [damage, phrases] : damages) {
      world.run_once([&] { fs::remove_all(saved); });
      saver.save(saved);
      world.run_once(damage);
      expect_error<CheckpointError>([&] { engines[0].load(saved); }, phrases);
    }
    for (NetEngine& engine : engines) train(engine, world.rank(), 1, 3);
    expect_close(weights_of(*nets[0]), weights_of(*nets[1]), 0);
  });
}

TEST(Checkpoint, AnotherModelOptimizerOrFolderIsRefused) {
  const Scratch scratch;
  on_ranks(2, On::native, [&](const World& world) {
    const auto net = std::make_shared<Net>();
    NetEngine engine = wrap(net, world);
    engine.save(scratch / "0");
    expect_error<CheckpointError>([&] { wrap(std::make_shared<Net>(4, 0, 13), world).load(scratch / "0"); },
                                  {"b0 is [12] there and [13] here"});
    expect_error<CheckpointError>([&] { wrap(std::make_shared<Net>(5), world).load(scratch / "0"); },
                                  {"lacks b4"});
    const fs::path own = scratch / std::to_string(world.rank());
    expect_error<CheckpointError>([&] { engine.save(own); }, {"rank 1", "shared file system"});
    expect_error<CheckpointError>([&] { engine.load(own); }, {"rank 1", "shared file system"});
    expect_error<CheckpointError>([&] { engine.save(scratch / "0", "{"); }, {"extra is not JSON"});
    expect_error<CheckpointError>([&] { engine.save(scratch / "0", "null", {.wait = world.rank() == 0}); },
                                  {"rank 1", "the same frozen and wait"});
    engine.export_weights(scratch / "model/");
    expect_error<CheckpointError>([&] { engine.load(scratch / "model"); }, {"no checkpoint", "load_weights"});
    NetEngine sgd(net, torch::optim::SGD(net->parameters(), 0.1), world);
    expect_error<CheckpointError>([&] { sgd.load(scratch / "0"); }, {"AdamW", "SGD"});
  });
}

TEST(Checkpoint, OtherTiesAreRefusedByName) {
  const Scratch scratch;
  on_ranks(2, On::native, [&](const World& world) {
    const auto tied_to = [&](const std::string& name) {
      const auto net = std::make_shared<Net>();
      const std::vector<Tensor> once = net->parameters();
      net->register_parameter("head", (*net)[name]);
      return NetEngine(net, adamw(once), world);
    };
    tied_to("w0").save(scratch / "saved");
    tied_to("w0").load(scratch / "saved");
    expect_error<CheckpointError>([&] { tied_to("w1").load(scratch / "saved"); },
                                  {"has head tied to w0", "ties it to w1"});
  });
}

TEST(Checkpoint, AnEmptiedManifestDoesNotBlockTheNextSave) {
  const Scratch scratch;
  on_ranks(1, On::native, [&](const World& world) {
    NetEngine engine = wrap(std::make_shared<Net>(), world);
    engine.save(scratch / "saved");
    for (const std::string& blank : {std::string(), std::string(4096, '\0')}) {
      write_file(scratch / "saved" / "manifest.json", blank);
      expect_error<CheckpointError>([&] { engine.load(scratch / "saved"); }, {"manifest.json"});
      engine.save(scratch / "saved", "7");
      EXPECT_EQ(engine.load(scratch / "saved"), "7");
    }
  });
}

TEST(Checkpoint, SavesNeverTouchFilesThatAreNotOurs) {
  const Scratch scratch;
  on_ranks(1, On::native, [&](const World& world) {
    NetEngine engine = wrap(std::make_shared<Net>(), world);
    engine.save(scratch / "saved");
    const std::array theirs{scratch / "saved" / "rank-00000.safetensors",
                            rank_file(scratch / "saved", 0).parent_path() / "notes.txt",
                            scratch / "saved" / "shardline-notes" / "rank-00000.safetensors",
                            scratch / "other" / "manifest.json"};
    for (const fs::path& file : theirs) {
      fs::create_directories(file.parent_path());
      write_file(file, "mine");
    }
    engine.save(scratch / "saved");
    expect_error<CheckpointError>([&] { engine.save(scratch / "other"); },
                                  {"manifest.json is not shardline's"});
    for (const fs::path& file : theirs) EXPECT_EQ(read_file(file), "mine") << file;
  });
}

TEST(Manifest, OfThirtyTwoBillionParametersOn4096RanksIsSmallAndFindsEveryPiece) {
  constexpr int kRanks = 4096;
  const std::vector<shardline::TensorSpec> specs(640, {50'000'000, shardline::DType::bf16});
  const shardline::Plan plan(specs, kRanks, 0);
  std::vector<std::vector<shardline::Piece>> pieces(specs.size());
  for (int bucket = 0; bucket < plan.bucket_count(); bucket += 64) {
    for (int rank = 0; rank < kRanks; ++rank) {
      for (const shardline::Slice& slice : plan.owned(bucket, rank)) {
        if (slice.count > 0)
          pieces[slice.parameter].push_back({slice.begin, slice.begin + slice.count, rank});
      }
    }
  }
  std::erase_if(pieces, [](const auto& some) { return some.empty(); });
  shardline::Manifest manifest = shardline::Manifest::read(TEST_DATA "/version2");
  manifest.files.resize(kRanks, manifest.files.front());
  for (std::size_t p = 0; p < specs.size(); ++p) {  // all alike, so a few tensors' pieces stand for the rest
    shardline::SavedArray array{"weight", "", c10::kFloat, {specs[p].count}, {0}};
    if (p < pieces.size()) array.set_pieces(pieces[p]);
    manifest.tensors[std::to_string(p)] =
        p >= pieces.size() ? manifest.tensors["0"]
                           : shardline::SavedTensor{.shape = array.shape,
                                                    .weight = array,
                                                    .slots = {{"exp_avg", array}, {"exp_avg_sq", array}}};
  }
  const std::string source = manifest.serialize();
  EXPECT_LT(source.size(), 1'000'000);
  const shardline::Manifest parsed = shardline::Manifest::parse(source);
  for (std::size_t p = 0; p < pieces.size(); ++p) {
    auto expected = pieces[p].begin();
    parsed.tensors.at(std::to_string(p))
        .weight->for_each_piece(0, specs[p].count, [&](const shardline::Piece& piece) {
          EXPECT_EQ(std::tie(piece.begin, piece.end, piece.file),
                    std::tie(expected->begin, expected->end, expected->file));
          ++expected;
        });
    EXPECT_EQ(expected, pieces[p].end());
  }
}

/// The checkpoints in tests/data were saved by two ranks in bf16 after two steps of this model, and must
/// load for ever. Version 2 also left out the frozen weight, and has a tensor beside its extra.
TEST(Checkpoint, EveryVersionStillLoadsAndResumes) {
  on_ranks(3, On::native, [](const World& world) {
    for (const int version : {1, 2}) {
      const auto net = std::make_shared<Net>(0);
      const Tensor weight = net->register_parameter("weight", torch::zeros({5, 7}));
      net->register_buffer("counts", torch::zeros({3}, torch::kLong));
      if (version == 2) net->register_parameter("base", torch::arange(4.0), false);
      NetEngine engine(net, torch::optim::AdamW(std::vector{weight}, 1.0), world);
      std::map<std::string, Tensor> tensors;
      EXPECT_EQ(engine.load(TEST_DATA "/version" + std::to_string(version), &tensors), R"({"epoch": 7})");
      if (version == 2) expect_close(tensors, {{"average", torch::tensor({0.5, 1.5})}}, 0);
      engine.backward(weight.sum() * -2);
      engine.step();

      const Tensor expected = (torch::arange(35.0).view({5, 7}) / 7).requires_grad_();
      torch::optim::AdamW reference(std::vector{expected}, 0.01);
      for (const double slope : {1.0, 0.5, -2.0}) {
        reference.zero_grad();
        (expected.sum() * slope).backward();
        reference.step();
      }
      auto weights = weights_of(*net);
      weights.erase("base");
      expect_close(weights, {{"weight", expected}, {"counts", torch::tensor({1, 2, 3})}}, 2e-6);
    }
  });
}

}  // namespace

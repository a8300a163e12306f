#include <sys/stat.h>

#include "engine/checkpoint/stored.h"
#include "engine/checkpoint/weights.h"
#include "engine/util/failure.h"
#include "tests/support/everywhere.h"
#include "tests/support/file_faults.h"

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
      shardline::write_weights(shardline::weights_in(scratch / "saved"), scratch / "offline.safetensors");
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
      {[&] {
         fs::rename(rank_file(saved, 1), scratch / "outside"),
             fs::create_symlink(scratch / "outside", rank_file(saved, 1));
       },
       {"symbolic link"}},
      {[&] { fs::remove(rank_file(saved, 1)), ::mkfifo(rank_file(saved, 1).c_str(), 0600); },
       {"not a regular file"}},
      {[&] { edit(manifest, [](std::string& c) { c[c.find("0.01") + 3] = '3'; }); },
       {"manifest.json", "checksum"}},
      {[&] { edit(manifest, [](std::string& c) { c[c.find("\"version\": 1") + 11] = '2'; }); },
       {"version 2", "Upgrade"}},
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
    NetEngine sgd(net, torch::optim::SGD(net->parameters(), 0.1), world);
    expect_error<CheckpointError>([&] { sgd.load(scratch / "0"); }, {"AdamW", "SGD"});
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

/// Which rank's file operations go wrong.
class InterruptedSave : public testing::TestWithParam<int> {
 protected:
  static std::shared_ptr<Net> model() { return std::make_shared<Net>(1); }

  /// Expects the state after one step or after two, with the matching optimizer state.
  static void expect_whole(const World& world, const fs::path& checkpoint) {
    const std::array nets{model(), model()};
    NetEngine loaded = wrap(nets[0], world);
    NetEngine reference = wrap(nets[1], world);
    const int steps = std::stoi(loaded.load(checkpoint));
    train(loaded, 0, steps, 3);
    train(reference, 0, 0, 3);
    expect_close(weights_of(*nets[0]), weights_of(*nets[1]), 1e-6);
  }

  Scratch scratch;
};
INSTANTIATE_TEST_SUITE_P(, InterruptedSave, testing::Values(0, 1));

TEST_P(InterruptedSave, ByAKillAtEveryFileOperationLeavesAWholeCheckpoint) {
  int operations = 0;
  for (; !fs::exists(scratch / "survived") && !HasFailure(); ++operations) {
    const fs::path saved = scratch / std::to_string(operations);
    on_ranks(2, On::gloo,
             [&](const World& world) {
               NetEngine engine = wrap(model(), world);
               for (const int step : {1, 2}) {
                 train(engine, 0, step - 1, step);
                 if (step == 2 && world.rank() == GetParam()) arm_file_fault(FileFault::kill, operations);
                 engine.save(saved, std::to_string(step));
               }
               arm_file_fault(FileFault::none, 0);
               if (world.rank() == GetParam()) write_file(scratch / "survived", "");
             },
             {0, 1});
  }
  EXPECT_GT(operations, 8);
  on_ranks(1, On::gloo, [&](const World& world) {
    for (int i = 0; i < operations; ++i) {
      expect_whole(world, scratch / std::to_string(i));
      wrap(model(), world).save(scratch / std::to_string(i));
      EXPECT_EQ(std::distance(fs::recursive_directory_iterator(scratch / std::to_string(i)), {}), 3)
          << "leftovers stayed";
    }
  });
}

TEST_P(InterruptedSave, ByAFullDiskAtEveryFileOperationLeavesAWholeCheckpoint) {
  on_ranks(2, On::gloo, [&](const World& world) {
    int refusals = 0;
    for (int operation = 0, fired = 1; fired != 0; ++operation) {
      NetEngine engine = wrap(model(), world);
      train(engine, 0, 0, 1);
      engine.save(scratch / "saved", "1");
      train(engine, 0, 1, 2);
      arm_file_fault(world.rank() == GetParam() ? FileFault::full_disk : FileFault::none, operation);
      try {
        engine.save(scratch / "saved", "2");
      } catch (const CheckpointError& error) {
        EXPECT_NE(std::string_view(error.what()).find("No space left"), std::string_view::npos)
            << error.what();
        ++refusals;
      }
      fired = world.any(file_fault_fired()) ? 1 : 0;
      arm_file_fault(FileFault::none, 0);
      expect_whole(world, scratch / "saved");
    }
    EXPECT_GT(refusals, 8);
  });
}

/// tests/data/version1 was saved by two ranks in bf16 after two steps of this model. It must load for ever.
TEST(Checkpoint, VersionOneStillLoadsAndResumes) {
  on_ranks(3, On::native, [](const World& world) {
    const auto net = std::make_shared<Net>(0);
    const Tensor weight = net->register_parameter("weight", torch::zeros({5, 7}));
    net->register_buffer("counts", torch::zeros({3}, torch::kLong));
    NetEngine engine(net, torch::optim::AdamW(net->parameters(), 1.0), world);
    EXPECT_EQ(engine.load(TEST_DATA "/version1"), R"({"epoch": 7})");
    engine.backward(weight.sum() * -2);
    engine.step();

    const Tensor expected = (torch::arange(35.0).view({5, 7}) / 7).requires_grad_();
    torch::optim::AdamW reference(std::vector{expected}, 0.01);
    for (const double slope : {1.0, 0.5, -2.0}) {
      reference.zero_grad();
      (expected.sum() * slope).backward();
      reference.step();
    }
    expect_close(weights_of(*net), {{"weight", expected}, {"counts", torch::tensor({1, 2, 3})}}, 2e-6);
  });
}

}  // namespace

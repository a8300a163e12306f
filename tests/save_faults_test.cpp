// Saves that meet a kill, a full disk, another job or a reader.
#include <sys/wait.h>

#include <thread>

#include "engine/checkpoint/replacement.h"
#include "engine/checkpoint/stored.h"
#include "engine/util/paths.h"
#include "tests/support/file_faults.h"
#include "tests/support/loop.h"

namespace {

namespace fs = std::filesystem;
using shardline::CheckpointError;
using shardline::World;

/// Which rank's file operations go wrong, and whether the save is a blocking one.
class InterruptedSave : public testing::TestWithParam<std::tuple<int, bool>> {
 protected:
  static int victim() { return std::get<0>(GetParam()); }
  static void save(NetEngine& engine, const fs::path& folder, const std::string& extra) {
    engine.save(folder, extra, {.wait = std::get<1>(GetParam())}).wait();
  }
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
INSTANTIATE_TEST_SUITE_P(, InterruptedSave, testing::Combine(testing::Values(0, 1), testing::Bool()));

TEST_P(InterruptedSave, ByAKillAtEveryFileOperationLeavesAWholeCheckpoint) {
  int operations = 0;
  for (; !fs::exists(scratch / "survived") && !HasFailure(); ++operations) {
    const fs::path saved = scratch / std::to_string(operations);
    on_ranks(2, On::gloo,
             [&](const World& world) {
               NetEngine engine = wrap(model(), world);
               for (const int step : {1, 2}) {
                 train(engine, 0, step - 1, step);
                 if (step == 2 && world.rank() == victim()) arm_file_fault(FileFault::kill, operations);
                 try {
                   save(engine, saved, std::to_string(step));
                 } catch (const shardline::RankError&) {
                   // A launcher ends the survivor. Once, it may wait for the dead rank's file until it gives
                   // up.
                   if (operations != 3) ::_exit(0);
                   throw;
                 }
               }
               arm_file_fault(FileFault::none, 0);
               if (world.rank() == victim()) write_file(scratch / "survived", "");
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
      arm_file_fault(world.rank() == victim() ? FileFault::full_disk : FileFault::none, operation);
      try {
        save(engine, scratch / "saved", "2");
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

TEST(BackgroundSave, AFailureSurfacesOnAllRanksAtTheNextSaveAndOnlyOnce) {
  const Scratch scratch;
  const std::string printed = on_ranks(2, On::gloo, [&](const World& world) {
    NetEngine engine = wrap(std::make_shared<Net>(), world);
    arm_file_fault(world.rank() == 1 ? FileFault::full_disk : FileFault::none, 2);
    const auto saving = engine.save(scratch / "saved", "1", {.wait = false});
    train(engine, 0, 0, 2);
    expect_error<CheckpointError>([&] { engine.save(scratch / "saved", "2"); },
                                  {"rank 1", "No space left", "previous save"});
    arm_file_fault(FileFault::none, 0);
    engine.save(scratch / "saved", "3");
    EXPECT_EQ(engine.load(scratch / "saved"), "3");
    expect_error<CheckpointError>([&] { saving.wait(); }, {"No space left"});
  });
  EXPECT_TRUE(printed.find("a background save failed on rank 1") != std::string::npos) << printed;
}

TEST(BackgroundSave, ExitWaitsForItAndFailsIfItDid) {
  for (const bool fails : {false, true}) {
    const Scratch scratch;
    std::fflush(nullptr);
    testing::internal::CaptureStderr();
    const pid_t program = ::fork();
    if (program == 0) {
      ::_exit(shardline::launch(2, [&]() -> int {
        const World world = join_on(On::gloo);
        NetEngine engine = wrap(std::make_shared<Net>(4, 0, 1000), world, {.bucket_bytes = 1 << 20});
        arm_file_fault(fails && world.rank() == 1 ? FileFault::full_disk : FileFault::none, 2);
        engine.save(scratch / "saved", "null", {.wait = false});
        std::exit(0);  // which destroys no engine
      }));
    }
    int status = 0;
    ::waitpid(program, &status, 0);
    const std::string printed = testing::internal::GetCapturedStderr();
    EXPECT_EQ(WEXITSTATUS(status), fails ? 1 : 0) << printed;
    EXPECT_EQ(fs::exists(scratch / "saved" / "manifest.json"), !fails);
  }
}

/// Whether the file system has locks.
class TwoJobs : public testing::TestWithParam<bool> {};
INSTANTIATE_TEST_SUITE_P(, TwoJobs, testing::Bool());

TEST_P(TwoJobs, ThatSaveInOneFolderAlwaysLeaveAndReadAWholeCheckpoint) {
  const Scratch scratch;
  in_processes(2, [&](int job) {
    for (const char* name : {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"}) ::unsetenv(name);
    if (!GetParam()) disable_file_locks();
    NetEngine engine = wrap(std::make_shared<Net>(4, job), join_on(On::gloo));
    for (int round = 0; round < 40; ++round) {
      try {
        engine.save(scratch / "saved");
        engine.export_weights(scratch / "split", {.max_shard_size = 700});
      } catch (const CheckpointError& error) {
        EXPECT_FALSE(GetParam()) << error.what();
        std::this_thread::sleep_for(std::chrono::milliseconds(10 * job));
        continue;
      }
      for (const char* source : {"saved", "split"}) {
        Net loaded(4, 2);
        shardline::load_weights(loaded, scratch / source);
        expect_close(weights_of(loaded), weights_of(Net(4, loaded["w0"].equal(Net(4, 0)["w0"]) ? 0 : 1)), 0);
      }
    }
  });
}

TEST(Rivals, AReadersDataOutlivesASaveAndAWriterThatHoldsOnIsNamed) {
  const Scratch scratch;
  on_ranks(1, On::gloo, [&](const World& world) {
    NetEngine engine = wrap(std::make_shared<Net>(), world, {.timeout = 0.4});
    engine.save(scratch / "saved");
    {
      auto reader = shardline::StoredCheckpoint::open(scratch / "saved");
      engine.save(scratch / "saved");
      reader.verify_all();
      const shardline::Replacement rival(scratch / "saved", 0);
      expect_error<CheckpointError>([&] { engine.save(scratch / "saved"); }, {"another job"});
    }
    engine.save(scratch / "saved");
    EXPECT_EQ(shardline::names_in(scratch / "saved").size(), 2);
  });
}

TEST(Rivals, WithoutLocksTheSaveThatWasOvertakenFails) {
  const Scratch scratch;
  on_ranks(1, On::gloo, [&](const World& world) {
    disable_file_locks();
    NetEngine engine = wrap(std::make_shared<Net>(), world);
    shardline::Replacement overtaken(scratch / "saved", 0);
    engine.save(scratch / "saved", "1");
    expect_error<shardline::FileError>([&] { overtaken.commit({}); }, {"another job"});
    EXPECT_EQ(engine.load(scratch / "saved"), "1");
  });
}

}  // namespace

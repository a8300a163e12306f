// Every survivor stops by itself, with the rank and the cause.
#include <csignal>

#include "engine/host/referee.h"
#include "engine/world/job.h"
#include "tests/support/file_faults.h"
#include "tests/support/loop.h"

namespace {

using shardline::RankError;
using shardline::World;

/// The transport, and which of three ranks is at fault. Rank 0 hosts the store and the hub.
class Faults : public testing::TestWithParam<std::tuple<On, int>> {
 protected:
  static int culprit() { return std::get<1>(GetParam()); }

  static void expect_survivors_to_say(const std::function<void(NetEngine&, Net&)>& fault,
                                      std::vector<std::string> phrases, double timeout = 600) {
    phrases.push_back("rank " + std::to_string(culprit()) + " ");
    const auto body = [&](const World& world) {
      const auto net = std::make_shared<Net>();
      NetEngine engine = wrap(net, world, {.timeout = timeout});
      train(engine, world.rank(), 0, 2);
      world.barrier();  // or a slow rank would hear of the fault in the steps above
      if (world.rank() == culprit()) return fault(engine, *net);
      expect_error<RankError>([&] { train(engine, world.rank(), 2, 5); }, phrases);
      expect_error<RankError>([&] { engine.step(); }, phrases);
    };
    on_ranks(3, std::get<0>(GetParam()), body, {culprit()});
  }
};
INSTANTIATE_TEST_SUITE_P(, Faults,
                         testing::Combine(testing::Values(On::native, On::gloo), testing::Values(0, 2)),
                         [](const auto& info) {
                           return name_of(std::get<0>(info.param)) + "_rank" +
                                  std::to_string(std::get<1>(info.param));
                         });

TEST_P(Faults, ARankThatThrows) {
  expect_survivors_to_say([](NetEngine&, Net&) { throw std::runtime_error("the loader broke"); },
                          {"the loader broke"});
}

TEST_P(Faults, ARankWhoseExceptionNobodyCatches) {
  expect_survivors_to_say(
      [](NetEngine&, Net&) { std::thread([] { throw std::runtime_error("the loader broke"); }).join(); },
      {"the loader broke"});
}

TEST_P(Faults, ARankThatIsKilledWhileItsWorkerLivesOn) {
  expect_survivors_to_say(
      [](NetEngine&, Net&) {
        if (::fork() == 0) {
          ::sleep(8);
          ::_exit(0);
        }
        ::raise(SIGKILL);
      },
      {"died"}, 4);
}

TEST_P(Faults, ARankThatRunsOutOfBatches) {
  expect_survivors_to_say([](NetEngine&, Net&) {}, {"exited with status 0", "batches"});
}

TEST_P(Faults, ARankThatStallsInsideBackward) {
  expect_survivors_to_say(
      [](NetEngine& engine, Net& net) {
        net["w1"].register_hook([](const Tensor&) { ::sleep(4); });
        train(engine, 0, 0, 1);
      },
      {"stalled", "timeout of 2 s"}, 2);
}

TEST_P(Faults, ARankThatIsFrozenWhole) {
  expect_survivors_to_say(
      [](NetEngine&, Net&) {
        if (const pid_t frozen = ::getpid(); ::fork() == 0) {
          ::sleep(7);
          ::kill(frozen, SIGKILL);
          ::_exit(0);
        }
        ::raise(SIGSTOP);
      },
      {"stalled"}, 2);
}

TEST_P(Faults, ARankThatSavesAlone) {
  const Scratch scratch;
  expect_survivors_to_say([&](NetEngine& engine, Net&) { engine.save(scratch / "saved"); },
                          {"called save()"});
}

TEST(Sigpipe, FromGlooOrTheStoreEndsNoRankButTheProgramsOwnStillDoes) {
  const Scratch scratch;
  const auto body = [&](int rank) {
    ::signal(SIGPIPE, SIG_DFL);
    raise_sigpipe_at_socket_writes();
    const World world = join_on(On::gloo);
    Loop().expect_matches_one_process(world);
    world.barrier();
    EXPECT_GT(sigpipes_raised(), 0);
    write_file(scratch / std::to_string(rank), testing::Test::HasFailure() ? "failed" : "trained");
    if (rank == 0) return;
    ::raise(SIGPIPE);
    write_file(scratch / "1", "survived its own signal");
  };
  in_processes(2, body, {1});
  EXPECT_EQ(read_file(scratch / "1"), "trained");
}

TEST(WorldCalls, WaitForTheirOwnTimeoutOrThatOfTheWorld) {
  for (const bool own : {true, false}) {
    in_processes(2, [&](int rank) {
      const World world = join_on(On::gloo, {.timeout = own ? 60.0 : 3.0});
      while (rank == 1 && !world.job()->team.watchdog().failed()) ::usleep(10'000);
      expect_error<RankError>([&] { own ? world.barrier(0.5) : static_cast<void>(world.any(false)); },
                              {"rank 1 stalled", own ? "barrier()" : "any()", own ? "of 0.5 s" : "of 3 s"});
    });
  }
}

TEST(Disagreement, InModelsOrOptionsIsFoundBeforeTheFirstCollective) {
  on_ranks(2, On::gloo, [](const World& world) {
    const int rank = world.rank();
    expect_error<RankError>([&] { wrap(std::make_shared<Net>(4, 0, 67 + rank), world); },
                            {"w0 [67, 12]", "rank 1", "w0 [68, 12]"});
    expect_error<RankError>([&] { wrap(std::make_shared<Net>(4 + rank), world); }, {"w4", "nothing more"});
    expect_error<RankError>([&] { wrap(std::make_shared<Net>(), world, {.stage = 1 + rank}); },
                            {"stage=1", "stage=2"});
    Loop().expect_matches_one_process(world);
  });
}

TEST(Disagreement, InBackwardCallsIsNamedInBothStages) {
  for (const int stage : {1, 2}) {
    on_ranks(2, On::gloo, [&](const World& world) {
      NetEngine engine = wrap(std::make_shared<Net>(), world, {.stage = stage});
      expect_error<RankError>(
          [&] {
            for (int micro = 0; micro <= world.rank(); ++micro) {
              engine.backward(engine.forward(batch({})), {.last = false});
            }
            engine.step();
          },
          {"rank 1", "backward"});
    });
  }
}

TEST(Disagreement, InTheLearningRateIsNamed) {
  on_ranks(2, On::gloo, [](const World& world) {
    NetEngine engine = wrap(std::make_shared<Net>(), world);
    engine.optimizer().param_groups()[0].options().set_lr(0.25 * (1 + world.rank()));
    expect_error<RankError>([&] { train(engine, 0, 0, 1); }, {"rank 1 (lr 0.5)", "lr 0.25"});
  });
}

shardline::Progress at(std::uint64_t launched, std::string call = "", double waited = 0) {
  return {.launched = launched,
          .doing = "backward()",
          .call = std::move(call),
          .error = "",
          .timeout = 10,
          .waited = waited};
}

/// Lets time pass while the ranks keep reporting `ranks`. Returns the verdict and its second.
std::pair<std::string, int> verdict(shardline::Referee& referee,
                                    const std::vector<shardline::Progress>& ranks) {
  for (int second = 1; second < 100; ++second) {
    for (int rank = 0; rank < std::ssize(ranks); ++rank) referee.report(rank, ranks[rank]);
    if (const auto cause = referee.judge(1)) return {cause->substr(0, cause->find_first_of(":\n")), second};
  }
  return {"none", 0};
}

TEST(Referee, BlamesOnlyTheRearmostAndOnlyAfterTheTimeout) {
  shardline::Referee referee(3);
  EXPECT_EQ(verdict(referee, {at(5), at(5), at(5)}).first, "none");
  EXPECT_EQ(verdict(referee, {at(9, "step()"), at(8), at(5)}), std::pair(std::string("rank 2 stalled"), 11));
}

TEST(Referee, LetsAFinishedRankGoAndNamesADeadOneAtOnce) {
  shardline::Referee referee(2);
  referee.exited(1, 0);
  EXPECT_EQ(verdict(referee, {at(5), at(5)}).first, "none");
  referee.died(0);
  EXPECT_EQ(verdict(referee, {at(5), at(5)}), std::pair(std::string("rank 0 died without a word"), 1));
}

TEST(Referee, GivesRanksInDifferentCallsAMomentToReportASignal) {
  shardline::Referee referee(2);
  referee.report(0, at(9));
  referee.report(1, at(5, "save()"));
  EXPECT_EQ(referee.judge(0.3), std::nullopt);
  EXPECT_TRUE(referee.judge(0.3).value_or("").starts_with("rank 1 called save() while rank 0 went on"));
}

TEST(Referee, EndsACollectiveThatAllBeganAndNoneFinishes) {
  shardline::Referee referee(2);
  EXPECT_NE(verdict(referee, {at(5, "", 14), at(5, "", 14)}).first.find("did not finish"), std::string::npos);
}

}  // namespace

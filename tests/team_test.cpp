// The collectives between hosts, and the verdicts on them.
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <random>

#include "engine/world/job.h"
#include "tests/support/loop.h"
#include "tests/support/thread_job.h"

namespace {

using namespace shardline;
using namespace std::chrono_literals;

const Call kCall{"test()", 60};

void on_threads(int size, const std::function<void(const Team&)>& body) {
  in_processes(1, [&](int) { ThreadJob(size).run(body); });
}

void expect_collectives_to_work(const Team& team) {
  const int rank = team.rank();
  const int last = team.size() - 1;
  std::vector<std::string> names;
  for (int r = 0; r <= last; ++r) names.emplace_back(r, 'x');
  EXPECT_EQ(team.all_gather(kCall, names[rank]), names);
  EXPECT_EQ(team.gather(kCall, names[rank]), rank == 0 ? names : std::vector<std::string>());
  EXPECT_EQ(team.broadcast(kCall, names[rank], last), names[last]);

  Report report{
      .flags = std::vector<bool>(2 * rank + 1), .sums = {1, 0.5 * rank}, .digest = rank < 2 ? 7U : 8U};
  report.flags.back() = true;
  report.note = names[rank];
  const Reduced all = team.reduce(kCall, report);
  ASSERT_EQ(std::ssize(all.flags), 2 * last + 1);
  for (int i = 0; i <= 2 * last; ++i) EXPECT_EQ(all.flags[i], i % 2 == 0);
  EXPECT_EQ(all.sums, (std::vector{last + 1.0, 0.25 * last * (last + 1)}));
  EXPECT_EQ(all.dissenter, last >= 2 ? 2 : -1);
  EXPECT_EQ(all.note_from, last >= 1 ? 1 : -1);
  EXPECT_EQ(all.note, last >= 1 ? "x" : "");
}

TEST(Team, CollectivesWorkAloneOnTheJobAndOnItsParts) {
  expect_collectives_to_work(Team().split(kCall, 3));
  on_threads(7, [](const Team& job) {
    expect_collectives_to_work(job);
    const int color = job.rank() == 6 ? 2 : job.rank() % 2;
    const Team part = job.split(kCall, color);
    EXPECT_EQ(part.size(), color == 2 ? 1 : 3);
    EXPECT_EQ(part.job_rank(part.rank()), job.rank());
    // Teams go at their own pace, and a split can be split.
    for (int round = 0; round <= color; ++round) expect_collectives_to_work(part);
    expect_collectives_to_work(part.split(kCall, part.rank() / 2));
    expect_collectives_to_work(job.split(kCall, color));
    job.barrier(kCall);
  });
}

TEST(Team, SumsInRankOrderHoweverTheReportsArrive) {
  const std::vector<double> values{1e16, 1, -1e16, 1, 0.1};
  on_threads(5, [&](const Team& team) {
    std::mt19937 random(team.rank());
    for (int round = 0; round < 20; ++round) {
      std::this_thread::sleep_for(random() % 3000 * 1us);
      EXPECT_EQ(team.reduce(kCall, {.sums = {values[team.rank()]}}).sums.at(0),
                std::accumulate(values.begin(), values.end(), 0.0));
    }
  });
}

TEST(Team, AnErrorInOnePartNamesTheRankInTheJobAndSparesTheOtherPart) {
  on_threads(4, [](const Team& job) {
    const Team part = job.split(kCall, job.rank() / 2);
    const auto work = [&] {
      part.together(kCall, [&] {
        if (job.rank() == 3) throw std::runtime_error("no room");
      });
    };
    job.rank() == 2   ? expect_error<RankError>(work, {"on rank 2: rank 3 failed: no room"})
    : job.rank() == 3 ? expect_error<std::runtime_error>(work, {"no room"})
                      : work();
    job.barrier(kCall);
  });
}

TEST(Team, TheAdviceOfACallIsInEveryVerdictOnIt) {
  const std::vector<std::pair<std::string, std::function<void(const Team&)>>> others{
      {"called other()", [](const Team& team) { team.barrier({"other()", 60}); }},
      {"went on to step()", [](const Team& team) { team.watchdog().launching("step()", 60); }},
      {"exited with status 3", [](const Team& team) { team.watchdog().leave(3); }},
      {"stalled", [](const Team&) {}}};
  for (const auto& other : others) {
    for (const int culprit : {0, 1}) {
      on_threads(2, [&](const Team& team) {
        team.barrier(kCall);  // as at start-up, so that both have reached the hub
        if (team.rank() != culprit) {
          return expect_error<RankError>([&] { team.barrier({"read()", 1, "Read it on all ranks."}); },
                                         {other.first, "Read it on all ranks."});
        }
        EXPECT_THROW(for (other.second(team);; std::this_thread::sleep_for(10ms)) team.watchdog().check(),
                     RankError);
      });
    }
  }
}

TEST(Team, PartsThatWaitForEachOtherAreNamedButNotThoseThatTakeTurns) {
  on_threads(4, [](const Team& job) {
    const Team row = job.split(kCall, job.rank() / 2);
    const Team column = job.split(kCall, job.rank() % 2);
    if (job.rank() == 3) std::this_thread::sleep_for(500ms);  // ranks 0 and 1 wait in another team than 2
    row.barrier({"row()", 60});
    column.barrier({"column()", 60});
    job.barrier(kCall);
    const bool diagonal = job.rank() == 0 || job.rank() == 3;
    expect_error<RankError>([&] { diagonal ? row.barrier({"row()", 60}) : column.barrier({"column()", 60}); },
                            {"rank 0 called row()", "rank 1 called column()"});
  });
}

TEST(Team, AStallIsBlamedOnlyOnTheRankThatThePartWaitsFor) {
  on_threads(4, [](const Team& job) {
    const Team part = job.split(kCall, job.rank() / 2);
    expect_error<RankError>(
        [&] {
          if (job.rank() == 2) part.barrier({"part()", 0.5});
          for (;; std::this_thread::sleep_for(10ms)) job.watchdog().check();
        },
        {": rank 3 stalled: rank 2 waited in part()"});
  });
}

TEST(Team, RankZeroIsNamedIfItLeavesFromInsideACall) {
  for (const bool in_part : {false, true}) {
    on_threads(3, [&](const Team& job) {
      const Team part = job.split(kCall, job.rank() / 2);
      const Team& team = in_part && job.rank() < 2 ? part : job;
      job.barrier(kCall);
      if (job.rank() == 0) {
        // As when another thread of the program calls exit().
        const std::jthread leaver([&] {
          std::this_thread::sleep_for(100ms);
          job.watchdog().leave(3);
        });
        return expect_error<RankError>([&] { team.barrier(kCall); }, {"rank 0"});
      }
      std::this_thread::sleep_for(500ms);
      expect_error<RankError>(
          [&] {
            for (;;) team.barrier(kCall);
          },
          {"rank 0 exited with status 3"});
    });
  }
}

TEST(Team, ASecondThreadEndsTheCallsOfAllThreadsAndRanks) {
  on_threads(2, [](const Team& team) {
    const auto wait = [&] {
      expect_error<RankError>([&] { team.barrier(kCall); }, {"rank 0", "another thread"});
    };
    if (team.rank() == 1) {
      while (!team.watchdog().failed()) std::this_thread::sleep_for(10ms);
      return wait();
    }
    const std::jthread other(wait);
    wait();
  });
}

TEST(Team, ASignalHandlerIsRefused) {
  on_threads(2, [](const Team& team) {
    if (team.rank() == 1) std::this_thread::sleep_for(500ms);
    int refusals = 0;
    team.watchdog().interrupt = [&] {
      expect_error<Error>([&] { team.barrier(kCall); }, {"signal handler", "save_if_preempted"});
      ++refusals;
    };
    EXPECT_EQ(team.broadcast(kCall, team.rank(), 1), 1);
    EXPECT_TRUE(team.rank() == 1 || refusals > 0);
  });
}

TEST(Team, TensorGroupsWorkOnParts) {
  for (const On on : {On::native, On::gloo}) {
    on_ranks(4, on, [](const World& world) {
      const Job& job = *world.job();
      const Team part = job.team.split(kCall, world.rank() % 2);
      const auto group = host_group(part, {job.network_of(part), 1024, 60});
      const Tensor whole = torch::full({2, 16}, static_cast<float>(world.rank()));
      group->all_gather(View::of(whole.flatten()));
      EXPECT_EQ(whole.select(1, 15).sum().item<float>(), 2 * (world.rank() % 2) + 2);
      world.barrier();
    });
  }
}

TEST(Links, ASuspendedRankWithALargeMessageOnItsWayIsNotLost) {
  in_processes(1, [](int) {
    ThreadJob job(2, 1);
    const std::string large(32 << 20, 'x');
    const pid_t child = ::fork();
    if (child == 0) {
      const Team team = job.join(1);
      team.barrier(kCall);
      ::raise(SIGSTOP);
      const bool received = team.watchdog().mailbox().collect("large", 1, 60).front() == large;
      ::_exit(team.any(kCall, !received) ? 1 : 0);
    }
    const Team team = job.join(0);
    team.barrier(kCall);
    ::waitpid(child, nullptr, WUNTRACED);
    team.watchdog().mailbox().post(1, "large", large);
    std::this_thread::sleep_for(4s);
    ::kill(child, SIGCONT);
    EXPECT_FALSE(team.any(kCall, false));
    ::waitpid(child, nullptr, 0);
  });
}

void set_loopback(bool up) {
  ifreq request{};
  std::strcpy(request.ifr_name, "lo");
  request.ifr_flags = up ? IFF_UP : 0;
  ASSERT_EQ(::ioctl(Descriptor(::socket(AF_INET, SOCK_DGRAM, 0)).get(), SIOCSIFFLAGS, &request), 0);
}

TEST(Links, OutlastAShortOutageAndReportALongOne) {
  in_processes(1, [](int) {
    if (::unshare(CLONE_NEWNET) != 0) GTEST_SKIP() << "this user cannot make a network namespace";
    set_loopback(true);
    ThreadJob(2, 4).run([](const Team& team) {
      team.barrier(kCall);
      if (team.rank() == 0) {
        set_loopback(false);
        std::this_thread::sleep_for(1200ms);
        set_loopback(true);
      }
      team.barrier(kCall);
      if (team.rank() == 0) {
        std::this_thread::sleep_for(200ms);  // until rank 1 has the barrier's result
        set_loopback(false);
      }
      expect_error<RankError>(
          [&] {
            for (;;) team.barrier(kCall);
          },
          {"lost its network", "SHARDLINE_NETWORK_TIMEOUT"});
    });
  });
}

}  // namespace

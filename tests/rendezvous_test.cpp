// How ranks meet, on stores and under limits that are not theirs to choose.
#include <sys/resource.h>
#include <sys/wait.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include "engine/host/link.h"
#include "engine/world/join.h"
#include "tests/support/ranks.h"

namespace {

using namespace shardline;

/// On a store that outlives the job, as torchrun's does.
World join_in_file(const std::filesystem::path& file, int rank, int size, double timeout = 60) {
  Launch launch;
  launch.rank = rank;
  launch.size = size;
  return join({.world = {.devices = "cpu", .timeout = timeout},
               .store = c10::make_intrusive<c10d::FileStore>(file, -1),
               .launch = launch});
}

TEST(Rendezvous, JobsOnOneStoreIgnoreWhatEarlierOnesLeftThere) {
  const Scratch scratch;
  const auto meet = [&](int size, int late) {
    in_processes(size, [&](int rank) {
      if (rank == late) ::usleep(300'000);
      EXPECT_TRUE(join_in_file(scratch / "store", rank, size).any(rank == 1));
    });
  };
  meet(2, 1);
  meet(2, 0);
  in_processes(2, [&](int rank) {
    expect_error<RankError>([&] { join_in_file(scratch / "store", rank, 3, 1); },
                            {"rank 2 of 3 did not arrive"});
  });
  meet(3, 0);
}

TEST(Rendezvous, TwoProcessesWithOneRankAreNamedOnAll) {
  const Scratch scratch;
  in_processes(3, [&](int rank) {
    expect_error<RankError>([&] { join_in_file(scratch / "store", std::min(rank, 1), 3); },
                            {"as rank 1", "already joined"});
  });
}

TEST(Rendezvous, TheNextProgramOfAScriptWaitsForTheLastOnesRankZero) {
  const std::string port = std::to_string(port_of(listen_on(0, true)));
  in_processes(2, [&](int rank) {
    if (rank == 0) ::close(std::stoi(std::getenv(kStoreSocketVariable)));
    ::unsetenv(kStoreSocketVariable);
    ::setenv("MASTER_PORT", port.c_str(), 1);
    if (::fork() == 0) {
      join_on(On::gloo).barrier();
      if (rank == 0) ::sleep(1);
      std::exit(0);
    }
    int status = -1;
    ::wait(&status);
    EXPECT_EQ(status, 0);
    join_on(On::gloo).barrier();
  });
}

TEST(Rendezvous, TheHubTakesThePortThatIsSetOrNamesTheSetting) {
  const Scratch scratch;
  const auto with_port = [&](const std::string& port, const std::function<void(int)>& body) {
    in_processes(2, [&](int rank) { ::setenv("SHARDLINE_HUB_PORT", port.c_str(), 1), body(rank); });
  };
  with_port("http", [&](int rank) {
    expect_error<std::invalid_argument>([&] { join_in_file(scratch / "store", rank, 2); },
                                        {"SHARDLINE_HUB_PORT=http is not a port"});
  });
  Descriptor taken = listen_on(0, true);
  const std::string port = std::to_string(port_of(taken));
  with_port(port, [&](int rank) {
    expect_error<RankError>([&] { join_in_file(scratch / "store", rank, 2, 2); },
                            {rank == 0 ? "cannot listen on port " + port : "rank 0"});
  });
  taken = Descriptor();
  with_port(port, [&](int rank) { EXPECT_TRUE(join_in_file(scratch / "store", rank, 2).any(rank == 1)); });
}

TEST(Rendezvous, ALowLimitOnOpenFilesIsRaisedOrNamed) {
  const auto limit_to = [](int spare, bool hard) {
    rlimit limit{};
    ::getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}) + spare;
    if (hard) limit.rlim_max = limit.rlim_cur;
    ::setrlimit(RLIMIT_NOFILE, &limit);
  };
  in_processes(4, [&](int) {
    limit_to(3, false);
    join_on(On::gloo).barrier();
  });
  for (const int culprit : {0, 3}) {
    in_processes(4, [&](int rank) {
      if (rank == culprit) limit_to(22, true);
      expect_error<RankError>([] { join_on(On::gloo); },
                              {"rank " + std::to_string(culprit) + " needs", "ulimit -n"});
    });
  }
}

TEST(Rendezvous, TheAddressBelongsToAnInterface) { EXPECT_EQ(interface_of("127.0.0.1"), "lo"); }

}  // namespace

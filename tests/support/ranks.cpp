#include "tests/support/ranks.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <fstream>

#include "engine/util/descriptor.h"
#include "engine/util/environment.h"
#include "engine/util/failure.h"
#include "engine/util/text.h"
#include "engine/world/job.h"
#include "engine/world/join.h"
#include "tests/sim/accelerator.h"

namespace {

/// Far more than any test needs. It turns a hang into a failure.
constexpr unsigned kSecondsAllowed = 300;

}  // namespace

bool testing_gpu() { return shardline::process_variable("SHARDLINE_TEST_GPU").has_value(); }

std::string in_processes(int ranks, const std::function<void(int)>& body, const std::set<int>& doomed) {
  auto* passed =
      static_cast<bool*>(::mmap(nullptr, ranks, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  // Many tests provoke warnings and errors, so the ranks' stderr is shown only with a failure.
  const shardline::Descriptor errors(::memfd_create("stderr", MFD_CLOEXEC));
  ::fcntl(errors.get(), F_SETFL, O_APPEND);
  std::fflush(nullptr);
  const pid_t launcher = ::fork();
  if (launcher == 0) {
    ::dup2(errors.get(), STDERR_FILENO);
    if (!shardline::process_variable("SHARDLINE_TEST_CASES")) ::alarm(kSecondsAllowed);
#ifndef __SANITIZE_ADDRESS__
    // LibTorch's static destructors take longer than most tests. The world says goodbye before this.
    ::on_exit([](int status, void*) { std::fflush(nullptr), ::_exit(status); }, nullptr);
#endif
    std::exit(shardline::launch(ranks, [&] {
      const int rank = std::stoi(shardline::process_variable("RANK").value_or("0"));
      SCOPED_TRACE("rank " + std::to_string(rank));
      at::set_num_threads(1);
      body(rank);
      passed[rank] = !testing::Test::HasFailure();
      return 0;
    }));
  }
  int status = 0;
  ::waitpid(launcher, &status, 0);
  std::vector<int> failed;
  for (int rank = 0; rank < ranks; ++rank) {
    if (!passed[rank] && !doomed.contains(rank)) failed.push_back(rank);
  }
  ::munmap(passed, ranks);
  std::string printed = read_file(shardline::text("/proc/self/fd/{}", errors.get()));
  if (!failed.empty() || (status != 0 && doomed.empty())) {
    ADD_FAILURE() << "ranks " << testing::PrintToString(failed) << " failed, with wait status " << status
                  << ", and this on stderr:\n"
                  << printed;
  }
  return printed;
}

shardline::World join_on(On on, const shardline::WorldOptions& options) {
  shardline::JoinOptions join{.world = options};
  if (on == On::sim) {
    join.accelerator = sim::install();
  } else if (on == On::native && testing_gpu()) {
    join.world.devices = "cuda";
    join.world.share_devices = true;
    at::globalContext().setAllowTF32CuDNN(false);
  } else {
    join.world.devices = "cpu";
  }
  if (on == On::gloo) ::setenv("SHARDLINE_TRANSPORT", "gloo", 1);
  shardline::World world = shardline::join(join);
  if (world.job()->network.shares_devices && shardline::process_variable("SHARDLINE_TEST_GPU") == "nccl") {
    // NCCL refuses two ranks on one card, unless it takes them for two hosts and uses sockets.
    ::setenv("NCCL_HOSTID", ("host-" + std::to_string(world.rank())).c_str(), 1);
    ::setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    ::setenv("NCCL_NET", "Socket", 1);
    world.job()->network.shares_devices = false;
  }
  return world;
}

std::string on_ranks(int ranks, On on, const std::function<void(const shardline::World&)>& body,
                     const std::set<int>& doomed) {
  const auto joined = [&](int /*rank*/) {
    body(join_on(on));
    if (on == On::sim) {
      EXPECT_EQ(sim::take_races(), std::vector<std::string>());
    }
  };
  return in_processes(ranks, joined, doomed);
}

Scratch::Scratch()
    : path_(std::filesystem::temp_directory_path() / ("shardline-test-" + shardline::random_token())) {
  std::filesystem::create_directory(path_);
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

void write_file(const std::filesystem::path& path, const std::string& content) {
  std::ofstream(path, std::ios::binary) << content;
}

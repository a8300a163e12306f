#include "engine/world/launcher.h"

#include <fcntl.h>
#include <sys/wait.h>

#include "engine/world/device_choice.h"
#include "tests/support/ranks.h"

namespace {

using namespace shardline;
using Variables = std::map<std::string, std::string>;

Launch read(const Variables& variables, Variables more = {}) {
  more.insert(variables.begin(), variables.end());
  return read_launch([&](const std::string& name) {
    return more.contains(name) ? std::optional(more.at(name)) : std::nullopt;
  });
}

auto place(const Launch& launch) {
  return std::tuple(launch.launcher, launch.rank, launch.size, launch.local_rank.value_or(-1),
                    launch.address);
}
auto place(std::string launcher, int rank, int size, int local_rank, std::string address) {
  return std::tuple(std::move(launcher), rank, size, local_rank, std::move(address));
}

Variables srun() {
  return {{"SLURM_JOB_ID", "77"},
          {"SLURM_STEP_ID", "0"},
          {"SLURM_PROCID", "5"},
          {"SLURM_LOCALID", "1"},
          {"SLURM_NTASKS", "16"},
          {"SLURM_STEP_NUM_TASKS", "8"},
          {"SLURM_STEP_NODELIST", "n[02-03]"},
          {"SLURM_JOB_NODELIST", "n[01-03,07]"}};
}

TEST(Launcher, SlurmUsesTheStepAndAPortOfItsOwn) {
  EXPECT_EQ(place(read(srun())), place("SLURM", 5, 8, 1, "n02"));
  EXPECT_EQ(place(read(srun(), {{"PMI_RANK", "5"}, {"PMI_SIZE", "8"}, {"WORLD_SIZE", "8"}})),
            place("SLURM", 5, 8, 1, "n02"));
  EXPECT_NE(read(srun()).port, read(srun(), {{"SLURM_JOB_ID", "78"}}).port);
  EXPECT_EQ(first_host("n[01-03,07]"), "n01");
  EXPECT_EQ(first_host("rack[2,4]-gpu[007-9].ib,other"), "rack2-gpu007.ib");
  EXPECT_EQ(first_host("alpha,beta"), "alpha");
}

TEST(Launcher, MvapichFluxAndLsfMakeOneJobOrAreRefused) {
  EXPECT_EQ(place(read({{"MV2_COMM_WORLD_RANK", "1"},
                        {"MV2_COMM_WORLD_SIZE", "2"},
                        {"MV2_COMM_WORLD_LOCAL_RANK", "1"},
                        {"MV2_COMM_WORLD_LOCAL_SIZE", "2"}})),
            place("MVAPICH", 1, 2, 1, "127.0.0.1"));
  const Variables flux{{"FLUX_TASK_RANK", "3"}, {"FLUX_JOB_SIZE", "4"}, {"FLUX_TASK_LOCAL_ID", "3"}};
  EXPECT_EQ(place(read(flux, {{"FLUX_JOB_NNODES", "1"}})), place("Flux", 3, 4, 3, "127.0.0.1"));
  EXPECT_EQ(place(read(srun(), flux)), place("Flux", 3, 4, 3, "n01"));
  expect_error<std::invalid_argument>([&] { read(flux); }, {"Flux started 4 ranks", "MASTER_ADDR"});
  EXPECT_EQ(place(read({{"JSM_NAMESPACE_RANK", "7"}, {"JSM_NAMESPACE_SIZE", "12"}, {"MASTER_ADDR", "a"}})),
            place("jsrun", 7, 12, -1, "a"));
  for (const char* task : {"LSF_PM_TASKID", "PMIX_RANK"}) {
    expect_error<std::invalid_argument>([&] { read({{task, "2"}}); }, {task, "would train alone"});
    EXPECT_EQ(read({{task, "2"}, {"RANK", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "a"}}).size, 2);
  }
  EXPECT_EQ(read({{"LSF_PM_TASKID", "1"}}).size, 1);
}

TEST(Launcher, ALoneProcessInASlurmAllocationRunsAlone) {
  const Variables batch{
      {"SLURM_JOB_ID", "77"}, {"SLURM_PROCID", "0"}, {"SLURM_LOCALID", "0"}, {"SLURM_NTASKS", "8"}};
  EXPECT_EQ(read(batch).size, 1);
  EXPECT_EQ(read(batch, {{"SLURM_STEP_ID", "4294967290"}}).size, 1);
  EXPECT_EQ(read(batch, {{"SLURM_STEP_ID", "-5"}}).size, 1);
  EXPECT_EQ(read(batch, {{"SLURM_STEPID", "-6"}}).size, 1);
  EXPECT_EQ(read({}).size, 1);
}

TEST(Launcher, OnlyAProgramTypedIntoTheShellOfSrunPtyRunsAlone) {
  in_processes(1, [](int) {
    const auto size_under = [](pid_t task) {
      return read(srun(), {{"SLURM_PROCID", "0"},
                           {"SLURM_PTY_PORT", "4000"},
                           {"SLURM_TASK_PID", std::to_string(task)}})
          .size;
    };
    const auto size_in_child_of_task_that_reads = [&](int input) {
      ::dup2(input, STDIN_FILENO);
      const pid_t task = ::getpid();
      if (::fork() == 0) ::_exit(size_under(task));
      int status = 0;
      ::wait(&status);
      return WEXITSTATUS(status);
    };
    // A script of an inner srun.
    EXPECT_EQ(size_in_child_of_task_that_reads(::open("/dev/null", O_RDONLY)), 8);
    const int terminal = ::posix_openpt(O_RDWR | O_NOCTTY);
    ASSERT_EQ(::unlockpt(terminal), 0);
    EXPECT_EQ(size_in_child_of_task_that_reads(::open(::ptsname(terminal), O_RDWR | O_NOCTTY)), 1);
    EXPECT_EQ(size_under(::getpid()), 8);  // the program is the task itself
  });
}

TEST(Launcher, MpichWithAPortNeedsTheSizeAndNeverTrainsAlone) {
  const Variables mpich{
      {"PMI_PORT", "head:4000"}, {"PMI_ID", "3"}, {"MPI_LOCALRANKID", "1"}, {"MPI_LOCALNRANKS", "2"}};
  expect_error<std::invalid_argument>([&] { read(mpich); }, {"PMI_ID=3", "WORLD_SIZE", "-pmi-port"});
  EXPECT_EQ(place(read(mpich, {{"WORLD_SIZE", "4"}, {"MASTER_ADDR", "head"}})),
            place("MPICH", 3, 4, 1, "head"));
}

TEST(Launcher, OpenMpiAndMpichNeedNoAddressOnOneHost) {
  EXPECT_EQ(place(read({{"OMPI_COMM_WORLD_RANK", "1"},
                        {"OMPI_COMM_WORLD_SIZE", "2"},
                        {"OMPI_COMM_WORLD_LOCAL_RANK", "1"},
                        {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}})),
            place("Open MPI", 1, 2, 1, "127.0.0.1"));
  const Variables mpich{
      {"PMI_RANK", "3"}, {"PMI_SIZE", "4"}, {"MPI_LOCALRANKID", "1"}, {"MPI_LOCALNRANKS", "2"}};
  EXPECT_EQ(place(read(mpich, {{"MASTER_ADDR", "head"}})), place("MPICH", 3, 4, 1, "head"));
  expect_error<std::invalid_argument>([&] { read(mpich); }, {"MASTER_ADDR"});
}

TEST(Launcher, PalsCountsTheHostsOfTheNodeFile) {
  const Scratch scratch;
  const Variables pals{{"PALS_RANKID", "6"},
                       {"PALS_LOCAL_RANKID", "2"},
                       {"PALS_LOCAL_SIZE", "4"},
                       {"PBS_NODEFILE", scratch / "nodes"}};
  expect_error<std::invalid_argument>([&] { read(pals); }, {"PBS_NODEFILE"});
  for (const char* content : {"x1\nx2\n", "\xEF\xBB\xBFx1\r\nx1\r\n\r\nx2\r\nx2"}) {
    write_file(scratch / "nodes", content);
    EXPECT_EQ(place(read(pals)), place("PALS", 6, 8, 2, "x1"));
  }
}

TEST(Launcher, TheInnermostWins) {
  const Variables torchrun{{"TORCHELASTIC_RUN_ID", "x"},
                           {"RANK", "2"},
                           {"WORLD_SIZE", "4"},
                           {"LOCAL_RANK", "0"},
                           {"MASTER_ADDR", "head"}};
  EXPECT_EQ(place(read(srun(), torchrun)), place("torchrun", 2, 4, 0, "head"));
  EXPECT_EQ(place(read(srun(), {{"OMPI_COMM_WORLD_RANK", "9"}, {"OMPI_COMM_WORLD_SIZE", "12"}})),
            place("Open MPI", 9, 12, -1, "n01"));
}

TEST(Launcher, AContradictionQuotesTheVariables) {
  expect_error<std::invalid_argument>([] { read(srun(), {{"RANK", "0"}, {"WORLD_SIZE", "8"}}); },
                                      {"RANK=0", "SLURM_PROCID=5"});
  expect_error<std::invalid_argument>([] { read(srun(), {{"WORLD_SIZE", "4"}}); },
                                      {"WORLD_SIZE=4", "SLURM_STEP_NUM_TASKS=8"});
  expect_error<std::invalid_argument>([] { read({{"RANK", "2"}, {"WORLD_SIZE", "2"}}); },
                                      {"RANK=2", "WORLD_SIZE=2"});
  expect_error<std::invalid_argument>([] { read({{"RANK", "one"}, {"WORLD_SIZE", "2"}}); }, {"RANK=one"});
  expect_error<std::invalid_argument>([] { read({{"RANK", "1"}}); }, {"WORLD_SIZE is not"});
}

TEST(Launcher, AdvisesOnSettingsThatHarmALongJob) {
  const auto advice = [](Variables variables, const Variables& changes = {}) {
    for (const auto& [name, value] : changes) variables[name] = value;
    return launch_advice([&](const std::string& name) {
      return variables.contains(name) ? std::optional(variables[name]) : std::nullopt;
    });
  };
  const Variables torchrun{{"TORCHELASTIC_USE_AGENT_STORE", "True"},
                           {"TORCHELASTIC_MAX_RESTARTS", "3"},
                           {"GROUP_WORLD_SIZE", "2"}};
  EXPECT_NE(advice(torchrun).find("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"), std::string::npos);
  EXPECT_EQ(advice(torchrun, {{"TORCHELASTIC_USE_AGENT_STORE", "False"}}), "");
  EXPECT_EQ(advice(torchrun, {{"TORCHELASTIC_MAX_RESTARTS", "0"}}), "");
  EXPECT_NE(advice(srun()).find("--cpus-per-task"), std::string::npos);
  EXPECT_EQ(advice(srun(), {{"SLURM_CPUS_PER_TASK", "8"}}), "");
  EXPECT_EQ(advice({}), "");
}

TEST(DeviceChoice, TakesIndicesOrUuidsAndServesOneGpuForEachTask) {
  const std::vector<std::string> visible{"GPU-aa11", "GPU-aa22", "GPU-bb33"};
  EXPECT_EQ(choose_device("", visible, 2), 2);
  EXPECT_EQ(choose_device("cuda:2, 0", visible, 1), 0);
  EXPECT_EQ(choose_device("GPU-bb,GPU-aa2", visible, 1), 1);
  EXPECT_EQ(choose_device("", {"GPU-bb33"}, 3), 0);
  EXPECT_EQ(choose_device(normal_device_list("CUDA:0, gpu-BB"), visible, 1), 2);
  EXPECT_EQ(normal_device_list("CPU"), "cpu");
  expect_error<std::invalid_argument>([&] { choose_device("GPU-aa", visible, 0); }, {"several"});
  expect_error<std::invalid_argument>([&] { choose_device("1,2,3", visible, 0); },
                                      {"'3'", "2 (GPU-bb33)", "CUDA_VISIBLE_DEVICES"});
}

TEST(DeviceChoice, NoticesGpusThatAreHiddenFromTheirNeighbours) {
  const auto on = [](const char* machine, const char* device, const char* uuid, const char* mask) {
    return Member{.host = machine, .machine = machine, .device = device, .uuid = uuid, .mask = mask};
  };
  EXPECT_EQ(nccl_advice({on("a", "cuda:0", "GPU-1", "0,1"), on("a", "cuda:1", "GPU-2", "0,1")}), "");
  EXPECT_EQ(nccl_advice({on("a", "cuda:0", "GPU-1", "0"), on("a", "cuda:0", "GPU-2", "1")}), "");
  EXPECT_EQ(nccl_advice({on("a", "cuda:0", "GPU-1", "0"), on("b", "cuda:0", "GPU-2", "0")}), "");
  EXPECT_NE(
      nccl_advice({on("a", "cuda:0", "GPU-1", "0"), on("a", "cuda:0", "GPU-2", "0")}).find("--gpus-per-task"),
      std::string::npos);
}

TEST(DeviceChoice, NoticesADevShmThatIsTooSmallForNccl) {
  const auto advice = [](std::int64_t free) {
    return nccl_advice({{.host = "pod0", .machine = "a", .shared_memory = 1 << 30},
                        {.host = "pod1", .machine = "b", .shared_memory = free}});
  };
  EXPECT_EQ(advice(1 << 30), "");
  EXPECT_TRUE(
      advice(64'000'000).starts_with("/dev/shm on pod1 has 64.0 MB free, and NCCL may need 102.0 MB"));
}

}  // namespace

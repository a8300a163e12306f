#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include <iostream>

#include "engine/cli/commands.h"
#include "engine/cli/flags.h"
#include "engine/plan/stage.h"
#include "engine/shard/communicator.h"
#include "engine/shard/topology.h"
#include "engine/util/clock.h"
#include "engine/util/environment.h"
#include "engine/util/failure.h"
#include "engine/util/text.h"
#include "engine/weights/shared_blocks.h"
#include "engine/world/launcher.h"
#include "shardline/errors.h"
#include "shardline/world.h"

namespace shardline {
namespace {

constexpr int kRounds = 5;

void print_members(const Job& job) {
  std::vector<std::vector<std::string>> rows{{"rank", "host", "local", "device", "UUID", "from"}};
  for (int rank = 0; rank < job.team.size(); ++rank) {
    const Member& m = job.members[rank];
    rows.push_back({std::to_string(rank), m.host, std::to_string(m.local_rank), m.device,
                    m.uuid.empty() ? "-" : m.uuid, m.sources});
  }
  std::cout << table_text(rows);
  for (const std::string& advice : {job.network.advice, launch_advice(process_variable)}) {
    if (!advice.empty()) std::cout << advice << "\n";
  }
  std::cout << std::endl;  // NOLINT(performance-avoid-endl): shown even if what follows stalls
}

class Checkup {
 public:
  Checkup(const World& world, std::int64_t bytes, const Options& options)
      : job_(*world.job()),
        count_(std::max<std::int64_t>(1, bytes / 4 / (job_.team.size() * kernels::kPack)) * job_.team.size() *
               kernels::kPack),
        device_(job_),
        comm_(job_, job_.team, device_, options, 4 * count_),
        entered_(comm_, "doctor"),
        whole_(device_.kernels->allocate(DType::f32, count_)),
        pattern_(at::arange(count_).remainder(13).to(job_.device, c10::kFloat)),
        done_(comm_.make_event()) {}

  std::string run() {
    const Sum sum{device_.kernels->allocate(DType::f32, count_ / job_.team.size()), false};
    const at::Tensor shards = pattern_.view({job_.team.size(), -1});
    const at::Tensor ranks = at::arange(job_.team.size(), pattern_.options()).unsqueeze(1);
    check(
        "reduce_scatter", [&] { comm_.reduce_scatter(-1, whole_, sum, *done_); }, sum.shard,
        shards[job_.team.rank()] * job_.team.size() + ranks.sum());
    check("all_gather", [&] { comm_.all_gather(-1, whole_, *done_); }, whole_, (shards + ranks).flatten());
    check("broadcast", [&] { comm_.broadcast(whole_); }, whole_, pattern_);
    return text("{} of fp32 over {}, best of {}:\n", bytes_text(static_cast<double>(whole_.bytes())),
                comm_.transport(), kRounds) +
           table_text(rows_) + check_mapping();
  }

 private:
  /// A job that needs no stage 3 is healthy without it, so a failure here is only reported.
  std::string check_mapping() {
    std::string report;
    for (const bool offloaded : {false, true}) {
      if (offloaded && job_.device.is_cpu()) break;
      report += offloaded ? "stage 3 with offload=\"all\": " : "stage 3: ";
      try {
        const Team sharers =
            Topology::of(job_, {.stage = kLastStage, .timeout = comm_.call().timeout}).sharers;
        const std::string obstacle = SharedBlocks(job_, sharers, offloaded, comm_).obstacle();
        report +=
            obstacle.empty()
                ? text("the {} ranks of each host read each other's memory\n", sharers.size())
                : text("the weights go to pinned host memory, since the GPUs cannot map each other's: {}\n",
                       obstacle);
      } catch (const std::exception&) {
        if (job_.team.watchdog().failed()) throw;
        report += "NOT AVAILABLE. " + Failure::current().message + "\n";
      }
    }
    return report;
  }

  /// Each rank contributes the pattern plus its rank: small whole numbers, whose sums are exact.
  void check(const std::string& name, const std::function<void()>& collective, const View& result,
             const at::Tensor& expected) {
    double best = HUGE_VAL;
    for (int round = 0; round < kRounds; ++round) {
      whole_.tensor().copy_(pattern_ + job_.team.rank());
      comm_.drain();
      job_.team.barrier(comm_.call());
      const double start = seconds_now();
      collective();
      done_->synchronize();
      comm_.drain();
      best = std::min(best, std::ranges::max(job_.team.all_gather(comm_.call(), seconds_now() - start)));
      job_.team.together(comm_.call(), [&] {
        if (!result.tensor().equal(expected)) {
          throw Error(text("{} gave rank {} wrong values.", name, job_.team.rank()));
        }
      });
    }
    const double sent = static_cast<double>(whole_.bytes()) * (job_.team.size() - 1) / job_.team.size();
    rows_.push_back({name, "correct", text("{:.2f} ms", 1e3 * best),
                     job_.team.size() > 1 ? bytes_text(sent / best) + "/s for each rank" : "no peers"});
  }

  Job& job_;
  std::int64_t count_;
  DeviceContext device_;
  Communicator comm_;
  Communicator::Entered entered_;
  View whole_;
  at::Tensor pattern_;
  std::unique_ptr<Event> done_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace

int doctor_command(const Arguments& arguments) {
  std::int64_t ranks = 1;
  std::string size = "32MB";
  WorldOptions options;
  Flags flags("shardline doctor", "Run it as you would run training, under the same launcher.");
  flags.add("--ranks", ranks, 1, 1024, "local ranks to start where there is no launcher")
      .add("--devices", options.devices, "cpu, or a list of GPUs such as 1,2,3")
      .add("--share-devices", options.share_devices, "allow several ranks on one GPU")
      .add("--timeout", options.timeout, "seconds to wait for the other ranks")
      .add("--size", size, "bytes in each collective");
  if (!flags.parse(arguments)) return 0;
  const std::int64_t bytes = parse_bytes("--size", size);
  return launch(static_cast<int>(ranks), [&] {
    const World world = World::from_environment(options);
    if (world.rank() == 0) print_members(*world.job());
    const std::string report =
        Checkup(world, bytes, {.timeout = options.timeout > 0 ? options.timeout : 60}).run();
    if (world.rank() == 0) std::cout << report;
    return 0;
  });
}

}  // namespace shardline

#include "engine/world/join.h"

#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <charconv>
#include <cstdlib>
#include <filesystem>

#include "engine/backend/backends.h"
#include "engine/host/link.h"
#include "engine/util/environment.h"
#include "engine/util/failure.h"
#include "engine/util/text.h"
#include "engine/world/device_choice.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

/// The process's job, for the exit and terminate handlers that tell the other ranks how it ended.
/// Never destroyed, since those handlers can run after static destructors.
struct Process {
  std::mutex mutex;
  std::shared_ptr<Job> job;
  std::string devices;
  std::terminate_handler terminate = nullptr;

  static Process& instance() {
    static auto* const process = new Process;
    return *process;
  }
  /// Null in a forked child, which is no rank.
  [[nodiscard]] Job* own_job() const {
    return job && !job->team.watchdog().inherited() ? job.get() : nullptr;
  }
};

void on_process_exit(int status, void* /*unused*/) {
  if (const Job* job = Process::instance().own_job()) job->team.watchdog().leave(status);
}

[[noreturn]] void on_terminate() {
  const Process& process = Process::instance();
  if (const Job* job = process.own_job(); job != nullptr && std::current_exception()) {
    job->team.watchdog().fail("ended on an exception: " + Failure::current().message);
  }
  process.terminate();
  std::abort();
}

double seconds_in(const char* variable, double otherwise, double most = HUGE_VAL) {
  const auto given = process_variable(variable);
  if (!given) return otherwise;
  double seconds = 0;
  const char* end = given->data() + given->size();
  if (std::from_chars(given->data(), end, seconds).ptr != end || !(seconds > 0 && seconds <= most)) {
    throw std::invalid_argument(text("{}={} is not a number of seconds above 0{}", variable, *given,
                                     most < HUGE_VAL ? text(" and up to {}", most) : ""));
  }
  return seconds;
}

JobSettings settings_of(const WorldOptions& options, const Launch& launch) {
  JobSettings settings{.size = launch.size};
  settings.timeout = options.timeout == 0 ? seconds_in("SHARDLINE_TIMEOUT", 300) : options.timeout;
  validate_timeout(settings.timeout);
  settings.network_timeout =
      seconds_in("SHARDLINE_NETWORK_TIMEOUT", settings.network_timeout, Link::kLongestSilence);
  if (const auto port = process_variable("SHARDLINE_HUB_PORT")) {
    const char* end = port->data() + port->size();
    if (std::from_chars(port->data(), end, settings.hub_port).ptr != end || settings.hub_port < 1 ||
        settings.hub_port > 65535 || settings.hub_port == launch.port) {
      throw std::invalid_argument(
          text("SHARDLINE_HUB_PORT={} is not a port from 1 to 65535, other than MASTER_PORT", *port));
    }
  }
  return settings;
}

void take_device(Job& job, const JoinOptions& options) {
  Member& member = job.members[job.team.rank()];
  std::string list = options.world.devices;
  std::string source = "the devices option";
  if (list.empty()) list = process_variable(source = "SHARDLINE_DEVICES").value_or("");
  list = normal_device_list(list);
  const auto accelerator = options.accelerator ? options.accelerator : cuda_backend(job.team);
  if (!accelerator && list != "cpu" && (!list.empty() || at::hasCUDA())) {
    throw std::invalid_argument(
        "this build of shardline has no CUDA back end. Build it again with an nvcc of torch's CUDA "
        "version on PATH, or pass devices=\"cpu\" or set SHARDLINE_DEVICES=cpu");
  }
  const auto visible =
      accelerator && list != "cpu" ? accelerator->visible_devices() : std::vector<std::string>();
  if (list == "cpu" || (list.empty() && visible.empty())) {
    job.backend = cpu_backend();
    member.sources += list.empty() ? ", no GPU is visible" : ", device from " + source;
  } else {
    const int index = choose_device(list, visible, member.local_rank);
    job.backend = accelerator;
    job.device = c10::Device(accelerator->type(), static_cast<c10::DeviceIndex>(index));
    member.uuid = visible[index];
    member.sources += ", device from " + (list.empty() ? "the local rank" : source);
    std::error_code absent;
    member.shared_memory = static_cast<std::int64_t>(std::filesystem::space("/dev/shm", absent).available);
    member.mask = process_variable("CUDA_VISIBLE_DEVICES").value_or("");
    if (!member.mask.empty()) member.sources += " under CUDA_VISIBLE_DEVICES=" + member.mask;
  }
  member.device = job.device.str();
}

void check_devices(Job& job, bool may_share) {
  std::map<std::string, int> owners;
  for (int rank = 0; rank < job.team.size(); ++rank) {
    const Member& member = job.members[rank];
    const Member& first = job.members.front();
    std::string problem;
    if (member.uuid.empty() != first.uuid.empty()) {
      problem = text(
          "rank 0 is on {} but rank {} on {} is on {} ({}).\nGive every rank a GPU, or "
          "pass devices=\"cpu\" on all.",
          first.device, rank, member.host, member.device, member.sources);
    } else if (const auto [owner, fresh] = owners.emplace(member.uuid, rank);
               !fresh && !member.uuid.empty()) {
      job.network.shares_devices = true;
      if (may_share) continue;
      problem = text(
          "rank {} ({}) and rank {} ({}) would both use {} on {}.\nStart one rank for each GPU "
          "and check CUDA_VISIBLE_DEVICES, or set share_devices if this is intended.",
          owner->second, job.members[owner->second].device, rank, member.device, member.uuid, member.host);
    }
    if (!problem.empty()) throw PlacementError(placement_text(job.team.rank(), job.device, problem));
  }
}

void settle_devices(Job& job, const JoinOptions& options, double timeout) {
  const Call call{"start-up", timeout};
  job.team.together(call, [&] {
    try {
      take_device(job, options);
    } catch (const std::invalid_argument& error) {
      throw PlacementError(text("PlacementError on rank {}: {}.", job.team.rank(), error.what()));
    }
  });
  job.members = job.team.all_gather(call, job.members[job.team.rank()]);
  const bool share = options.world.share_devices || process_variable("SHARDLINE_SHARE_DEVICES") == "1";
  check_devices(job, !job.team.any(call, !share));
  job.network.advice = nccl_advice(job.members);
  // From here on plain "cuda" means this rank's GPU.
  if (!job.device.is_cpu()) c10::impl::VirtualGuardImpl(job.device.type()).setDevice(job.device);
}

}  // namespace

std::optional<World> joined_world() {
  const Process& process = Process::instance();
  return process.own_job() != nullptr ? std::optional(World(process.job)) : std::nullopt;
}

World join(const JoinOptions& options) {
  Process& process = Process::instance();
  const std::scoped_lock lock(process.mutex);
  if (const Job* job = process.own_job()) {
    const std::string asked = normal_device_list(options.world.devices);
    // Frameworks say "cuda" for whichever GPU is the rank's.
    const bool fits = asked == job->device.str() || (asked == "cuda" && job->device.is_cuda());
    if (!asked.empty() && asked != process.devices && !fits) {
      throw PlacementError(placement_text(
          job->team.rank(), job->device,
          text("devices=\"{}\" came after this process had joined its world.\nPass it to the first call.",
               asked)));
    }
    return World(process.job);
  }
  const Launch launch = options.launch ? *options.launch : read_launch(process_variable);
  const JobSettings settings = settings_of(options.world, launch);
  auto job = rendezvous(launch, options, settings);
  settle_devices(*job, options, settings.timeout);
  // The threads of a job inherited through fork do not exist here, so it cannot be destroyed.
  if (process.job) static_cast<void>(new std::shared_ptr<Job>(process.job));
  process.job = job;
  process.devices = normal_device_list(options.world.devices);
  if (process.terminate == nullptr) {
    process.terminate = std::set_terminate(&on_terminate);
    ::on_exit(&on_process_exit, nullptr);
  }
  return World(std::move(job));
}

}  // namespace shardline

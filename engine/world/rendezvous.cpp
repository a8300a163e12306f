// From a launcher's variables to a Job whose ranks are linked to the hub.
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>

#include "engine/host/hub.h"
#include "engine/util/environment.h"
#include "engine/util/sigpipe.h"
#include "engine/util/text.h"
#include "engine/world/join.h"
#include "engine/world/roster.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

using namespace std::chrono_literals;

/// How long a rank waits for an earlier program's rank 0 to end and free the port.
constexpr double kSecondsForEarlierProgram = 20;

Member this_member(const Launch& launch) {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  const std::string network = std::filesystem::read_symlink("/proc/self/ns/net", ignored);
  Member member;
  member.host = host.data();
  member.machine = text("{} {} {}", member.host, boot, network);
  member.local_rank = launch.local_rank.value_or(-1);
  member.sources = launch.launcher + ": " + launch.sources;
  return member;
}

/// Raises the limit on open files, and says what is wrong if it stays too low. Each Gloo group holds a
/// socket for every rank, and on rank 0 so do the store and the hub.
std::string make_room_for_sockets(const Launch& launch) {
  const std::int64_t ranks = launch.size;
  const std::int64_t needed = (launch.rank == 0 ? 3 : 1) * ranks + 24;
  const std::int64_t allowed = allow_descriptors(6 * ranks + 256);
  if (allowed >= needed) return "";
  return text(
      "rank {} needs {} more open files for a job of {} ranks, but its hard limit leaves {}.\nRaise "
      "ulimit -n on its host.",
      launch.rank, needed, ranks, allowed);
}

class Rendezvous {
 public:
  Rendezvous(const Launch& launch, const JoinOptions& options, JobSettings settings)
      : launch_(launch),
        options_(options),
        settings_(std::move(settings)),
        deadline_(settings_.timeout, options.interrupt),
        place_(options.store ? "torch.distributed's store" : text("{}:{}", launch.address, launch.port)) {}

  void run(Job& job) {
    const Admission admission = admit();
    if (!admission.problem.empty()) {
      if (launch_.rank == 0) std::this_thread::sleep_for(500ms);  // the store ends with this rank
      refuse(admission.problem);
    }
    job.network.store = c10::make_intrusive<c10d::PrefixStore>(admission.session, store_);
    job.network.one_machine = admission.one_machine;
    job.members.resize(launch_.size);
    job.members[launch_.rank] = admission.own;

    const bool remote = admission.own.machine != admission.first.machine;
    const std::string host = !remote                   ? "127.0.0.1"
                             : launch_.address.empty() ? admission.first.host
                                                       : launch_.address;
    auto link = std::make_unique<Link>(connect(
        host, admission.hub_port,
        "The ranks met at MASTER_PORT, and this is the second port that they need. Set SHARDLINE_HUB_PORT "
        "on rank 0 to one that the firewall or the Kubernetes service passes."));
    const std::string own_address = link->local_address();
    const std::string hub_address = link->peer_address();
    settings_.token = admission.session;
    job.team = Team(std::make_shared<Watchdog>(launch_.rank, settings_, std::move(link), std::move(hub_)),
                    launch_.rank, launch_.size);
    job.team.watchdog().interrupt = options_.interrupt;

    // The address that leads to rank 0 is one that the others can reach, whatever the host's name
    // resolves to. The ranks on rank 0's host learn its address from a rank elsewhere.
    const Reduced seen =
        job.team.reduce({"start-up", settings_.timeout}, {.note = remote ? hub_address : ""});
    job.network.address = remote || seen.note.empty() ? own_address : seen.note;
  }

 private:
  [[noreturn]] void refuse(std::string_view problem) const {
    throw RankError(
        text("RankError on rank {}: {}\nThis rank read {}.", launch_.rank, problem, launch_.sources));
  }

  Admission admit() {
    const Arrival own{launch_.rank, launch_.size, this_member(launch_), make_room_for_sockets(launch_)};
    // Where rank 0 hosts the store, a session that is complete belongs to a program that still runs. If
    // that is the previous one of a script, its store soon ends, and this program's rank 0 opens another.
    const bool hosted_by_rank_zero = !options_.store && !launch_.store_is_hosted;
    const Deadline whole = deadline_;
    while (true) {
      bool earlier_program = false;
      try {
        store_ = c10::make_intrusive<c10d::PrefixStore>("shardline",
                                                        options_.store ? options_.store : open_store());
        Roster roster(*store_, place_, deadline_);
        if (launch_.rank == 0)
          return roster.gather(own, [&](const Admission& all) { return start_hub(all); });
        return roster.join(own, [&] {
          earlier_program = hosted_by_rank_zero;
          if (earlier_program) deadline_.shorten_to(kSecondsForEarlierProgram);
        });
      } catch (const c10::DistError& error) {
        deadline_ = whole;
        if (earlier_program) continue;
        refuse(!own.problem.empty() ? own.problem
                                    : text("rank 0 stopped answering at {} while the ranks were gathering "
                                           "({}).\nLook at its output.",
                                           place_, error.what_without_backtrace()));
      }
    }
  }

  int start_hub(const Admission& admission) {
    settings_.token = admission.session;
    try {
      hub_ = std::make_unique<Hub>(settings_, admission.one_machine);
    } catch (const std::system_error& error) {
      refuse(text("rank 0 cannot listen on port {} ({}).\nSet SHARDLINE_HUB_PORT to a free port.",
                  settings_.hub_port, error.code().message()));
    }
    return hub_->port();
  }

  c10::intrusive_ptr<c10d::Store> open_store() {
    c10d::TCPStoreOptions options;
    options.port = static_cast<std::uint16_t>(launch_.port);
    options.waitWorkers = false;
    options.timeout =
        std::chrono::milliseconds(static_cast<std::int64_t>(1e3 * std::clamp(settings_.timeout, 30.0, 1e6)));
    options.isServer = launch_.rank == 0 && !launch_.store_is_hosted;
    if (options.isServer) {
      options.masterListenFd = store_socket().release();
    } else {
      // Unlike the store's own retries, this can be interrupted.
      connect(launch_.address, launch_.port,
              "Check that it has started, and that MASTER_ADDR and MASTER_PORT are the same on all ranks and "
              "reachable from this host.");
    }
    const SigpipeBlock block;
    return c10::make_intrusive<c10d::TCPStore>(options.isServer ? "127.0.0.1" : launch_.address, options);
  }

  [[nodiscard]] Descriptor store_socket() const {
    if (const auto inherited = process_variable(kStoreSocketVariable)) {
      ::unsetenv(kStoreSocketVariable);
      return Descriptor(std::stoi(*inherited));
    }
    try {
      return listen_on(launch_.port, launch_.address == "127.0.0.1");
    } catch (const std::system_error& error) {
      refuse(text("rank 0 cannot listen on port {} ({}).\nSet MASTER_PORT to a free port on all ranks.",
                  launch_.port, error.code().message()));
    }
  }

  Descriptor connect(const std::string& host, int port, std::string_view fix) {
    std::string why;
    Descriptor socket;
    if (!deadline_.wait([&] { return static_cast<bool>(socket = try_connect(host, port, why)); })) {
      refuse(text("rank 0 did not answer at {}:{} within {} s ({}).\n{}", host, port, settings_.timeout, why,
                  fix));
    }
    return socket;
  }

  const Launch& launch_;
  const JoinOptions& options_;
  JobSettings settings_;
  Deadline deadline_;
  std::string place_;
  c10::intrusive_ptr<c10d::Store> store_;
  std::unique_ptr<Hub> hub_;
};

}  // namespace

std::shared_ptr<Job> rendezvous(const Launch& launch, const JoinOptions& options,
                                const JobSettings& settings) {
  auto job = std::make_shared<Job>();
  if (launch.size > 1) {
    Rendezvous(launch, options, settings).run(*job);
  } else {
    job->network.store = c10::make_intrusive<c10d::HashStore>();
    job->members = {this_member(launch)};
    job->members.front().local_rank = launch.local_rank.value_or(0);
  }
  return job;
}

}  // namespace shardline

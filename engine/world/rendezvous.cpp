#include <fcntl.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>

#include "engine/host/hub.h"
#include "engine/util/clock.h"
#include "engine/util/environment.h"
#include "engine/util/text.h"
#include "engine/world/join.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

using namespace std::chrono_literals;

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

/// What rank 0 publishes once all have arrived, or once it has given up.
struct Roster {
  std::string problem;
  std::vector<Member> members;
  int hub_port = 0;
  std::string token;

  static void fields(auto& self, auto& visit) {
    visit(self.problem, self.members, self.hub_port, self.token);
  }
};

class Rendezvous {
 public:
  Rendezvous(const Launch& launch, const JoinOptions& options, double timeout)
      : launch_(launch),
        interrupt_(options.interrupt),
        timeout_(timeout),
        deadline_(seconds_now() + timeout),
        place_(options.store ? "torch.distributed's store" : text("{}:{}", launch.address, launch.port)) {}

  [[noreturn]] void refuse(std::string_view problem) const {
    throw RankError(
        text("RankError on rank {}: {}\nThis rank read {}.", launch_.rank, problem, launch_.sources));
  }

  c10::intrusive_ptr<c10d::Store> open_store() {
    c10d::TCPStoreOptions options;
    options.port = static_cast<std::uint16_t>(launch_.port);
    options.waitWorkers = false;
    options.timeout =
        std::chrono::milliseconds(static_cast<std::int64_t>(1e3 * std::clamp(timeout_, 30.0, 1e6)));
    options.isServer = launch_.rank == 0 && !launch_.store_is_hosted;
    if (options.isServer) {
      options.masterListenFd = store_socket().release();
    } else {
      connect(launch_.address, launch_.port);  // unlike the store's own retries, this can be interrupted
    }
    return c10::make_intrusive<c10d::TCPStore>(options.isServer ? "127.0.0.1" : launch_.address, options);
  }

  Descriptor connect(const std::string& host, int port) {
    std::string why;
    Descriptor socket;
    if (!wait([&] { return static_cast<bool>(socket = try_connect(host, port, why)); }, 0)) {
      refuse(
          text("rank 0 did not answer at {}:{} within {} s ({}).\nCheck that it has started, and "
               "that MASTER_ADDR and MASTER_PORT are the same on all ranks and reachable from this host.",
               host, port, timeout_, why));
    }
    return socket;
  }

  void sign_in(c10d::Store& store) const {
    if (store.add(text("count/{}", launch_.rank), 1) > 1) {
      refuse(
          text("another process has already joined at {} as rank {}.\nGive each process its own "
               "rank, and each job its own MASTER_PORT.",
               place_, launch_.rank));
    }
    store.set(text("member/{}", launch_.rank), to_wire(launch_.size, this_member(launch_)));
  }

  Roster gather_roster(c10d::Store& store) {
    Roster roster;
    const auto arrived = [&](int rank) { return store.check({text("member/{}", rank)}); };
    for (int rank = 0; rank < launch_.size && roster.problem.empty(); ++rank) {
      if (!wait([&] { return arrived(rank); }, 0)) {
        std::vector<int> missing;
        for (int r = rank; r < launch_.size; ++r) {
          if (r == rank || !arrived(r)) missing.push_back(r);
        }
        roster.problem = text(
            "{} of {} did not arrive at {} within {} s.\nLook at the missing ranks' "
            "output, and check that they can reach that address.",
            ranks_text(missing), launch_.size, place_, timeout_);
        break;
      }
      const std::string bytes = store.get_to_str(text("member/{}", rank));
      Unpacker read(bytes);
      if (const int size = read.next<int>(); size != launch_.size) {
        roster.problem = text("rank {} counts {} ranks, but rank 0 counts {}.", rank, size, launch_.size);
      }
      roster.members.push_back(read.next<Member>());
    }
    return roster;
  }

  Roster await_roster(c10d::Store& store) {
    // Rank 0 may have started later than this rank, and only it can say who is missing.
    if (!wait([&] { return store.check({"roster"}); }, std::min(timeout_, 5.0))) {
      std::vector<int> missing;
      for (int rank = 0; rank < launch_.size; ++rank) {
        if (!store.check({text("member/{}", rank)})) missing.push_back(rank);
      }
      refuse(text("{} did not arrive at {} within {} s.",
                  ranks_text(missing.empty() ? std::vector{0} : missing), place_, timeout_));
    }
    return from_wire<Roster>(store.get_to_str("roster"));
  }

  [[nodiscard]] const std::string& place() const { return place_; }

 private:
  bool wait(const std::function<bool()>& done, double grace) {
    for (auto pause = 1ms; !done(); pause = std::min(2 * pause, 100ms)) {
      if (seconds_now() > deadline_ + grace) return false;
      if (interrupt_) interrupt_();
      std::this_thread::sleep_for(pause);
    }
    return true;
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

  const Launch& launch_;
  std::function<void()> interrupt_;
  double timeout_;
  double deadline_;
  std::string place_;
};

void count_local_ranks(std::vector<Member>& members) {
  std::map<std::string, int> seen;
  for (Member& member : members) {
    const int counted = seen[member.machine]++;
    if (member.local_rank >= 0) continue;
    member.local_rank = counted;
    member.sources += ", local rank counted";
  }
}

/// The address that leads to rank 0 is one that the others can reach, whatever the host's name
/// resolves to. Rank 0's own host learns its address from a rank elsewhere.
void choose_address(Job& job, const std::string& own, const std::string& hub, double timeout) {
  const auto hubs = job.team.all_gather({"start-up", timeout}, hub);
  const auto is_remote = [&](int rank) { return job.members[rank].machine != job.members[0].machine; };
  job.network.address = own;
  for (int rank = 0; rank < job.team.size() && !is_remote(job.team.rank()); ++rank) {
    if (is_remote(rank)) job.network.address = hubs[rank];
  }
}

void meet(Job& job, Rendezvous& place, const Launch& launch, const JoinOptions& options, double timeout) {
  job.network.store = c10::make_intrusive<c10d::PrefixStore>(
      "shardline/" + launch.attempt, options.store ? options.store : place.open_store());
  place.sign_in(*job.network.store);
  Roster roster =
      launch.rank == 0 ? place.gather_roster(*job.network.store) : place.await_roster(*job.network.store);
  const auto with_rank_zero = [&](const Member& member) {
    return member.machine == roster.members[0].machine;
  };
  job.network.one_machine = std::ranges::all_of(roster.members, with_rank_zero);
  std::unique_ptr<Hub> hub;
  if (launch.rank == 0) {
    if (roster.problem.empty()) {
      roster.token = random_token();
      hub = std::make_unique<Hub>(launch.size, job.network.one_machine, roster.token);
      roster.hub_port = hub->port();
    }
    job.network.store->set("roster", to_wire(roster));
    if (!roster.problem.empty()) std::this_thread::sleep_for(500ms);  // the store ends with this rank
  }
  if (!roster.problem.empty()) place.refuse(roster.problem);
  const std::string host = with_rank_zero(roster.members[launch.rank]) ? "127.0.0.1"
                           : launch.address.empty()                    ? roster.members[0].host
                                                                       : launch.address;
  job.members = std::move(roster.members);
  auto link = std::make_unique<Link>(place.connect(host, roster.hub_port));
  const std::string own_address = link->local_address();
  const std::string hub_address = link->peer_address();
  job.team = Team(std::make_shared<Watchdog>(launch.rank, launch.size, timeout, std::move(link), roster.token,
                                             std::move(hub)),
                  launch.rank, launch.size);
  job.team.watchdog().interrupt = options.interrupt;
  choose_address(job, own_address, hub_address, timeout);
}

}  // namespace

std::shared_ptr<Job> rendezvous(const Launch& launch, const JoinOptions& options, double timeout) {
  auto job = std::make_shared<Job>();
  if (launch.size == 1) {
    job->network.store = c10::make_intrusive<c10d::HashStore>();
    job->members = {this_member(launch)};
  } else {
    Rendezvous place(launch, options, timeout);
    try {
      meet(*job, place, launch, options, timeout);
    } catch (const c10::DistError& error) {
      place.refuse(
          text("rank 0 stopped answering at {} while the ranks were gathering ({}).\nLook at its output.",
               place.place(), error.what_without_backtrace()));
    }
  }
  count_local_ranks(job->members);
  return job;
}

}  // namespace shardline

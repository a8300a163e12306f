#include "engine/world/launcher.h"

#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <stdexcept>
#include <vector>

#include "engine/util/text.h"

namespace shardline {
namespace {

constexpr std::int64_t kMostRanks = 1 << 20;
constexpr std::uintmax_t kLargestNodeFile = 16 << 20;
/// SLURM numbers its batch, interactive and external steps from here up. Some versions print them signed.
constexpr std::int64_t kSlurmSpecialSteps = 0xfffffff0;

struct Number {
  std::int64_t value;
  std::string quote;  ///< NAME=value
};

/// What one launcher says.
struct Claim {
  std::string launcher;
  Number rank;
  Number size;
  std::optional<Number> local_rank;
  std::optional<Number> local_size;
};

class Reader {
 public:
  explicit Reader(const Environment& environment) : environment_(environment) {}

  /// The first of `names` that is set.
  [[nodiscard]] std::optional<Number> number(std::initializer_list<const char*> names) const {
    for (const char* name : names) {
      const auto raw = environment_(name);
      if (!raw) continue;
      const std::string digits = split_at(*raw, '\0').front();
      Number number{0, text("{}={}", name, digits)};
      const char* end = digits.data() + digits.size();
      const auto [stop, error] = std::from_chars(digits.data(), end, number.value);
      if (error != std::errc() || stop != end || number.value < 0) {
        throw std::invalid_argument(text("{} is not a whole number from 0 up", number.quote));
      }
      return number;
    }
    return std::nullopt;
  }

  /// The distinct hosts in PBS_NODEFILE, in order.
  [[nodiscard]] std::vector<std::string> pbs_hosts() const {
    const auto path = environment_("PBS_NODEFILE");
    if (!path) return {};
    std::error_code error;
    const std::uintmax_t size = std::filesystem::file_size(*path, error);
    if (error || size > kLargestNodeFile) {
      throw std::invalid_argument(
          text("PBS_NODEFILE={} cannot be read: {}. Set MASTER_ADDR and WORLD_SIZE instead", *path,
               error ? error.message() : "it is over 16 MiB"));
    }
    std::ifstream file(*path);
    std::set<std::string> seen;
    std::vector<std::string> hosts;
    for (std::string host; file >> host;) {
      if (host.starts_with("\xEF\xBB\xBF")) host.erase(0, 3);
      if (!host.empty() && seen.insert(host).second) hosts.push_back(host);
    }
    return hosts;
  }

  /// Innermost first: mpiexec runs inside a SLURM job, and srun's PMI plugin also sets PMI_RANK.
  [[nodiscard]] std::optional<Claim> cluster_claim() const {
    if (const auto rank = number({"OMPI_COMM_WORLD_RANK"})) {
      return claim("Open MPI", *rank, "OMPI_COMM_WORLD_SIZE", {"OMPI_COMM_WORLD_LOCAL_RANK"},
                   {"OMPI_COMM_WORLD_LOCAL_SIZE"});
    }
    if (const auto rank = number({"MV2_COMM_WORLD_RANK"})) {
      return claim("MVAPICH", *rank, "MV2_COMM_WORLD_SIZE", {"MV2_COMM_WORLD_LOCAL_RANK"},
                   {"MV2_COMM_WORLD_LOCAL_SIZE"});
    }
    if (const auto rank = number({"FLUX_TASK_RANK"})) {
      Claim flux = claim("Flux", *rank, "FLUX_JOB_SIZE", {"FLUX_TASK_LOCAL_ID"}, {});
      if (environment_("FLUX_JOB_NNODES") == "1") flux.local_size = flux.size;
      return flux;
    }
    if (const auto rank = number({"JSM_NAMESPACE_RANK"})) {
      return claim("jsrun", *rank, "JSM_NAMESPACE_SIZE", {"JSM_NAMESPACE_LOCAL_RANK"},
                   {"JSM_NAMESPACE_LOCAL_SIZE"});
    }
    auto slurm = slurm_claim();
    if (const auto rank = number({"PALS_RANKID"}); rank && !slurm) return pals_claim(*rank);
    if (const auto rank = number({"PMI_RANK"})) {
      Claim mpich = claim("MPICH", *rank, "PMI_SIZE", {"MPI_LOCALRANKID", "PMI_LOCAL_RANK"},
                          {"MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"});
      if (!slurm || slurm->size.value != mpich.size.value) return mpich;
    } else if (const auto id = number({"PMI_ID"})) {
      // Inside SLURM, mpiexec starts one helper on each host with srun, and its ranks inherit that step.
      if (!slurm || environment_("MPI_LOCALRANKID")) return mpich_port_claim(*id);
    }
    return slurm;
  }

  [[nodiscard]] Claim claim(const std::string& launcher, const Number& rank, const char* size_name,
                            std::initializer_list<const char*> local_rank,
                            std::initializer_list<const char*> local_size) const {
    const auto size = number({size_name});
    if (!size) {
      throw std::invalid_argument(
          text("{} is set, but {} is not. Set both or neither", rank.quote, size_name));
    }
    return {launcher, rank, *size, number(local_rank), number(local_size)};
  }

 private:
  /// A batch script also has SLURM_PROCID=0 and SLURM_NTASKS, but only srun makes a step.
  [[nodiscard]] std::optional<Claim> slurm_claim() const {
    const auto rank = number({"SLURM_PROCID"});
    if (!rank) return std::nullopt;
    if (in_slurm_shell(*rank)) return std::nullopt;
    for (const char* name : {"SLURM_STEP_ID", "SLURM_STEPID"}) {
      if (environment_(name).value_or("").starts_with('-')) return std::nullopt;
    }
    const auto step = number({"SLURM_STEP_ID", "SLURM_STEPID"});
    const bool counted = environment_("SLURM_STEP_NUM_TASKS").has_value();
    if (step ? step->value >= kSlurmSpecialSteps : rank->value == 0 && !counted) return std::nullopt;
    return claim("SLURM", *rank, counted ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS", {"SLURM_LOCALID"}, {});
  }

  /// Whether this process was started from the shell of `srun --pty bash`, whose other tasks have ended.
  /// SLURM_PTY_PORT alone does not show that: a program can be the task itself, and an srun that is typed
  /// into the shell passes the variable on to tasks that have no terminal.
  [[nodiscard]] bool in_slurm_shell(const Number& rank) const {
    if (rank.value != 0 || !environment_("SLURM_PTY_PORT")) return false;
    const auto task = number({"SLURM_TASK_PID"});
    if (!task) return true;
    std::error_code ignored;
    const std::string input = std::filesystem::read_symlink(text("/proc/{}/fd/0", task->value), ignored);
    return task->value != ::getpid() && input.starts_with("/dev/pts/");
  }

  /// With `mpiexec -pmi-port`, MPICH tells the rank in PMI_ID, and the size only to MPI's own library.
  [[nodiscard]] Claim mpich_port_claim(const Number& rank) const {
    const auto size = number({"PMI_SIZE", "WORLD_SIZE"});
    if (!size) {
      throw std::invalid_argument(
          text("{} gives this process's rank, but nothing gives the number of ranks. Set WORLD_SIZE, or run "
               "mpiexec without -pmi-port",
               rank.quote));
    }
    return {"MPICH", rank, *size, number({"MPI_LOCALRANKID"}), number({"MPI_LOCALNRANKS"})};
  }

  /// PALS does not always say how many ranks there are.
  [[nodiscard]] Claim pals_claim(const Number& rank) const {
    const auto local_size = number({"PALS_LOCAL_SIZE"});
    auto size = number({"PMI_SIZE", "WORLD_SIZE"});
    if (!size) {
      const auto hosts = static_cast<std::int64_t>(pbs_hosts().size());
      if (!local_size || hosts == 0) {
        throw std::invalid_argument(text(
            "{} is set, but not PALS_LOCAL_SIZE with PBS_NODEFILE. Set WORLD_SIZE to the number of ranks",
            rank.quote));
      }
      size = {std::min(local_size->value, kMostRanks + 1) * hosts,
              text("{} on {} hosts of PBS_NODEFILE", local_size->quote, hosts)};
    }
    return {"PALS", rank, *size, number({"PALS_LOCAL_RANKID"}), local_size};
  }

  const Environment& environment_;
};

[[noreturn]] void contradiction(const Number& one, const Number& other, std::string_view fix) {
  throw std::invalid_argument(text("{} contradicts {}. {}", one.quote, other.quote, fix));
}

/// LSF's blaunch and launchers that speak only PMIx number their tasks, and do not say how many there are.
void require_not_one_of_many(const Reader& read) {
  for (const auto& [name, first] : {std::pair("LSF_PM_TASKID", 1), {"PMIX_RANK", 0}}) {
    const auto task = read.number({name});
    if (!task || task->value <= first) continue;
    throw std::invalid_argument(text(
        "{} shows that this is one of several tasks, but nothing gives their number, so each would train "
        "alone. Set RANK, WORLD_SIZE and MASTER_ADDR for each task, or start torchrun in each",
        task->quote));
  }
}

std::optional<Claim> innermost_claim(const Reader& read, bool under_torchrun) {
  const auto rank = read.number({"RANK"});
  auto outer = under_torchrun && rank ? std::nullopt : read.cluster_claim();
  constexpr std::string_view kFix = "Unset RANK and WORLD_SIZE, or set them for each task";
  if (!rank) {
    const auto size = read.number({"WORLD_SIZE"});
    if (size && outer && size->value != outer->size.value) contradiction(*size, outer->size, kFix);
    if (size && !outer && size->value > 1) {
      throw std::invalid_argument(text("{} is set, but RANK is not. Set both or neither", size->quote));
    }
    if (!outer) require_not_one_of_many(read);
    return outer;
  }
  Claim inner = read.claim(under_torchrun ? "torchrun" : "variables", *rank, "WORLD_SIZE", {"LOCAL_RANK"},
                           {"LOCAL_WORLD_SIZE"});
  // An inner launcher multiplies the tasks. Anything else was exported once for all of them.
  if (outer && inner.size.value < outer->size.value) contradiction(inner.size, outer->size, kFix);
  if (outer && inner.size.value == outer->size.value && rank->value != outer->rank.value) {
    contradiction(*rank, outer->rank, kFix);
  }
  return inner;
}

void find_address(const Environment& environment, const Reader& read, const Claim& claim, Launch& launch) {
  std::string source = "MASTER_ADDR";
  if (const auto address = environment(source)) {
    launch.address = *address;
  } else if (claim.local_size && claim.local_size->value == claim.size.value) {
    source = "one host";
  } else if (const auto step = environment(source = "SLURM_STEP_NODELIST");
             step && claim.launcher == "SLURM") {
    launch.address = first_host(*step);
  } else if (const auto job = environment(source = "SLURM_JOB_NODELIST")) {
    launch.address = first_host(*job);
  } else if (const auto nodes = environment(source = "SLURM_NODELIST")) {
    launch.address = first_host(*nodes);
  } else if (const auto hosts = read.pbs_hosts(); !hosts.empty()) {
    source = "PBS_NODEFILE";
    launch.address = hosts.front();
  } else {
    throw std::invalid_argument(
        text("{} started {} ranks, but rank 0's host is unknown. Set MASTER_ADDR to it on every rank",
             claim.launcher == "variables" ? "Something" : claim.launcher, claim.size.value));
  }
  launch.sources += ", address from " + source;
}

void find_port(const Environment& environment, const Reader& read, Launch& launch) {
  if (const auto port = read.number({"MASTER_PORT"})) {
    if (port->value < 1 || port->value > 65535) {
      throw std::invalid_argument(text("{} is not a port from 1 to 65535", port->quote));
    }
    launch.port = static_cast<int>(port->value);
    launch.sources += ", " + port->quote;
    return;
  }
  // Jobs that share a host must not share a port. The range lies below the ephemeral ports.
  std::vector<const char*> names;
  if (launch.launcher == "SLURM") {
    names = {"SLURM_JOB_ID", "SLURM_STEP_ID"};
  } else {
    names = {"SLURM_JOB_ID", "PBS_JOBID", "PALS_APID", "PMIX_NAMESPACE", "LSB_JOBID", "FLUX_JOB_ID"};
  }
  std::uint32_t hash = 0;
  for (const char* name : names) {
    for (const unsigned char c : environment(name).value_or("")) hash = hash * 31 + c;
  }
  launch.port = hash == 0 ? 29500 : static_cast<int>(20000 + hash % 9000);
  launch.sources += hash == 0 ? ", default port" : ", port from the job's id";
}

}  // namespace

std::string first_host(const std::string& node_list) {
  std::string host;
  for (std::size_t at = 0; at < node_list.size() && node_list[at] != ','; ++at) {
    if (node_list[at] != '[') {
      host += node_list[at];
      continue;
    }
    const std::size_t close = node_list.find(']', at);
    if (close == std::string::npos) {
      throw std::invalid_argument(text("the node list '{}' lacks a ']'. Set MASTER_ADDR", node_list));
    }
    host += node_list.substr(at + 1, node_list.find_first_of(",-]", at) - at - 1);
    at = close;
  }
  return host;
}

Launch read_launch(const Environment& environment) {
  const Reader read(environment);
  const auto claim = innermost_claim(read, environment("TORCHELASTIC_RUN_ID").has_value());
  Launch launch;
  if (!claim) {
    launch.sources = "no launcher's variables";
    return launch;
  }
  if (claim->size.value > kMostRanks) {
    throw std::invalid_argument(text("{} is over the limit of {} ranks", claim->size.quote, kMostRanks));
  }
  constexpr std::string_view kFix = "Ranks count from 0 and stay below the size";
  if (claim->rank.value >= claim->size.value) contradiction(claim->rank, claim->size, kFix);
  launch.launcher = claim->launcher;
  launch.rank = static_cast<int>(claim->rank.value);
  launch.size = static_cast<int>(claim->size.value);
  launch.sources = claim->rank.quote + ", " + claim->size.quote;
  if (claim->local_rank) {
    const Number& limit = claim->local_size.value_or(claim->size);
    if (claim->local_rank->value >= std::min(limit.value, kMostRanks)) {
      contradiction(*claim->local_rank, limit, kFix);
    }
    launch.local_rank = static_cast<int>(claim->local_rank->value);
    launch.sources += ", " + claim->local_rank->quote;
  }
  if (launch.size > 1) {
    find_address(environment, read, *claim, launch);
    find_port(environment, read, launch);
    launch.store_is_hosted = environment("TORCHELASTIC_USE_AGENT_STORE") == "True";
  }
  return launch;
}

std::string launch_advice(const Environment& environment) {
  std::vector<std::string> lines;
  // An agent that shares its store publishes the address in its first round only.
  if (environment("TORCHELASTIC_USE_AGENT_STORE") == "True" &&
      environment("TORCHELASTIC_MAX_RESTARTS").value_or("0") != "0" &&
      environment("GROUP_WORLD_SIZE").value_or("1") != "1") {
    lines.emplace_back(
        "With --rdzv-backend=c10d, torchrun cannot restart once a node has been replaced, unless "
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 is set on all nodes.");
  }
  if (read_launch(environment).launcher == "SLURM" &&
      environment("SLURM_CPUS_PER_TASK").value_or("1") == "1" && !environment("SLURM_CPUS_PER_GPU")) {
    lines.emplace_back(
        "SLURM may bind each rank to one core, which its loader, its backward and NCCL then share. Ask for "
        "several --cpus-per-task.");
  }
  return joined(lines, "\n");
}

}  // namespace shardline

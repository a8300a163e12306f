// Runs a command, and its children, on stand-in cards. See docs/testing.md.
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <iostream>

#include "engine/cli/flags.h"
#include "engine/util/environment.h"
#include "engine/util/text.h"
#include "tests/cards/machine.h"

namespace {

using cards::kHost;
using shardline::text;
using Words = std::vector<std::string>;

struct Request {
  std::int64_t cards = 2;
  std::string memory = "24GB";
  bool unlinked = false;
  bool no_numa = false;
  bool report = false;
  Words command{};
};

std::optional<Request> parse(const Words& words) {
  Request request;
  auto command = words.begin();
  while (command != words.end() && command->starts_with('-') && *command != "--")
    command += (*command == "--cards" || *command == "--memory") && command + 1 != words.end() ? 2 : 1;
  request.command.assign(command + (command != words.end() && *command == "--" ? 1 : 0), words.end());
  shardline::Flags flags("with-cards",
                         "Runs the command after the options, and its children, on stand-in cards.");
  flags.add("--cards", request.cards, 1, cards::kMostCards, "how many")
      .add("--memory", request.memory, "of each card")
      .add("--no-peer-access", request.unlinked, "the cards cannot address each other's memory")
      .add("--no-numa", request.no_numa, "the driver cannot allocate host memory, as in most containers")
      .add("--report", request.report, "print peak memory, the bytes on each link, and counts of calls");
  if (!flags.parse({words.begin(), command})) return std::nullopt;
  if (request.command.empty()) throw std::invalid_argument("the command is missing; see with-cards --help");
  return request;
}

void put_first(const char* variable, const std::string& entry) {
  const auto before = shardline::process_variable(variable);
  ::setenv(variable, (before ? entry + ":" + *before : entry).c_str(), 1);
}

[[noreturn]] void become(Words command, const std::filesystem::path& folder) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::setenv(cards::kVariable, folder.c_str(), 1);
  // Through the machine's folder, since the loader splits its lists at any space in the build's path.
  const std::filesystem::path driver = std::filesystem::canonical("/proc/self/exe").parent_path() / DRIVER;
  for (const char* name : {"libcuda.so.1", "libnvidia-ml.so.1"})
    std::filesystem::create_symlink(driver, folder / name);
  put_first("LD_PRELOAD", folder / "libcuda.so.1");
  put_first("LD_LIBRARY_PATH", folder);
  // No compiled kernel can run. Transformers would download some, and Triton can interpret its own.
  ::setenv("USE_HUB_KERNELS", "NO", 0);
  ::setenv("TRITON_INTERPRET", "1", 0);
  // Libraries ask for CUDA as they are imported. Unless NVML answers, no rank that is forked later could use
  // it.
  ::setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1", 0);
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  ::execvp(arguments.front(), arguments.data());
  std::cerr << text("with-cards: cannot run {}: {}\n", shardline::printable(command.front()),
                    std::strerror(errno));
  ::_exit(127);
}

/// Returns the command's wait status. Signals that a process sends are passed on. The terminal's reach the
/// command by themselves.
int run(const Words& command, const std::filesystem::path& folder) {
  sigset_t passed;
  sigset_t before;
  ::sigemptyset(&passed);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2})
    ::sigaddset(&passed, signal);
  ::sigprocmask(SIG_BLOCK, &passed, &before);
  const pid_t child = ::fork();
  if (child == 0) {
    ::sigprocmask(SIG_SETMASK, &before, nullptr);
    become(command, folder);
  }
  if (child < 0) throw std::system_error(errno, std::generic_category(), "fork");
  int status = 0;
  for (siginfo_t signal{}; ::waitpid(child, &status, WNOHANG) == 0;) {
    if (::sigwaitinfo(&passed, &signal) > 0 && signal.si_signo != SIGCHLD && signal.si_code != SI_KERNEL)
      ::kill(child, signal.si_signo);
  }
  return status;
}

std::string report(const cards::Machine& machine) {
  const cards::Counts& counts = machine.counts;
  const auto name = [](int place) { return place == kHost ? "host" : text("card {}", place); };
  const auto size = [](const cards::Counter& bytes) {
    return shardline::bytes_text(static_cast<double>(bytes));
  };
  std::vector<int> places;
  for (int card = 0; card < machine.cards; ++card) places.push_back(card);
  places.push_back(kHost);
  std::vector<Words> rows{{"stand-in", "peak"}};
  for (const int from : places) {
    rows.front().push_back("to " + name(from));
    rows.push_back({name(from), size(counts.peak.at(from)) + (from == kHost ? " pinned" : "")});
    for (const int to : places) rows.back().push_back(from == to ? "-" : size(counts.moved.at(from).at(to)));
  }
  return shardline::table_text(rows) + text(
                                           "{} kernels, {} copies, {} collectives, {} calls on events, {} "
                                           "allocations, {} waits of the host\n",
                                           counts.kernels.load(), counts.copies.load(),
                                           counts.collectives.load(), counts.event_calls.load(),
                                           counts.allocations.load(), counts.host_waits.load());
}

}  // namespace

int main(int count, char** words) {
  try {
    const std::optional<Request> request = parse({words + 1, words + count});
    if (!request) return 0;
    const std::int64_t memory = shardline::parse_bytes("--memory", request->memory);
    std::string folder = "/tmp/with-cards-XXXXXX";  // short, since it holds sockets
    if (::mkdtemp(folder.data()) == nullptr) throw std::system_error(errno, std::generic_category(), folder);
    cards::Machine& machine = cards::Machine::create(folder);
    machine.cards = static_cast<int>(request->cards);
    machine.memory = memory;
    machine.peer_access = !request->unlinked;
    machine.host_allocations = !request->no_numa;
    const int status = run(request->command, folder);
    if (request->report) std::cerr << report(machine);
    std::filesystem::remove_all(folder);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  } catch (const std::exception& error) {
    std::cerr << "with-cards: " << error.what() << "\n";
    return 2;
  }
}

#include "tests/cards/machine.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <map>
#include <span>

#include "engine/util/descriptor.h"
#include "engine/util/environment.h"

namespace cards {
namespace {

/// A new file holds zeros, which is where every counter starts.
Machine* map_machine(const std::filesystem::path& folder, int flags) {
  const shardline::Descriptor file(::open((folder / "machine").c_str(), O_RDWR | O_CLOEXEC | flags, 0600));
  if (!file || ::ftruncate(file.get(), sizeof(Machine)) != 0) return nullptr;
  void* memory = ::mmap(nullptr, sizeof(Machine), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  return memory != MAP_FAILED ? static_cast<Machine*>(memory) : nullptr;
}

}  // namespace

class Machine::Locked {
 public:
  explicit Locked(Machine& machine) : mutex_(machine.mutex_) {
    if (::pthread_mutex_lock(&mutex_) == EOWNERDEAD) ::pthread_mutex_consistent(&mutex_);
  }
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked() { ::pthread_mutex_unlock(&mutex_); }

 private:
  pthread_mutex_t& mutex_;
};

Machine& Machine::create(const std::filesystem::path& folder) {
  Machine* machine = map_machine(folder, O_CREAT);
  if (machine == nullptr) throw std::system_error(errno, std::generic_category(), folder);
  pthread_mutexattr_t kind;
  ::pthread_mutexattr_init(&kind);
  ::pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
  ::pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);  // tests kill ranks
  ::pthread_mutex_init(&machine->mutex_, &kind);
  machine->serial = std::uint64_t{1} << 48;  // above every inode
  return *machine;
}

Machine* Machine::current() {
  static Machine* const machine = [] {
    const auto folder = shardline::process_variable(kVariable);
    return folder ? map_machine(*folder, 0) : nullptr;
  }();
  return machine;
}

void Machine::forget_the_ended() {
  std::map<pid_t, bool> lives;
  const auto has_ended = [&](const Holding& holding) {
    struct stat file{};
    const auto finds = [&](const std::string& entry) {
      return ::stat(("/proc/" + std::to_string(holding.process) + entry).c_str(), &file) == 0;
    };
    if (holding.descriptor >= 0)
      return !finds("/fd/" + std::to_string(holding.descriptor)) || file.st_ino != holding.allocation;
    const auto [known, fresh] = lives.try_emplace(holding.process);
    if (fresh) known->second = finds("/exe");  // a zombie has none
    return !known->second;
  };
  held_ -= std::ranges::remove_if(std::span(holdings_.data(), held_), has_ended).size();
}

std::int64_t Machine::total(int card) const {
  std::map<std::uint64_t, std::int64_t> allocations;
  for (const Holding& holding : std::span(holdings_.data(), held_)) {
    if (holding.card == card) allocations[holding.allocation] = holding.bytes;
  }
  std::int64_t bytes = 0;
  for (const auto& [allocation, size] : allocations) bytes += size;
  return bytes;
}

bool Machine::hold(Holding holding) {
  const Locked locked(*this);
  const std::span all(holdings_.data(), held_);
  if (std::ranges::find(all, holding.allocation, &Holding::allocation) == all.end()) {
    forget_the_ended();
    const std::int64_t after = total(holding.card) + holding.bytes;
    if (holding.card != kHost && after > memory) return false;
    counts.peak.at(holding.card) = std::max(counts.peak.at(holding.card).load(), after);
  }
  holding.process = ::getpid();
  holdings_.at(held_++) = holding;
  return true;
}

void Machine::release(std::uint64_t allocation) {
  const Locked locked(*this);
  const std::span all(holdings_.data(), held_);
  const auto own = std::ranges::find_if(all, [&, process = ::getpid()](const Holding& holding) {
    return holding.allocation == allocation && holding.process == process && holding.descriptor < 0;
  });
  if (own != all.end()) *own = all[--held_];
}

std::int64_t Machine::used(int card) {
  const Locked locked(*this);
  forget_the_ended();
  return total(card);
}

}  // namespace cards

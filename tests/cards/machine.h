// The stand-in cards of one with-cards command, which all of its processes share through a mapped file.
#pragma once

#include <pthread.h>
#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <filesystem>

namespace cards {

/// Names the folder of the machine that a process runs on.
constexpr const char* kVariable = "SHARDLINE_STAND_IN_CARDS";

constexpr int kMostCards = 16;
/// Host memory, wherever a card's number may stand.
constexpr int kHost = kMostCards;

using Counter = std::atomic<std::int64_t>;

struct Counts {
  std::array<std::array<Counter, kHost + 1>, kHost + 1> moved;  ///< Bytes, by where from and where to.
  std::array<Counter, kHost + 1> peak;                          ///< For the host, of pinned memory.
  Counter kernels;
  Counter copies;
  Counter mixed_copies;  ///< Of a range that lies on several cards.
  Counter host_waits;
  Counter event_calls;  ///< That make, record, query or wait for an event on a stream.
  Counter allocations;  ///< From the driver, of a card's memory or of pinned memory.
  Counter collectives;
  Counter unsafe_aborts;       ///< Of a communicator that another thread was inside.
  Counter connections;         ///< NCCL makes them, and allocates, at a collective's first use.
  Counter launch_threads;      ///< A non-blocking communicator starts one for each launch.
  Counter unordered_launches;  ///< NCCL had not found NCCL_LAUNCH_ORDER_IMPLICIT when it looked.
};

/// Memory that a process keeps alive. Several processes may hold the same allocation, which counts once.
struct Holding {
  std::uint64_t allocation;
  int card;
  std::int64_t bytes;
  int descriptor =
      -1;  ///< If given, the holding ends when this file, whose inode is `allocation`, is closed.
  pid_t process = 0;
};

class Machine {
 public:
  static Machine& create(const std::filesystem::path& folder);
  /// That of this process, or null outside with-cards.
  static Machine* current();

  /// False, and nothing is held, if a new allocation does not fit on its card.
  [[nodiscard]] bool hold(Holding holding);
  void release(std::uint64_t allocation);
  /// The bytes that living processes hold.
  [[nodiscard]] std::int64_t used(int card);

  int cards = 0;
  std::int64_t memory = 0;  ///< Of each card.
  bool peer_access = true;
  bool host_allocations = true;  ///< Whether the driver can allocate on a NUMA node of the host.
  Counts counts;
  std::atomic<std::uint64_t> serial;  ///< For names that no other process uses.

 private:
  class Locked;
  [[nodiscard]] std::int64_t total(int card) const;
  void forget_the_ended();

  pthread_mutex_t mutex_;
  std::size_t held_;
  std::array<Holding, 1 << 16> holdings_;
};

}  // namespace cards

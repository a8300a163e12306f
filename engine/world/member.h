#pragma once

#include <cstdint>
#include <string>

namespace shardline {

/// What the ranks know of each other.
struct Member {
  std::string host{};
  std::string machine{};  ///< Equal for ranks that share a kernel and a network namespace.
  int local_rank = 0;
  std::string device{};
  std::string uuid{};               ///< Empty on the CPU.
  std::string sources{};            ///< Where its rank and its device came from.
  std::string mask{};               ///< CUDA_VISIBLE_DEVICES.
  std::int64_t shared_memory = -1;  ///< The free bytes of /dev/shm, where a GPU is used.

  static void fields(auto& self, auto& visit) {
    visit(self.host, self.machine, self.local_rank, self.device, self.uuid, self.sources, self.mask,
          self.shared_memory);
  }
};

}  // namespace shardline

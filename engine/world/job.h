#pragma once

#include <c10/core/Device.h>

#include "engine/backend/backend.h"

namespace shardline {

/// What the ranks know of each other.
struct Member {
  std::string host;
  std::string machine;  ///< Equal for ranks that share a kernel and a network namespace.
  int local_rank = 0;
  std::string device;
  std::string uuid;     ///< Empty on the CPU.
  std::string sources;  ///< Where its rank and its device came from.
  std::string mask;     ///< CUDA_VISIBLE_DEVICES.

  static void fields(auto& self, auto& visit) {
    visit(self.host, self.machine, self.local_rank, self.device, self.uuid, self.sources, self.mask);
  }
};

/// The inside of a World, and the one source of truth for the rank's device.
struct Job {
  Team team;  ///< All ranks.
  c10::Device device = c10::kCPU;
  std::vector<Member> members;
  Network network;
  std::shared_ptr<Backend> backend;
  int engines_made = 0;

  /// Runs before the world's own collectives. The engine sets it, to finish a backward that threw:
  /// the other ranks are still waiting for this rank's gradients.
  std::function<void()> before_collective = [] {};

  /// Set by a signal handler of this process, and passed on in the next step's exchange.
  std::atomic<bool> stop_requested = false;
  /// Set by that step, on all ranks alike.
  bool stop_agreed = false;

  /// `network`, for a group of only some ranks.
  [[nodiscard]] Network network_of(const Team& some) const;
};

}  // namespace shardline

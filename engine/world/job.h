#pragma once

#include <c10/core/Device.h>

#include "engine/backend/backend.h"
#include "engine/world/member.h"

namespace shardline {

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

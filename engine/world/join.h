// How a process becomes a rank.
#pragma once

#include "engine/world/job.h"
#include "engine/world/launcher.h"
#include "shardline/world.h"

namespace shardline {

/// What a caller inside the project may add to WorldOptions.
struct JoinOptions {
  WorldOptions world{};
  /// Given together, for a job that has already met through torch.distributed.
  c10::intrusive_ptr<c10d::Store> store{};
  std::optional<Launch> launch{};
  /// Takes the place of CUDA.
  std::shared_ptr<Backend> accelerator{};
  std::function<void()> interrupt{};
};

/// The process's world, which is made on the first call and says goodbye when the process ends.
World join(const JoinOptions& options);

/// The world that this process has joined, if any.
std::optional<World> joined_world();

/// Finds the other ranks, and links this one to the hub. Leaves out the devices and the other members.
std::shared_ptr<Job> rendezvous(const Launch& launch, const JoinOptions& options,
                                const JobSettings& settings);

/// launch() hands rank 0 the store's socket in this variable, so that nobody can take its port.
constexpr const char* kStoreSocketVariable = "SHARDLINE_STORE_SOCKET";

}  // namespace shardline

#pragma once

#include <nccl.h>

#include "engine/world/job.h"
#include "tests/cards/machine.h"
#include "tests/support/loop.h"

/// A test that needs with-cards, and may change the machine while it runs.
class OnStandInCards : public testing::Test {
 protected:
  static cards::Machine& machine() { return *cards::Machine::current(); }

  void SetUp() override {
    if (!testing_gpu() || cards::Machine::current() == nullptr) GTEST_SKIP() << "needs stand-in cards";
    before_.emplace(machine().memory, machine().peer_access, machine().host_allocations);
  }
  void TearDown() override {
    if (before_) std::tie(machine().memory, machine().peer_access, machine().host_allocations) = *before_;
  }

 private:
  std::optional<std::tuple<std::int64_t, bool, bool>> before_;
};

/// A communicator beside the engine's, as torch.distributed has, on the current device.
inline ncclResult_t start_nccl(const shardline::World& world, ncclComm_t& comm) {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  world.job()
      ->team.broadcast({"a test", 60}, std::string(id.internal, sizeof id.internal))
      .copy(id.internal, sizeof id.internal);
  return ncclCommInitRank(&comm, world.size(), id, world.rank());
}

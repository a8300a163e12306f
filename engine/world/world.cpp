#include "shardline/world.h"

#include "engine/plan/options.h"
#include "engine/world/join.h"

namespace shardline {

World World::from_environment(const WorldOptions& options) { return join({.world = options}); }

int World::rank() const { return job_->rank; }
int World::size() const { return job_->size; }
int World::local_rank() const { return job_->members[job_->rank].local_rank; }
c10::Device World::device() const { return job_->device; }

void World::barrier() const {
  job_->together("barrier()", RunOnceOptions().timeout, [] {});
}

bool World::any(bool flag) const {
  return std::ranges::max(job_->watchdog->exchange("any()", flag ? 1 : 0, RunOnceOptions().timeout)) == 1;
}

void World::run_once(const std::function<void()>& work, const RunOnceOptions& options) const {
  validate_timeout(options.timeout);
  // Local rank 0 would not do: where each task sees one GPU, some launchers give it to all.
  const auto& members = job_->members;
  const auto first = std::ranges::find(members, members[rank()].machine, &Member::machine);
  const bool chosen = rank() == (options.per_node ? first - members.begin() : 0);
  job_->together("run_once()", options.timeout, [&] {
    if (chosen) work();
  });
}

void World::fail(const std::string& cause) const { job_->watchdog->fail("failed: " + cause); }

}  // namespace shardline

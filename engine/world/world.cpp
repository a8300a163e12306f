#include "shardline/world.h"

#include "engine/plan/options.h"
#include "engine/world/join.h"

namespace shardline {

World World::from_environment(const WorldOptions& options) { return join({.world = options}); }

int World::rank() const { return job_->team.rank(); }
int World::size() const { return job_->team.size(); }
int World::local_rank() const { return job_->members[rank()].local_rank; }
c10::Device World::device() const { return job_->device; }

void World::barrier() const {
  job_->before_collective();
  job_->team.barrier({"barrier()", RunOnceOptions().timeout});
}

bool World::any(bool flag) const {
  job_->before_collective();
  return job_->team.any({"any()", RunOnceOptions().timeout}, flag);
}

void World::run_once(const std::function<void()>& work, const RunOnceOptions& options) const {
  validate_timeout(options.timeout);
  // Local rank 0 would not do: where each task sees one GPU, some launchers give it to all.
  const auto& members = job_->members;
  const auto first = std::ranges::find(members, members[rank()].machine, &Member::machine);
  const bool chosen = rank() == (options.per_node ? first - members.begin() : 0);
  job_->before_collective();
  job_->team.together({"run_once()", options.timeout}, [&] {
    if (chosen) work();
  });
}

void World::fail(const std::string& cause) const { job_->team.watchdog().fail("failed: " + cause); }

}  // namespace shardline

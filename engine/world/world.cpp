#include "shardline/world.h"

#include "engine/plan/options.h"
#include "engine/world/join.h"

namespace shardline {
namespace {

/// Prepares for one of the world's own collectives.
Call enter(const Job& job, const char* name, std::optional<double> timeout) {
  if (timeout) validate_timeout(*timeout);
  if (job.team.size() > 1) job.team.watchdog().check_caller(name);
  job.before_collective();
  return {name, timeout.value_or(job.team.watchdog().timeout())};
}

}  // namespace

Network Job::network_of(const Team& some) const {
  Network part = network;
  part.one_machine = true;
  for (int rank = 1; rank < some.size(); ++rank) {
    if (members[some.job_rank(rank)].machine != members[some.job_rank(0)].machine) part.one_machine = false;
  }
  return part;
}

World World::from_environment(const WorldOptions& options) { return join({.world = options}); }

int World::rank() const { return job_->team.rank(); }
int World::size() const { return job_->team.size(); }
int World::local_rank() const { return job_->members[rank()].local_rank; }
c10::Device World::device() const { return job_->device; }

void World::barrier(std::optional<double> timeout) const {
  job_->team.barrier(enter(*job_, "barrier()", timeout));
}

bool World::any(bool flag, std::optional<double> timeout) const {
  return job_->team.any(enter(*job_, "any()", timeout), flag);
}

void World::run_once(const std::function<void()>& work, const RunOnceOptions& options) const {
  // Local rank 0 would not do: where each task sees one GPU, some launchers give it to all.
  const auto& members = job_->members;
  const auto first = std::ranges::find(members, members[rank()].machine, &Member::machine);
  const bool chosen = rank() == (options.per_node ? first - members.begin() : 0);
  job_->team.together(enter(*job_, "run_once()", options.timeout), [&] {
    if (chosen) work();
  });
}

void World::fail(const std::string& cause) const { job_->team.watchdog().fail("failed: " + cause); }

}  // namespace shardline

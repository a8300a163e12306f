#include "engine/shard/topology.h"

#include "engine/plan/stage.h"
#include "engine/util/text.h"

namespace shardline {

Topology Topology::of(const Job& job, const Options& options) {
  if (!sharding_of(options.stage).parameters || job.team.size() == 1) return {Team(), job.team, job.team};
  std::map<std::string, std::vector<int>> hosts;
  for (int rank = 0; rank < job.team.size(); ++rank) hosts[job.members[rank].machine].push_back(rank);
  const std::vector<int>& first = hosts.at(job.members.front().machine);
  for (const auto& [machine, ranks] : hosts) {
    if (ranks.size() == first.size()) continue;
    throw std::invalid_argument(
        text("stage=3 needs the same number of ranks on each host, but {} has {} ({}) and {} has {} ({}). "
             "Start as "
             "many on each, or use stage=2.",
             job.members.front().host, first.size(), ranks_text(first), job.members[ranks.front()].host,
             ranks.size(), ranks_text(ranks)));
  }
  const Call call{"ShardedEngine()", options.timeout};
  const Team sharers = job.team.split(call, hosts.at(job.members[job.team.rank()].machine).front());
  const Team replicas = job.team.split(call, sharers.rank());
  return {sharers, replicas, job.team.renumbered(sharers.rank() * replicas.size() + replicas.rank())};
}

}  // namespace shardline

#pragma once

#include "engine/host/team.h"
#include "engine/util/descriptor.h"

namespace shardline {

/// Hands file descriptors between the ranks of one host, over sockets that have no name in the file system.
class DescriptorExchange {
 public:
  /// Collective.
  DescriptorExchange(Team team, const Call& call);

  /// Collective. Each of `descriptors` is open on one rank, and afterwards on all. Between two calls the
  /// ranks must meet.
  void share(const std::vector<Descriptor*>& descriptors, const Call& call) const;

 private:
  Team team_;
  Descriptor socket_;
  std::string name_;    ///< Rank r's socket has this name, followed by r.
  std::string secret_;  ///< Any process can send to such a socket, so each message must begin with this.
};

}  // namespace shardline

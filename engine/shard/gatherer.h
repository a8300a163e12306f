#pragma once

#include "engine/shard/flat_parameters.h"

namespace shardline {

/// Brings the updated shards to all ranks, and keeps compute from reading a parameter too early.
class Gatherer {
 public:
  Gatherer(const FlatParameters& parameters, Communicator& comm);
  Gatherer(const Gatherer&) = delete;
  Gatherer& operator=(const Gatherer&) = delete;
  ~Gatherer();

  void launch(int bucket);
  /// Orders all later compute after the gathers.
  void wait_for_all();
  /// Until wait_for_all(), each operator waits for the parameters among its operands.
  void wait_at_use();
  [[nodiscard]] bool pending() const { return latest_ != nullptr; }

 private:
  void watch(bool watched) const;

  const FlatParameters& parameters_;
  Communicator& comm_;
  std::vector<std::unique_ptr<Event>> gathered_;
  Event* latest_ = nullptr;
};

}  // namespace shardline

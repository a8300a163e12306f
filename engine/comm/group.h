// The collectives that the engine needs, on whichever transport suits the job.
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "engine/device/kernels.h"
#include "engine/host/team.h"

namespace shardline {

/// Bytes for another rank, or room for bytes from it.
struct Transfer {
  int peer;
  View bytes;
};

/// Each call runs on the comm lane, and all ranks make the same calls in the same order.
class Group {
 public:
  virtual ~Group() = default;

  /// Sums this rank's shard of every rank's `whole` into `sum`. That shard of `whole` may change.
  virtual void reduce_scatter(const View& whole, const Sum& sum) = 0;
  /// Fills the other ranks' shards of `whole` with theirs.
  virtual void all_gather(const View& whole) = 0;
  /// Overwrites `bytes` with rank 0's.
  virtual void broadcast(const View& bytes) = 0;
  /// Replaces the doubles of `values` by their sums over the ranks, and the last `maxima` of them by
  /// their maxima. All ranks get the same bits.
  virtual void all_reduce(const View& values, std::int64_t maxima) = 0;
  /// Each pair of ranks lists the same sizes in the same order. None is empty, or for this rank.
  virtual void all_to_all(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) = 0;

  /// Makes room for reducing a `whole` of `bytes`. Called while the lanes are idle.
  virtual void reserve(std::int64_t /*bytes*/) {}

  [[nodiscard]] virtual std::string_view name() const = 0;
  [[nodiscard]] virtual std::int64_t scratch_bytes() const = 0;
};

/// How a team's ranks reach each other.
struct Network {
  c10::intrusive_ptr<c10d::Store> store;
  std::string address = "127.0.0.1";  ///< Where the other ranks can reach this one.
  bool one_machine = true;
  bool shares_devices = false;  ///< Some ranks are on the same GPU.
  std::string advice{};  ///< Added to an error of NCCL's, if the way the job was started may explain it.
};

struct GroupOptions {
  Network network;
  std::int64_t largest_bytes;  ///< Of any `whole` that is reduced, when the group is made.
  double timeout;
  bool reduce_in_fp32 = false;

  /// For the host collectives that make the group.
  [[nodiscard]] Call start_up() const { return {"start-up", timeout}; }
};

// Making a group is collective over its team.

/// For host memory: shared memory where all ranks can map it, else Gloo. SHARDLINE_TRANSPORT=gloo
/// forces Gloo.
std::unique_ptr<Group> host_group(const Team& team, const GroupOptions& options);
std::unique_ptr<Group> gloo_group(const Team& team, const GroupOptions& options);
/// Null on all ranks unless all can map the memory.
std::unique_ptr<Group> shared_memory_group(const Team& team, const GroupOptions& options);

/// Group::all_reduce() for host memory, through the group's all_gather().
void all_reduce_by_gather(Group& group, const Team& team, const View& values, std::int64_t maxima);

/// Carries device memory through a host group, for ranks that share a GPU, which NCCL refuses.
/// The host waits for every collective.
std::unique_ptr<Group> staged_group(const Team& team, Kernels& kernels, const GroupOptions& options);

}  // namespace shardline

// A communicator of the engine's own, on the NCCL library that torch loads. It does not go through
// c10d's ProcessGroupNCCL: torch 2.16 no longer ships that class's header, and its watchdog ends
// the process by default, where we want to throw.
#pragma once

#include <c10/core/Event.h>
#include <c10/util/FunctionRef.h>
#include <nccl.h>

#include <future>

#include "engine/comm/group.h"

namespace shardline {

/// Owns the communicator, and aborts it when the job fails. The host may then be waiting where we cannot
/// see it, as in `loss.item()`, for a kernel that spins on a dead peer. Only an abort ends that kernel.
///
/// The communicator is a blocking one, since the other kind starts a thread for each launch. Once its ranks
/// are connected, a call only puts a kernel on a stream.
///
/// A call into CUDA can wait for that very kernel, so the work is divided among three threads:
/// - The watchdog's thread hears of the fault and orders the abort. It never calls CUDA or NCCL.
/// - The monitor asks CUDA and NCCL how the collectives are doing. Nothing depends on its answer.
/// - The keeper makes the calls that wait for peers: it joins them, and on an order it aborts or destroys.
///   Nobody waits for it after a fault.
class NcclCommunicator {
 public:
  /// Collective.
  NcclCommunicator(const Team& team, c10::Device device, const GroupOptions& options);
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  ~NcclCommunicator();

  /// Makes a call into NCCL, and waits until the host's part of it is done. Throws RankError.
  void call(c10::function_ref<ncclResult_t(ncclComm_t)> start);
  /// The same for a collective on the current stream. It returns before the kernels have run.
  void launch(c10::function_ref<ncclResult_t(ncclComm_t, cudaStream_t)> start);

 private:
  /// Gives the keeper its order. Later calls do nothing.
  void end(bool healthy);
  void tick();
  void monitor(const std::stop_token& stop);
  [[nodiscard]] std::string describe(ncclResult_t state) const;

  Team team_;
  Watchdog& watchdog_;
  c10::Device device_;
  std::string advice_;

  std::mutex mutex_;  ///< Held for each call into NCCL.
  std::shared_ptr<std::atomic<bool>> calling_ = std::make_shared<std::atomic<bool>>(false);
  ncclComm_t comm_ = nullptr;
  std::promise<bool> order_;  ///< Whether the job is healthy.
  std::atomic<bool> ordered_ = false;
  std::future<void> closed_;
  int ticks_since_fault_ = 0;

  std::mutex event_mutex_;
  c10::Event latest_{c10::kCUDA};
  std::atomic<bool> under_way_ = false;  ///< A collective has not been seen to finish.

  std::jthread monitor_;
  std::shared_ptr<void> ticker_;
};

}  // namespace shardline

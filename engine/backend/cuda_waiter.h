#pragma once

#include <c10/core/Device.h>

#include "engine/host/team.h"

namespace shardline {

/// Waits for a GPU in a way that ends. After a fault, a kernel of torch.distributed may spin on a dead peer
/// for ever. We cannot abort that kernel, and CUDA cannot interrupt a wait for it.
class CudaWaiter {
 public:
  CudaWaiter(Team job, c10::Device device) : job_(std::move(job)), device_(device) {}

  /// Runs `wait` with the device current. Soon after a fault it returns even if `wait` has not, whose
  /// captures then stay alive. Does nothing in a forked child, or once the process has begun to end CUDA.
  void operator()(std::function<void()> wait) const;

  [[nodiscard]] c10::Device device() const { return device_; }

 private:
  Team job_;
  c10::Device device_;
};

}  // namespace shardline

#pragma once

#include "engine/profile/timeline.h"

namespace shardline {

/// What one engine has of the rank's device.
struct DeviceContext {
  explicit DeviceContext(Job& job)
      : streams(job.backend->make_streams(job.device, job.team.watchdog())),
        kernels(job.backend->make_kernels(job.device, job.team.rank())),
        timeline(job, *streams) {}

  std::unique_ptr<Streams> streams;
  std::unique_ptr<Kernels> kernels;
  Timeline timeline;
};

}  // namespace shardline

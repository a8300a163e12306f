#pragma once

#include "engine/backend/cuda_waiter.h"
#include "engine/device/mapper.h"

namespace shardline {

/// Through the driver's virtual memory management: a GPU's memory, or with `offloaded` the host's. The driver
/// pins such a piece once, on the NUMA node of the GPU whose rank makes it, however often it is mapped.
std::unique_ptr<Mapper> driver_mapper(const CudaWaiter& waiter, bool offloaded);

/// Host memory that each mapping registers with CUDA. It has small pages, and works in containers that deny
/// the driver its calls for NUMA.
std::unique_ptr<Mapper> pinned_mapper(const CudaWaiter& waiter);

}  // namespace shardline

#pragma once

#include "engine/device/mapper.h"

namespace shardline {

/// A GPU's memory, through the driver's virtual memory management.
std::unique_ptr<Mapper> cuda_mapper(c10::Device device);

/// Host memory that is pinned, and mapped into the GPU's address space.
std::unique_ptr<Mapper> pinned_mapper(c10::Device device);

}  // namespace shardline

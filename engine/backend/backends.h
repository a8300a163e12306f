#pragma once

#include "engine/backend/backend.h"

namespace shardline {

std::shared_ptr<Backend> cpu_backend();

/// Null in a build without CUDA.
std::shared_ptr<Backend> cuda_backend(const Team& job);

}  // namespace shardline

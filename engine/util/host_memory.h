#pragma once

#include <cstdint>

namespace shardline {

/// What the kernel could give without swapping, or the limit of this process's control group if that is less.
std::int64_t available_host_memory();

}  // namespace shardline

#pragma once

#include <cstdint>

namespace shardline {

/// What the kernel could give without swapping, or the limit of this process's control group if that is less.
std::int64_t available_host_memory();

/// Has the kernel map the pages of memory that is about to be written. One call costs less than a fault for
/// each.
void fault_in(void* memory, std::int64_t bytes);

}  // namespace shardline

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace shardline {

/// Until the result is dropped, CPU tensors of these sizes in bytes that are made during a backward
/// take turns in the same memory.
///
/// The engine frees each weight's gradient as soon as it arrives. glibc then either returns the
/// pages, which fault again for the next gradient, or cannot reuse the aligned hole and grows.
std::shared_ptr<void> recycle_cpu_gradients(std::vector<std::int64_t> sizes);

}  // namespace shardline

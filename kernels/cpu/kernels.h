// The kernels as SIMD loops. Each picks AVX-512, AVX2 or the baseline when the library loads.
#pragma once

#include "kernels/arguments.h"

namespace shardline::kernels::cpu {

void pack(const PackArgs& args);

/// Returns the squared norm of the shard.
double accumulate(const AccumulateArgs& args);

void decide(const DecideArgs& args);

/// Updates the elements from `begin` to `end`, so that threads can share a shard.
void update(const UpdateArgs& args, std::int64_t begin, std::int64_t end);

/// Convert between 16-bit weights with their extra bits, and fp32 master weights.
void join_master(DType dtype, const void* weights, const void* extra, float* master, std::int64_t count);
void split_master(DType dtype, const float* master, void* weights, void* extra, std::int64_t count);

}  // namespace shardline::kernels::cpu

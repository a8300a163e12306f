// The kernels as SIMD loops. Each picks AVX-512, AVX2 or the baseline when the library loads.
#pragma once

#include "kernels/arguments.h"

namespace shardline::kernels::cpu {

void pack(const PackArgs& args);

void accumulate(const AccumulateArgs& args);
void fold(const FoldArgs& args);
void decide(const DecideArgs& args);
void coefficients(const CoefficientArgs& args);

/// Updates the elements from `begin` to `end`, so that threads can share a shard.
void update(const UpdateArgs& args, std::int64_t begin, std::int64_t end);

void convert_master(const MasterArgs& args);

void quantize(const QuantizedArgs& args);
void dequantize(const QuantizedArgs& args);

}  // namespace shardline::kernels::cpu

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

/// The same for small state, within one segment.
void update_blocks(const UpdateArgs& args, const Segment& segment, std::int64_t begin, std::int64_t end);

/// Between whole blocks of a small moment and their values. Only a first moment is signed.
void pack_moment(bool is_signed, const float* values, MomentBlock* blocks, std::int64_t block_count);
void unpack_moment(bool is_signed, const MomentBlock* blocks, float* values, std::int64_t block_count);

void convert_master(const MasterArgs& args);

void quantize(const QuantizedArgs& args);
void dequantize(const QuantizedArgs& args);

}  // namespace shardline::kernels::cpu

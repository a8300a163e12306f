#pragma once

#include "kernels/arguments.h"
#include "shardline/options.h"

namespace shardline {

using kernels::DType;

/// Each throws std::invalid_argument, naming the option.
void validate(const Options& options);
void validate_max_grad_norm(std::optional<double> norm);
void validate_timeout(double seconds);

/// One line for each option that ranks must agree on.
std::vector<std::string> describe(const Options& options);

DType dtype_of(Precision precision);

/// How one tensor is packed.
struct Packing {
  Quantize format = Quantize::none;
  std::vector<std::int64_t> dim_order{};  ///< Outermost first. Blocks count the elements in this order.

  explicit operator bool() const { return format != Quantize::none; }
  bool operator==(const Packing&) const = default;
};

constexpr int bits_of(Quantize format) { return format == Quantize::nf4 ? 4 : 8; }
constexpr std::int64_t in_whole_blocks(std::int64_t count) {
  return (count + kernels::kBlock - 1) / kernels::kBlock * kernels::kBlock;
}
/// A code for each element, and an fp32 scale for each block.
constexpr std::int64_t packed_bytes(Quantize format, std::int64_t count) {
  return in_whole_blocks(count) / kernels::kBlock * (kernels::kBlock * bits_of(format) / 8 + 4);
}

}  // namespace shardline

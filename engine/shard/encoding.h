// Small state outside of a step: its fp32 values, as users and checkpoints see them, and the bytes that hold
// them.
#pragma once

#include <ATen/core/Tensor.h>

namespace shardline {

/// Consecutive elements of a tensor, counted in its dimension order.
struct Run {
  std::int64_t begin = 0;
  std::int64_t count = 0;

  static void fields(auto& self, auto& visit) { visit(self.begin, self.count); }
};

/// A moment is kernels::MomentBlocks. A master weight is the three high bytes of each element.
enum class Encoding : std::uint8_t { none, first_moment, second_moment, master };

/// The name in a checkpoint.
std::string_view name_of(Encoding encoding);
std::optional<Encoding> encoding_named(std::string_view name);

/// Elements that are encoded together. An encoded run begins at a multiple of it.
std::int64_t record_size(Encoding encoding);
/// The bytes of all records that hold any of `elements`, and the other way round.
Run bytes_holding(Encoding encoding, Run elements);
Run elements_held(Encoding encoding, Run bytes);

// These two take flat tensors on any device, and return them on the CPU.

/// Rounds to nearest, which leaves decoded values as they are. Zeros fill the last record.
at::Tensor encoded(Encoding encoding, const at::Tensor& values);
/// `bytes` are bytes_holding() the `elements`.
at::Tensor decoded(Encoding encoding, const at::Tensor& bytes, Run elements);

}  // namespace shardline

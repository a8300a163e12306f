#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardline {

/// The dtype of the weights that the model computes with. `fp32` leaves every dtype as it is.
enum class Precision : std::uint8_t { fp32, bf16, fp16 };

/// What communication may run under. See docs/profiling.md before choosing `full`.
enum class Overlap : std::uint8_t { none, backward, full };

struct Options {
  /// 1 partitions optimizer state, and 2 gradients too.
  int stage = 2;
  Precision precision = Precision::fp32;
  /// Clips gradients by their global norm.
  std::optional<double> max_grad_norm{};
  /// The size that buckets aim for. Zero chooses one from the model's size and the number of ranks.
  std::int64_t bucket_bytes = 0;
  Overlap overlap = Overlap::backward;
  /// Seconds to wait for a stalled rank.
  double timeout = 600;
  /// Paths in the model and fields of the batch that the placement rule leaves alone.
  std::vector<std::string> ignore{};
  /// Steps during which every operator's operands are checked. Negative means always.
  std::int64_t audit_steps = 2;
  /// On NCCL, sums 16-bit gradients across ranks in fp32, as the other transports always do. On more than 64
  /// ranks it does so anyway.
  bool reduce_in_fp32 = false;
};

struct BackwardOptions {
  /// False promises another backward before the step, which saves stage 1 its traffic.
  bool last = true;
  /// The loss's share of the step's mean, such as its token count.
  std::optional<double> weight{};
};

/// These throw std::invalid_argument, listing the names that exist.
Precision parse_precision(std::string_view name);
Overlap parse_overlap(std::string_view name);

std::string_view name_of(Precision precision);
std::string_view name_of(Overlap overlap);

}  // namespace shardline

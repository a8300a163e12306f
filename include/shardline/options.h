#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace at {
class Tensor;
}

namespace shardline {

/// The dtype of the weights that the model computes with. `fp32` leaves every dtype as it is.
enum class Precision : std::uint8_t { fp32, bf16, fp16 };

/// What communication may run under. With `full` the gathers go on under the next forward. With `automatic`
/// they do so for the weights that only operators have been seen to read. In C++ neither sees
/// torch::save, const_data_ptr() or a graph's replay, so call wait_for_parameters() before those.
enum class Overlap : std::uint8_t { none, backward, full, automatic };

/// What a GPU rank keeps in host memory: nothing, the optimizer's state, or all that its stage partitions.
enum class Offload : std::uint8_t { none, optimizer, all };

/// How an optimizer's update is divided among the ranks. docs/optimizers.md describes each.
enum class Rule : std::uint8_t { fused, by_slice, by_tensor };

/// How frozen weights are stored: as they are, or packed in four or eight bits. See docs/quantize.md.
enum class Quantize : std::uint8_t { none, nf4, int8 };

struct Options {
  /// 1 partitions optimizer state, 2 gradients too, and 3 also the weights.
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
  Offload offload = Offload::none;
  /// In stage 3, the device memory for whole weights. Zero chooses a size, and on the CPU no cache.
  std::int64_t cache_bytes = 0;
  /// Files or a checkpoint to fill the model from. The model may be on the meta device.
  std::filesystem::path weights{};
  /// Fills a tensor that is on the meta device and not in `weights`. It runs on rank 0, for one tensor at a
  /// time, with the random generators seeded for that tensor.
  std::function<void(const std::string& name, const at::Tensor& tensor)> init{};
  /// For all of the optimizers. If it is unset, each gets the cheapest that its class allows.
  std::optional<Rule> rule{};
  /// Paths in the model of layers that are each rank's own. They train, and are never synchronised.
  std::vector<std::string> rank_local{};
  /// Further sources after `weights`, such as trained layers for a base model. The last to hold a tensor
  /// wins.
  std::vector<std::filesystem::path> more_weights{};
  /// Rounds the frozen weights and stores them packed. The model keeps its classes, shapes and dtypes.
  Quantize quantize = Quantize::none;
  /// Paths in the model, or parts of paths, that `quantize` leaves alone.
  std::vector<std::string> unquantized{};
  /// 8 rounds the moments of Adam, AdamW and SGD to eight bits, and in bf16 the master weights to 24. See
  /// docs/small-state.md.
  int state_bits = 32;
  /// 16 keeps the shards of the gradients in bf16.
  int gradient_bits = 32;
  /// Ranks may make different numbers of backward passes in a step, or none.
  bool uneven = false;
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
Offload parse_offload(std::string_view name);
Rule parse_rule(std::string_view name);
Quantize parse_quantize(std::string_view name);

std::string_view name_of(Precision precision);
std::string_view name_of(Overlap overlap);
std::string_view name_of(Offload offload);
std::string_view name_of(Rule rule);
std::string_view name_of(Quantize quantize);

}  // namespace shardline

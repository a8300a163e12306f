#include "engine/plan/options.h"

#include <array>
#include <stdexcept>

#include "engine/plan/stage.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

using Names = std::array<std::string_view, 3>;
constexpr Names kPrecisions{"fp32", "bf16", "fp16"};
constexpr std::array<std::string_view, 4> kOverlaps{"none", "backward", "full", "auto"};
constexpr Names kOffloads{"none", "optimizer", "all"};
constexpr Names kRules{"fused", "by slice", "by tensor"};
constexpr Names kFormats{"none", "nf4", "int8"};

template <class Enum>
Enum parse(std::string_view option, std::span<const std::string_view> names, std::string_view name) {
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (names[i] == name) return static_cast<Enum>(i);
  }
  throw std::invalid_argument(text("{} must be {} or {}, not '{}'", option,
                                   joined({names.begin(), names.end() - 1}), names.back(), name));
}

}  // namespace

Precision parse_precision(std::string_view name) { return parse<Precision>("precision", kPrecisions, name); }
Overlap parse_overlap(std::string_view name) { return parse<Overlap>("overlap", kOverlaps, name); }
Offload parse_offload(std::string_view name) { return parse<Offload>("offload", kOffloads, name); }
Rule parse_rule(std::string_view name) { return parse<Rule>("rule", kRules, name); }
Quantize parse_quantize(std::string_view name) { return parse<Quantize>("quantize", kFormats, name); }

std::string_view name_of(Precision precision) { return kPrecisions.at(static_cast<std::size_t>(precision)); }
std::string_view name_of(Overlap overlap) { return kOverlaps.at(static_cast<std::size_t>(overlap)); }
std::string_view name_of(Offload offload) { return kOffloads.at(static_cast<std::size_t>(offload)); }
std::string_view name_of(Rule rule) { return kRules.at(static_cast<std::size_t>(rule)); }
std::string_view name_of(Quantize quantize) { return kFormats.at(static_cast<std::size_t>(quantize)); }

void validate_max_grad_norm(std::optional<double> norm) {
  if (norm && !(*norm > 0)) {
    throw std::invalid_argument(
        text("max_grad_norm must be positive, not {}; leave it unset for no clipping", *norm));
  }
}

void validate_timeout(double seconds) {
  if (!(seconds > 0)) {
    throw std::invalid_argument(text("timeout must be a positive number of seconds, not {}", seconds));
  }
}

void validate(const Options& options) {
  if (options.weights.empty() && !options.more_weights.empty())
    throw std::invalid_argument("more_weights needs weights, the first of the sources.");
  if (options.stage < 1 || options.stage > kLastStage) {
    throw std::invalid_argument(text("stage must be 1, 2 or 3, not {}", options.stage));
  }
  if (options.cache_bytes < 0) {
    throw std::invalid_argument(
        text("cache_bytes must be positive, or 0 to choose it from the model, not {}", options.cache_bytes));
  }
  if (options.bucket_bytes < 0) {
    throw std::invalid_argument(text(
        "bucket_bytes must be positive, or 0 to choose it from the model, not {}", options.bucket_bytes));
  }
  if (options.state_bits != 8 && options.state_bits != 32)
    throw std::invalid_argument(text("state_bits must be 8 or 32, not {}", options.state_bits));
  if (options.gradient_bits != 16 && options.gradient_bits != 32)
    throw std::invalid_argument(text("gradient_bits must be 16 or 32, not {}", options.gradient_bits));
  validate_max_grad_norm(options.max_grad_norm);
  validate_timeout(options.timeout);
}

std::vector<std::string> describe(const Options& options) {
  return {text("stage={}", options.stage),
          text("precision={}", name_of(options.precision)),
          options.max_grad_norm ? text("max_grad_norm={}", *options.max_grad_norm) : "no max_grad_norm",
          text("bucket_bytes={}", options.bucket_bytes),
          text("overlap={}", name_of(options.overlap)),
          text("ignore=[{}]", joined(options.ignore)),
          text("rank_local=[{}]", joined(options.rank_local)),
          text("reduce_in_fp32={}", options.reduce_in_fp32),
          text("offload={}", name_of(options.offload)),
          text("cache_bytes={}", options.cache_bytes),
          text("quantize={}", name_of(options.quantize)),
          text("state_bits={}", options.state_bits),
          text("gradient_bits={}", options.gradient_bits),
          text("uneven={}", options.uneven)};
}

DType dtype_of(Precision precision) {
  if (precision == Precision::fp32) return DType::f32;
  return precision == Precision::bf16 ? DType::bf16 : DType::f16;
}

}  // namespace shardline

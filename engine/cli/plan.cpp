#include <algorithm>
#include <cmath>
#include <iostream>
#include <optional>
#include <utility>

#include "engine/cli/commands.h"
#include "engine/cli/flags.h"
#include "engine/cli/model_size.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

using Rows = std::vector<std::vector<std::string>>;
/// From the lightest on: first what keeps the arithmetic as it is, and then the lowest stage.
using Candidates = std::vector<EstimateOptions>;

std::string size_text(std::int64_t bytes) { return bytes_text(static_cast<double>(bytes)); }

/// Rounded down, so that a model of the printed size fits too.
std::string count_text(std::int64_t count) {
  for (const auto& [unit, name] : {std::pair(1e12, "T"), {1e9, "B"}, {1e6, "M"}, {1e3, "k"}}) {
    const double scaled = static_cast<double>(count) / unit;
    if (scaled >= 1) return text("{:.2f}{}", std::floor(scaled * 100 + 1e-9) / 100, name);
  }
  return std::to_string(count);
}

Candidates candidates_for(EstimateOptions options, const std::string& precision) {
  Candidates all;
  for (const Precision each : {Precision::fp32, Precision::bf16, Precision::fp16}) {
    if (!precision.empty() && parse_precision(precision) != each) continue;
    options.precision = each;
    for (options.stage = 0; options.stage <= 2; ++options.stage) all.push_back(options);
  }
  return all;
}

std::vector<std::string> row_for(const EstimateOptions& options) {
  return {std::string(name_of(options.precision)),
          options.stage == 0 ? "unsharded" : text("stage {}", options.stage)};
}

std::string settings_text(const EstimateOptions& options) {
  return text("stage={}, precision=\"{}\"", options.stage, name_of(options.precision));
}

void print_memory(const ModelSize& model, const Candidates& candidates) {
  Rows rows{{"precision", "sharding", "parameters", "gradients", "optimizer", "model state", "scratch",
             "total", "sent per step", "peak"}};
  for (const EstimateOptions& options : candidates) {
    const Footprint need = model.footprint(options);
    const Memory& m = need.held;
    rows.push_back(row_for(options));
    for (const std::int64_t bytes : {m.parameters, m.gradients, m.optimizer, m.total - m.scratch, m.scratch,
                                     m.total, need.sent, need.peak()}) {
      rows.back().push_back(size_text(bytes));
    }
  }
  const EstimateOptions& any = candidates.front();
  std::cout
      << text("{} parameters{} with Adam on {} ranks, for each rank:\n\n", count_text(model.count()),
              any.trainable < 1 ? text(", {:.3g}% of them trained,", 100 * any.trainable) : "", any.ranks)
      << table_text(rows) << "\n"
      << (model.largest_gradient > 0
              ? "The peak adds the largest tensor's gradient, which autograd holds whole for a moment.\n\n"
              : "The peak also has the largest tensor's whole gradient. Give the model's files to count "
                "it.\n\n");
}

void print_largest(std::int64_t memory, const Candidates& candidates) {
  Rows rows{{"precision", "sharding", "largest model"}};
  for (const EstimateOptions& options : candidates) {
    std::int64_t fits = 0;
    for (std::int64_t too_many = memory / 2 + 1; too_many - fits > std::max<std::int64_t>(1, fits >> 14);) {
      const std::int64_t count = (fits + too_many) / 2;
      (estimate(count, options).total <= memory ? fits : too_many) = count;
    }
    rows.push_back(row_for(options));
    rows.back().push_back(count_text(fits));
  }
  std::cout << text("Parameters that fit in {} for each of {} ranks, with Adam:\n\n", size_text(memory),
                    candidates.front().ranks)
            << table_text(rows) << "\n";
}

/// The fewest ranks, beyond those of `options`, on which the model fits.
std::optional<int> ranks_needed(const ModelSize& model, std::int64_t memory, EstimateOptions options) {
  constexpr int kMostRanks = 1 << 16;
  const auto fits_on = [&](int ranks) {
    options.ranks = ranks;
    return model.footprint(options).peak() <= memory;
  };
  int too_few = options.ranks;
  int enough = too_few;
  do {
    too_few = std::exchange(enough, 2 * enough);
    if (enough > kMostRanks) return std::nullopt;
  } while (!fits_on(enough));
  while (enough - too_few > 1) {
    const int middle = (too_few + enough) / 2;
    (fits_on(middle) ? enough : too_few) = middle;
  }
  return enough;
}

void print_answer(const ModelSize& model, std::int64_t memory, Candidates candidates) {
  std::erase_if(candidates, [](const EstimateOptions& options) { return options.stage == 0; });
  const auto peak = [&](const EstimateOptions& options) { return model.footprint(options).peak(); };
  const auto lightest =
      std::ranges::find_if(candidates, [&](const auto& options) { return peak(options) <= memory; });
  if (lightest != candidates.end()) {
    std::cout << text("Will it fit? yes, with {}. These lightest settings peak at {}, and leave {}.\n",
                      settings_text(*lightest), size_text(peak(*lightest)),
                      size_text(memory - peak(*lightest)));
    return;
  }
  const EstimateOptions smallest = std::ranges::min(candidates, {}, peak);
  std::cout << text("Will it fit? no. Even {} peaks at {}, and there is room for {}.\n",
                    settings_text(smallest), size_text(peak(smallest)), size_text(memory));
  std::optional<EstimateOptions> fewest;
  for (EstimateOptions options : candidates) {
    options.ranks = ranks_needed(model, memory, options).value_or(0);
    if (options.ranks > 0 && (!fewest || options.ranks < fewest->ranks)) fewest = options;
  }
  std::cout << (fewest ? text("It fits on {} ranks with {}.\n", fewest->ranks, settings_text(*fewest))
                       : "More ranks do not help, since each holds all the weights.\n");
}

std::int64_t room_on_device(const std::string& memory, const std::string& reserve) {
  const std::int64_t capacity = parse_bytes("--memory", memory);
  if (capacity < 1000 || capacity > 10'000'000'000'000) {
    throw std::invalid_argument(
        text("--memory is one device's, from 1kB to 10TB with its unit, not '{}'", printable(memory)));
  }
  if (reserve.empty()) return capacity;
  const std::int64_t reserved = parse_bytes("--reserve", reserve);
  if (reserved < 1000 || reserved >= capacity) {
    throw std::invalid_argument(text(
        "--reserve needs a size with its unit that is less than --memory, not '{}'", printable(reserve)));
  }
  return capacity - reserved;
}

}  // namespace

int plan_command(const Arguments& arguments) {
  std::string params;
  std::string memory;
  std::string bucket;
  std::string trainable = "100%";
  std::string precision;
  std::string reserve;
  std::int64_t ranks = 1;
  Flags flags("shardline plan",
              "Predicts memory and traffic for each rank. With both --params and --memory, it says whether "
              "the model fits.");
  flags
      .add("--params", params,
           "the model's size, such as 7.5B, or its .safetensors file, index, folder or checkpoint")
      .add("--ranks", ranks, 1, 1 << 20, "ranks to train on")
      .add("--memory", memory, "memory of one device, such as 80GB: prints the largest model that fits")
      .add("--bucket-bytes", bucket, "bucket size, such as 64MB; by default it follows the model")
      .add("--trainable", trainable, "the share of the parameters that is trained, or their count")
      .add("--precision", precision, "consider only fp32, bf16 or fp16")
      .add("--reserve", reserve, "memory to keep free for activations, such as 20GB");
  if (!flags.parse(arguments)) return 0;
  if (params.empty() && memory.empty()) {
    throw std::invalid_argument("give --params or --memory; see shardline plan --help");
  }
  if (memory.empty() && !reserve.empty()) throw std::invalid_argument("--reserve needs --memory");
  const ModelSize model = params.empty() ? ModelSize() : ModelSize::parse(params);
  const Candidates candidates =
      candidates_for({.ranks = static_cast<int>(ranks),
                      .bucket_bytes = bucket.empty() ? 0 : parse_bytes("--bucket-bytes", bucket),
                      .trainable = parse_share("--trainable", trainable, model.count())},
                     precision);
  const std::int64_t room = memory.empty() ? 0 : room_on_device(memory, reserve);
  if (!params.empty()) print_memory(model, candidates);
  if (!memory.empty()) print_largest(room, candidates);
  if (!params.empty() && !memory.empty()) print_answer(model, room, candidates);
  if (reserve.empty()) {
    std::cout << "Activations are not counted, nor what CUDA and NCCL keep for themselves. Leave room for "
                 "them with --reserve.\n";
  }
  return 0;
}

}  // namespace shardline

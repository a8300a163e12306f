#include "engine/plan/plan.h"

#include <iostream>

#include "engine/checkpoint/json.h"
#include "engine/checkpoint/safetensors.h"
#include "engine/cli/commands.h"
#include "engine/cli/flags.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

using Rows = std::vector<std::vector<std::string>>;

std::string size_text(std::int64_t bytes) { return bytes_text(static_cast<double>(bytes)); }

/// Rounded down, so that a model of the printed size fits too.
std::string count_text(std::int64_t count) {
  for (const auto& [unit, name] : {std::pair(1e12, "T"), {1e9, "B"}, {1e6, "M"}, {1e3, "k"}}) {
    const double scaled = static_cast<double>(count) / unit;
    if (scaled >= 1) return text("{:.2f}{}", std::floor(scaled * 100 + 1e-9) / 100, name);
  }
  return std::to_string(count);
}

/// Calls `visit` for each precision and stage, with the first two cells of its row.
void for_each_setting(const std::function<void(std::vector<std::string>, Precision, int)>& visit) {
  for (const Precision precision : {Precision::fp32, Precision::bf16, Precision::fp16}) {
    for (const int stage : {0, 1, 2}) {
      visit({std::string(name_of(precision)), stage == 0 ? "unsharded" : text("stage {}", stage)}, precision,
            stage);
    }
  }
}

std::vector<std::int64_t> tensor_sizes(const std::string& params) {
  if (std::error_code error;
      !params.ends_with(".safetensors") && !std::filesystem::is_regular_file(params, error)) {
    return {parse_count("--params", params)};
  }
  std::vector<std::int64_t> sizes;
  const SafetensorsFile file(File::open(params, true));
  for (const auto& [name, tensor] : file.tensors()) {
    if (c10::isFloatingType(tensor.dtype)) sizes.push_back(element_count(tensor.shape));
  }
  if (sizes.empty()) throw FileError(params, "holds no floating-point tensor.");
  return sizes;
}

void print_memory(const std::vector<std::int64_t>& sizes, const EstimateOptions& options) {
  std::int64_t count = 0;
  for (const std::int64_t size : sizes) count += size;
  estimate(count, options);  // refuses what is past its limits
  Rows rows{{"precision", "sharding", "parameters", "gradients", "optimizer", "model state", "scratch",
             "total", "sent per step"}};
  for_each_setting([&](std::vector<std::string> row, Precision precision, int stage) {
    std::vector<TensorSpec> tensors;
    tensors.reserve(sizes.size());
    for (const std::int64_t size : sizes) tensors.push_back({size, dtype_of(precision)});
    const Plan plan(tensors, options.ranks, options.bucket_bytes);
    const Memory m = estimate(plan, stage);
    for (const std::int64_t bytes : {m.parameters, m.gradients, m.optimizer, m.total - m.scratch, m.scratch,
                                     m.total, traffic_bytes(plan)}) {
      row.push_back(size_text(bytes));
    }
    rows.push_back(std::move(row));
  });
  std::cout << text("{} parameters with Adam on {} ranks, for each rank:\n\n", count_text(count),
                    options.ranks)
            << table_text(rows) << "\n";
}

void print_largest(std::int64_t memory, EstimateOptions options) {
  Rows rows{{"precision", "sharding", "largest model"}};
  for_each_setting([&](std::vector<std::string> row, Precision precision, int stage) {
    options.precision = precision;
    options.stage = stage;
    std::int64_t fits = 0;
    for (std::int64_t too_many = memory / 2 + 1; too_many - fits > std::max<std::int64_t>(1, fits >> 14);) {
      const std::int64_t count = (fits + too_many) / 2;
      (estimate(count, options).total <= memory ? fits : too_many) = count;
    }
    row.push_back(count_text(fits));
    rows.push_back(std::move(row));
  });
  std::cout << text("Parameters that fit in {} for each of {} ranks, with Adam:\n\n", size_text(memory),
                    options.ranks)
            << table_text(rows) << "\n";
}

}  // namespace

int plan_command(const Arguments& arguments) {
  std::string params;
  std::string memory;
  std::string bucket;
  std::int64_t ranks = 1;
  Flags flags("shardline plan",
              "Predicts memory and traffic for each rank. Give --params, --memory or both.");
  flags.add("--params", params, "the model's size, such as 7.5B, or a .safetensors file")
      .add("--ranks", ranks, 1, 1 << 20, "ranks to train on")
      .add("--memory", memory, "memory of one device, such as 80GB: prints the largest model that fits")
      .add("--bucket-bytes", bucket, "bucket size, such as 64MB; by default it follows the model");
  if (!flags.parse(arguments)) return 0;
  if (params.empty() && memory.empty()) {
    throw std::invalid_argument("give --params or --memory; see shardline plan --help");
  }
  const EstimateOptions options{.ranks = static_cast<int>(ranks),
                                .bucket_bytes = bucket.empty() ? 0 : parse_bytes("--bucket-bytes", bucket)};
  const std::int64_t capacity = memory.empty() ? 0 : parse_bytes("--memory", memory);
  if (!memory.empty() && (capacity < 1000 || capacity > 10'000'000'000'000)) {
    throw std::invalid_argument(
        text("--memory is one device's, from 1kB to 10TB with its unit, not '{}'", printable(memory)));
  }
  if (!params.empty()) print_memory(tensor_sizes(params), options);
  if (!memory.empty()) print_largest(capacity, options);
  std::cout
      << "Activations are not counted, nor what CUDA and NCCL keep for themselves. Leave room for them.\n";
  return 0;
}

}  // namespace shardline

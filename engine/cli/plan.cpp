#include <algorithm>
#include <cmath>
#include <iostream>
#include <optional>
#include <utility>

#include "engine/checkpoint/json.h"
#include "engine/cli/commands.h"
#include "engine/cli/dry_run.h"
#include "engine/cli/flags.h"
#include "engine/cli/model_size.h"
#include "engine/plan/fit.h"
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

/// Empty texts leave the choice open. Offload is slowest, so it comes last, and only if it may be used.
Candidates candidates_for(EstimateOptions options, const std::string& precision, int stage,
                          const std::string& offload, bool may_offload) {
  Candidates all;
  for (const Offload placed : {Offload::none, Offload::optimizer, Offload::all}) {
    if (offload.empty() ? placed != Offload::none && !may_offload : parse_offload(offload) != placed)
      continue;
    options.offload = placed;
    for (const Precision each : {Precision::fp32, Precision::bf16, Precision::fp16}) {
      if (!precision.empty() && parse_precision(precision) != each) continue;
      options.precision = each;
      for (options.stage = placed == Offload::none ? 0 : 1; options.stage <= kLastStage; ++options.stage) {
        if (stage == 0 || options.stage == stage) all.push_back(options);
      }
    }
  }
  return all;
}

/// The memory that a rank may use.
struct Room {
  std::int64_t device = 0;
  std::int64_t host = INT64_MAX;  ///< For all ranks of a host.

  [[nodiscard]] bool holds(const Footprint& need, const EstimateOptions& options) const {
    return need.peak() <= device && need.held.host <= host / std::min(options.ranks, options.ranks_per_host);
  }
};

std::vector<std::string> row_for(const EstimateOptions& options) {
  const std::string offload =
      options.offload == Offload::none ? "" : text(", offload {}", name_of(options.offload));
  return {std::string(name_of(options.precision)),
          options.stage == 0 ? "unsharded" : text("stage {}{}", options.stage, offload)};
}

void print_memory(const ModelSize& model, const Candidates& candidates) {
  Rows rows{{"precision", "sharding", "parameters", "gradients", "optimizer", "model state", "scratch",
             "total", "sent per step", "peak", "offloaded"}};
  for (const EstimateOptions& options : candidates) {
    const Footprint need = model.footprint(options);
    const Memory& m = need.held;
    rows.push_back(row_for(options));
    for (const std::int64_t bytes : {m.parameters, m.gradients, m.optimizer, m.total - m.scratch, m.scratch,
                                     m.total, need.sent, need.peak(), m.host}) {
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
              : "The peak also has the largest tensor's whole gradient, and in stage 3 a layer's weights. "
                "Give the model's files to count them.\n\n");
}

void print_largest(const Room& room, const Candidates& candidates) {
  Rows rows{{"precision", "sharding", "largest model"}};
  for (const EstimateOptions& options : candidates) {
    std::int64_t fits = 0;
    // Without a limit on host memory, offload has no largest model, so the search stops at a round number.
    constexpr std::int64_t kTooMany = 10'000'000'000'000;
    std::int64_t too_many = 2;
    while (too_many < kTooMany && room.holds({estimate(too_many, options)}, options))
      fits = std::exchange(too_many, std::min(kTooMany, 4 * too_many));
    while (too_many - fits > std::max<std::int64_t>(1, fits >> 14)) {
      const std::int64_t count = (fits + too_many) / 2;
      (room.holds({estimate(count, options)}, options) ? fits : too_many) = count;
    }
    rows.push_back(row_for(options));
    rows.back().push_back(count_text(fits));
  }
  std::cout << text("Parameters that fit in {} for each of {} ranks, with Adam:\n\n", size_text(room.device),
                    candidates.front().ranks)
            << table_text(rows) << "\n";
}

/// The fewest ranks, beyond those of `options`, on which the model fits.
std::optional<int> ranks_needed(const ModelSize& model, const Room& room, EstimateOptions options) {
  constexpr int kMostRanks = 1 << 16;
  const auto fits_on = [&](int ranks) {
    options.ranks = ranks;
    return room.holds(model.footprint(options), options);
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

void print_answer(const ModelSize& model, const Room& room, Candidates candidates) {
  std::erase_if(candidates, [](const EstimateOptions& options) { return options.stage == 0; });
  const auto peak = [&](const EstimateOptions& options) { return model.footprint(options).peak(); };
  const auto lightest = std::ranges::find_if(
      candidates, [&](const auto& options) { return room.holds(model.footprint(options), options); });
  if (lightest != candidates.end()) {
    std::cout << text("Will it fit? yes, with {}. These lightest settings peak at {}, and leave {}.\n",
                      FitQuestion::arguments(*lightest), size_text(peak(*lightest)),
                      size_text(room.device - peak(*lightest)));
    return;
  }
  const EstimateOptions smallest = std::ranges::min(candidates, {}, peak);
  std::cout << text("Will it fit? no. Even {} peaks at {}, and there is room for {}.\n",
                    FitQuestion::arguments(smallest), size_text(peak(smallest)), size_text(room.device));
  if (const std::int64_t offloaded = model.footprint(smallest).held.host; offloaded > 0)
    std::cout << text("It also needs {} of host memory for each rank.\n", size_text(offloaded));
  std::optional<EstimateOptions> fewest;
  for (EstimateOptions options : candidates) {
    options.ranks = ranks_needed(model, room, options).value_or(0);
    if (options.ranks > 0 && (!fewest || options.ranks < fewest->ranks)) fewest = options;
  }
  std::cout << (fewest
                    ? text("It fits on {} ranks with {}.\n", fewest->ranks, FitQuestion::arguments(*fewest))
                    : "More ranks do not help, since each host holds all the weights.\n");
  if (smallest.state_bits == 32 && smallest.trainable == 1)
    std::cout << "Give --state-bits 8 --gradient-bits 16 to consider state that is rounded.\n";
  if (smallest.offload == Offload::none) std::cout << "Give --host-memory to consider offload.\n";
}

std::int64_t memory_size(const std::string& flag, std::string_view whose, const std::string& typed) {
  const std::int64_t bytes = parse_bytes(flag, typed);
  if (bytes < 1000 || bytes > 10'000'000'000'000) {
    throw std::invalid_argument(
        text("{} is one {}'s, from 1kB to 10TB with its unit, not '{}'", flag, whose, printable(typed)));
  }
  return bytes;
}

std::int64_t room_on_device(const std::string& memory, const std::string& reserve) {
  const std::int64_t capacity = memory_size("--memory", "device", memory);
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
  std::string trainable;
  std::string precision;
  std::string reserve;
  std::string offload;
  std::string cache;
  std::string host_memory;
  std::string quantize = "none";
  std::string model_id;
  std::string tokens;
  std::string reference;
  std::string optimizer;
  std::int64_t batch = 0;
  std::int64_t lora = 0;
  bool checkpointing = false;
  std::int64_t stage = 0;
  std::int64_t ranks = 1;
  std::int64_t state_bits = 32;
  std::int64_t gradient_bits = 32;
  std::int64_t ranks_per_host = EstimateOptions().ranks_per_host;
  Flags flags("shardline plan",
              "Says whether a model fits, and with which settings. --model counts the activations too, by a "
              "dry run.\n"
              "--params counts only the model's state, and needs no Python.");
  flags
      .add("--model", model_id,
           "a hub id, or a folder with a config.json or an adapter's; no weights are read")
      .add("--tokens", tokens,
           "in a sequence, such as 8k; without --model, prints the largest Llama that fits")
      .add("--batch", batch, 1, 1 << 20, "sequences or images in a rank's micro-batch; by default one")
      .add("--lora", lora, 1, 1 << 16, "train adapters of this rank on all linear layers")
      .add("--checkpointing", checkpointing, "activation checkpointing is on")
      .add("--reference", reference, "a frozen model that runs on the same batch, as in DPO")
      .add("--optimizer", optimizer, "such as sgd, adafactor or muon; by default adamw")
      .add("--params", params,
           "the model's size, such as 7.5B, or its .safetensors file, index, folder or checkpoint")
      .add("--ranks", ranks, 1, 1 << 20, "ranks to train on")
      .add("--memory", memory, "memory of one device, such as 80GB: prints the largest model that fits")
      .add("--bucket-bytes", bucket, "bucket size, such as 64MB; by default it follows the model")
      .add("--trainable", trainable,
           "the share of the parameters that is trained, or their count; by default all, or an adapter's")
      .add("--precision", precision, "consider only fp32, bf16 or fp16")
      .add("--reserve", reserve, "memory to keep free for activations, such as 20GB")
      .add("--stage", stage, 0, kLastStage, "consider only this stage; 0 considers all")
      .add("--offload", offload, "consider only none, optimizer or all")
      .add("--host-memory", host_memory, "memory of one host, such as 1TB: also considers offload")
      .add("--ranks-per-host", ranks_per_host, 1, 1024, "ranks that share one copy of the weights in stage 3")
      .add("--cache-bytes", cache, "stage 3's cache of weights, such as 2GB; by default it follows the model")
      .add("--quantize", quantize, "nf4 or int8, to pack what is not trained")
      .add("--state-bits", state_bits, 8, 32, "8 or 32, for the optimizer's moments")
      .add("--gradient-bits", gradient_bits, 16, 32, "16 or 32, for the shards of the gradients");
  if (!flags.parse(arguments)) return 0;
  if (params.empty() && memory.empty() && model_id.empty())
    throw std::invalid_argument("give --model, --params or --memory; see shardline plan --help");
  if (memory.empty() && !reserve.empty()) throw std::invalid_argument("--reserve needs --memory");
  const Room room{memory.empty() ? 0 : room_on_device(memory, reserve),
                  host_memory.empty() ? INT64_MAX : memory_size("--host-memory", "host", host_memory)};
  const std::int64_t bucket_bytes = bucket.empty() ? 0 : parse_bytes("--bucket-bytes", bucket);
  const std::int64_t cache_bytes = cache.empty() ? 0 : parse_bytes("--cache-bytes", cache);
  if (!model_id.empty() || !tokens.empty()) {
    if (!params.empty() || !trainable.empty())
      throw std::invalid_argument(
          "--params and --trainable give no shapes for a dry run; with --tokens, use --model and --lora");
    const json options{{"precision", name_of(parse_precision(precision.empty() ? "bf16" : precision))},
                       {"quantize", quantize},
                       {"bucket_bytes", bucket_bytes},
                       {"cache_bytes", cache_bytes},
                       {"state_bits", state_bits},
                       {"gradient_bits", gradient_bits}};
    const json request{{"model", model_id},
                       {"reference", reference},
                       {"tokens", tokens.empty() ? 0 : parse_tokens("--tokens", tokens)},
                       {"batch", std::max<std::int64_t>(batch, 1)},
                       {"lora", lora},
                       {"checkpointing", checkpointing},
                       {"optimizer", optimizer.empty() ? "adamw" : optimizer},
                       {"ranks", ranks},
                       {"ranks_per_host", ranks_per_host},
                       {"memory", room.device},
                       {"host_memory", host_memory.empty() ? 0 : room.host},
                       {"stage", stage},
                       {"offload", offload},
                       {"options", options}};
    plan_by_dry_run(request.dump(-1, ' ', true, json::error_handler_t::replace));
  }
  if (batch > 0 || lora > 0 || checkpointing || !reference.empty() || !optimizer.empty())
    throw std::invalid_argument("--batch, --lora, --checkpointing, --reference and --optimizer need --model");
  const ModelSize model = params.empty() ? ModelSize() : ModelSize::parse(params);
  const double share = !trainable.empty() ? parse_share("--trainable", trainable, model.count())
                       : model.in_adapter > 0
                           ? static_cast<double>(model.in_adapter) / static_cast<double>(model.count())
                           : 1;
  if (share == 1 && parse_quantize(quantize) != Quantize::none)
    throw std::invalid_argument("--quantize packs frozen weights, so it needs --trainable, such as 0.5%");
  const Candidates candidates =
      candidates_for({.ranks = static_cast<int>(ranks),
                      .bucket_bytes = bucket_bytes,
                      .trainable = share,
                      .cache_bytes = cache_bytes,
                      .ranks_per_host = static_cast<int>(ranks_per_host),
                      .quantize = parse_quantize(quantize),
                      .state_bits = static_cast<int>(state_bits),
                      .gradient_bits = static_cast<int>(gradient_bits)},
                     precision, static_cast<int>(stage), offload, !host_memory.empty());
  if (!params.empty()) print_memory(model, candidates);
  if (!memory.empty()) print_largest(room, candidates);
  if (!params.empty() && !memory.empty()) print_answer(model, room, candidates);
  if (reserve.empty()) {
    std::cout << "Activations are not counted, nor what CUDA and NCCL keep for themselves. Leave room for "
                 "them with --reserve, or count them with --model.\n";
  }
  return 0;
}

}  // namespace shardline

#include "engine/plan/fit.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "engine/util/text.h"

namespace shardline {
namespace {

// What a card needs beside its tensors. These are assumptions, which docs/planning.md states.
constexpr std::int64_t kCudaBytes = 700'000'000;
constexpr std::int64_t kNcclBytes = 400'000'000;
constexpr double kGapsAmongActivations = 0.15;
constexpr std::int64_t kPageBytes = 2 << 20;

// A card on PCIe 4, for ranking.
constexpr double kFlops = 100e12;
constexpr double kLinkBytes = 25e9;
constexpr double kCardBytes = 1e12;

std::string size(std::int64_t bytes) { return bytes_text(static_cast<double>(bytes)); }

std::int64_t largest_of(std::span<const TensorSpec> tensors) {
  std::int64_t largest = 0;
  for (const TensorSpec& tensor : tensors) largest = std::max(largest, tensor.bytes());
  return largest;
}

/// Adds what one engine holds, and the time of its copies.
void add_engine(const ModelTensors& model, const OptimizerKind& optimizer, Candidate& to) {
  const EstimateOptions& options = to.options;
  const bool packs = options.quantize != Quantize::none;
  std::vector<TensorSpec> frozen;
  std::int64_t unpacked = 0;
  const auto add_frozen = [&](const TensorSpec& tensor, Quantize format) {
    frozen.push_back({.count = frozen_spec(tensor.count, tensor.dtype, format).bytes(),
                      .dtype = DType::byte,
                      .layer = tensor.layer});
  };
  for (const TensorSpec& tensor : model.frozen) add_frozen(tensor, Quantize::none);
  for (const TensorSpec& tensor : model.packable) {
    add_frozen(tensor, options.quantize);
    unpacked += packs ? tensor.bytes() : 0;
  }
  const Plan plan(model.trained, options.ranks, options.bucket_bytes, ShardFormat::of(options));
  const Plan rest(frozen, 1, options.bucket_bytes);
  std::vector<TensorSpec> all = model.trained;
  all.insert(all.end(), frozen.begin(), frozen.end());
  const Memory held = estimate(plan, rest, largest_unit_bytes(all), options, optimizer.moments);
  const int neighbours = std::min(options.ranks, options.ranks_per_host);
  Breakdown& bytes = to.bytes;
  bytes.weights += held.parameters + model.whole_bytes;
  bytes.gradients += held.gradients;
  bytes.state += held.optimizer;
  bytes.scratch += held.scratch + (packs ? largest_of(model.packable) : 0);
  bytes.host += held.host * neighbours;
  // Only reduce_in_fp32 makes NCCL take the bucket that the estimate has for the transport.
  const std::int64_t transport =
      options.ranks > 1 && options.ranks <= kMostNarrowRanks ? plan.largest_bucket_bytes() : 0;
  bytes.scratch -= transport;
  bytes.allowance += transport;

  const bool fetches =
      sharding_of(options.stage).parameters && (neighbours > 1 || options.offload == Offload::all);
  std::int64_t weights = 0;
  std::int64_t in_pages = 0;
  for (const Plan* each : {&plan, &rest}) {
    for (const Block& block : each->blocks()) {
      const std::int64_t size = block.size * kernels::size_of(block.dtype);
      weights += size;
      in_pages += (size + kPageBytes - 1) / kPageBytes * kPageBytes;
    }
  }
  if (fetches && options.offload != Offload::all)
    bytes.weights += (in_pages - weights) / neighbours;  // cards share whole pages
  const std::int64_t copied = traffic_bytes(plan) + (fetches ? 2 * weights : 0) + 2 * held.host;
  to.seconds += static_cast<double>(copied) / kLinkBytes + 4 * static_cast<double>(unpacked) / kCardBytes;
}

/// A class that is not fused works on copies of its weights and gradients, once the activations are gone.
std::int64_t bytes_in_update(const ModelTensors& model, const OptimizerKind& optimizer,
                             const EstimateOptions& options) {
  if (optimizer.rule == Rule::fused) return 0;
  std::int64_t all = 0;
  std::int64_t largest = 0;
  for (const TensorSpec& tensor : model.trained) {
    const std::int64_t wide = tensor.count * kernels::size_of(kernels::wide_of(tensor.dtype));
    all += wide;
    largest = std::max(largest, wide);
  }
  if (options.offload != Offload::none) return 3 * largest;
  // Whole tensors divide less evenly, and have their temporaries one at a time.
  const bool whole = optimizer.rule == Rule::by_tensor;
  const std::int64_t own = all / options.ranks + (whole && options.ranks > 1 ? largest : 0);
  // In 16 bits, whole tensors travel from copies of the master weights.
  return (whole && options.precision != Precision::fp32 ? 3 : 2) * own +
         std::llround(optimizer.temporaries * static_cast<double>(whole ? 3 * largest : own));
}

/// The settings that the search tries, apart from the pass.
std::vector<EstimateOptions> settings_for(const FitQuestion& question) {
  std::vector<EstimateOptions> all{question.present};
  const auto branch = [&](const auto& change) {
    for (std::size_t i = 0, count = all.size(); i < count; ++i)
      change(all.emplace_back(EstimateOptions(all[i])));
  };
  const auto choose = [&](auto EstimateOptions::* field, auto values) {
    std::vector<EstimateOptions> chosen;
    for (const auto value : values) {
      for (const EstimateOptions& options : all) chosen.emplace_back(options).*field = value;
    }
    all = std::move(chosen);
  };
  if (!question.keeps_stage)
    choose(&EstimateOptions::stage, std::array{std::min(question.present.stage, 2), 2, kLastStage});
  if (!question.keeps_offload)
    choose(&EstimateOptions::offload, std::array{Offload::none, Offload::optimizer, Offload::all});
  if (question.present.quantize != Quantize::nf4)
    branch([](EstimateOptions& options) { options.quantize = Quantize::nf4; });
  const auto is_double = [](const TensorSpec& tensor) { return tensor.dtype == DType::f64; };
  if (std::ranges::any_of(question.passes.front().models.front().trained, is_double)) return all;
  branch([&](EstimateOptions& options) {
    if (question.optimizer.rule == Rule::fused) options.state_bits = 8;
    options.gradient_bits = 16;
  });
  return all;
}

/// By a tenth of what the engine holds, since no setting of its own shrinks the activations.
bool is_clearly_smaller(const Breakdown& a, const Breakdown& b) {
  return 10 * (b.peak() - a.peak()) > b.peak() - b.activations;
}

int roundings(const EstimateOptions& a, const EstimateOptions& b) {
  return static_cast<int>(a.precision != b.precision) + static_cast<int>(a.quantize != b.quantize) +
         static_cast<int>(a.state_bits != b.state_bits || a.gradient_bits != b.gradient_bits);
}

}  // namespace

std::string Breakdown::text() const {
  std::vector<std::string> parts;
  for (const auto& [bytes, name] : {std::pair(weights, "weights"),
                                    {gradients, "gradients"},
                                    {state, "optimizer state"},
                                    {scratch, "scratch"}})
    parts.push_back(size(bytes) + " of " + name);
  if (activations > 0) parts.push_back(size(activations) + " of activations");
  if (allowance > 0) parts.push_back(size(allowance) + " for CUDA, NCCL and gaps");
  return joined({parts.begin(), parts.end() - 1}) + " and " + parts.back();
}

Candidate FitQuestion::weigh(const EstimateOptions& options, int pass) const {
  const Pass& way = passes.at(pass);
  Candidate candidate{options, pass, {.activations = way.activations}, false, way.flops / kFlops};
  candidate.options.precision = way.precision;
  candidate.rounds = roundings(candidate.options, present) > 0;
  for (const ModelTensors& model : way.models) add_engine(model, optimizer, candidate);
  Breakdown& bytes = candidate.bytes;
  bytes.scratch +=
      std::max<std::int64_t>(0, bytes_in_update(way.models.front(), optimizer, options) - bytes.activations);
  bytes.allowance +=
      std::llround(kGapsAmongActivations * static_cast<double>(bytes.activations + bytes.scratch)) +
      allowance.value_or(kCudaBytes + (options.ranks > 1 ? kNcclBytes : 0));
  return candidate;
}

bool FitQuestion::fits(const Candidate& candidate) const {
  return candidate.bytes.needed() <= memory && (host_memory == 0 || candidate.bytes.host <= host_memory);
}

std::vector<Candidate> FitQuestion::candidates() const {
  std::vector<Candidate> all;
  for (const EstimateOptions& options : settings_for(*this)) {
    for (int pass = 0; pass < std::ssize(passes); ++pass) all.push_back(weigh(options, pass));
  }
  // Each way of rounding has to earn its place by a tenth of the time.
  std::ranges::stable_sort(all, {}, [&](const Candidate& each) {
    return std::tuple(each.rounds, each.seconds * std::pow(1.1, roundings(each.options, present)),
                      roundings(each.options, present));
  });
  std::vector<Candidate> kept;
  bool any_fits = false;
  for (const Candidate& each : all) {
    const bool is_first = kept.empty() || kept.back().rounds != each.rounds;
    any_fits = any_fits && !is_first;
    if (!is_first && !is_clearly_smaller(each.bytes, kept.back().bytes) && (any_fits || !fits(each)))
      continue;
    kept.push_back(each);
    any_fits = any_fits || fits(each);
  }
  // Rounding that neither saves memory nor time is no candidate.
  const std::vector<Candidate> earlier = kept;
  std::erase_if(kept, [&](const Candidate& each) {
    return each.rounds && std::ranges::any_of(earlier, [&](const Candidate& exact) {
             return !exact.rounds && exact.seconds <= 1.1 * each.seconds &&
                    (fits(exact) || (!fits(each) && !is_clearly_smaller(each.bytes, exact.bytes)));
           });
  });
  return kept;
}

Candidate FitQuestion::best() const {
  const std::vector<Candidate> all = candidates();
  const auto found = std::ranges::find_if(all, [&](const Candidate& each) { return fits(each); });
  return found != all.end()
             ? *found
             : std::ranges::min(all, {}, [](const Candidate& each) { return each.bytes.needed(); });
}

std::vector<std::string> FitQuestion::bars() const {
  constexpr int kWidth = 20;
  const std::vector<Candidate> all = candidates();
  const auto whole = static_cast<double>(memory > 0 ? memory : all.front().bytes.needed());
  std::vector<std::vector<std::string>> rows{
      {memory > 0 ? "a card of " + size(memory) : "", "on a card", "on the host", "result", "settings"}};
  for (const Candidate& each : all) {
    const auto filled =
        static_cast<int>(std::ceil(kWidth * std::min(2.0, static_cast<double>(each.bytes.needed()) / whole)));
    std::string bar(std::min(filled, kWidth), '#');
    bar.resize(kWidth, '.');
    const bool host_is_full = host_memory > 0 && each.bytes.host > host_memory;
    rows.push_back(
        {"[" + bar + (filled > kWidth ? "]>" : "]"), size(each.bytes.needed()),
         each.bytes.host > 0 ? size(each.bytes.host) + (host_is_full ? ", too much" : "") : "",
         each.rounds ? "changes" : "same",
         arguments(each.options) + (passes[each.pass].checkpointing.empty() ? "" : ", and checkpointing")});
  }
  std::vector<std::string> lines;
  const std::string table = table_text(rows);
  for (std::size_t at = 0, end = 0; (end = table.find('\n', at)) != std::string::npos; at = end + 1)
    lines.push_back(table.substr(at, end - at));
  return lines;
}

std::string FitQuestion::arguments(const EstimateOptions& options) {
  std::vector<std::string> all{text("stage={}", options.stage),
                               text("precision=\"{}\"", name_of(options.precision))};
  if (options.offload != Offload::none) all.push_back(text("offload=\"{}\"", name_of(options.offload)));
  if (options.quantize != Quantize::none) all.push_back(text("quantize=\"{}\"", name_of(options.quantize)));
  if (options.state_bits == 8) all.emplace_back("state_bits=8");
  if (options.gradient_bits == 16) all.emplace_back("gradient_bits=16");
  if (options.bucket_bytes > 0) all.push_back(text("bucket_bytes={}", options.bucket_bytes));
  if (options.cache_bytes > 0) all.push_back(text("cache_bytes={}", options.cache_bytes));
  return joined(all);
}

std::string FitQuestion::changes(const Candidate& candidate) const {
  const EstimateOptions& next = candidate.options;
  std::vector<std::string> all;
  if (next.precision != present.precision) all.emplace_back("precision computes in 16 bits");
  if (next.quantize != present.quantize) all.emplace_back("quantize rounds the frozen weights");
  if (next.state_bits != present.state_bits) all.emplace_back("state_bits rounds the optimizer's state");
  if (next.gradient_bits != present.gradient_bits) all.emplace_back("gradient_bits rounds the gradients");
  return joined(all);
}

}  // namespace shardline
